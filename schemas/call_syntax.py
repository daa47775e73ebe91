"""Finds where a drafted tool call turns back into prose: a finite automaton on bytes.

A model can abandon a draft without closing it, and Mistral's calls have no closer at all. A call holds free
text only inside its values. So outside them, a whole word between two others is prose, and so is a Chinese,
Japanese or Korean character.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

START, PROSE = 0, 1
"""Numbers of states. PROSE is final."""
_WORDS = " a a"
"""With `a` for a run of letters."""
_CJK_LEAD_BYTES = range(0xE3, 0xEE)


class _State(NamedTuple):
    in_value: bool = False
    tag: bytes = b""
    """What has been read of the tag that would open or close a value, or a backslash in a JSON string."""
    words: int = 0
    """How much of `_WORDS` has been read."""


_PROSE = _State(words=len(_WORDS))


def effect(piece: bytes, value_tags: tuple[str, str]) -> bytes:
    """For each state, the state that `piece` leads to."""
    states, columns = _tables(*value_tags)
    for byte in piece:
        states = states.translate(columns[byte])
    return states


def overlap(text: Sequence[object], marker: Sequence[object]) -> int:
    """The length of the longest proper prefix of `marker` that `text` ends with."""
    for length in range(min(len(text), len(marker) - 1), 0, -1):
        if text[-1] == marker[length - 1] and text[-length:] == marker[:length]:
            return length
    return 0


@cache
def _tables(opening: str, closing: str) -> tuple[bytes, list[bytes]]:
    """Every state's number, and for each byte the next states, as a table for `bytes.translate`."""
    states, columns = [_State(), _PROSE], [bytearray(256) for _ in range(256)]
    for number, state in enumerate(states):  # The list grows as states are reached.
        for byte, column in enumerate(columns):
            after = _read(state, bytes([byte]), (closing if state.in_value else opening).encode())
            if after not in states:
                states.append(after)
            column[number] = states.index(after)
    return bytes(range(len(states))), list(map(bytes, columns))


def _read(state: _State, byte: bytes, awaited: bytes) -> _State:
    if state == _PROSE or (not state.in_value and byte[0] in _CJK_LEAD_BYTES):
        return _PROSE
    if state.in_value and awaited == b'"' and b"\\" in (state.tag, byte):
        return _State(True, b"" if state.tag else byte)
    if (tag := state.tag + byte) == awaited:
        return _State(not state.in_value)
    if (tag := awaited[: overlap(tag, awaited)]) or state.in_value:
        return _State(state.in_value, tag)
    kind = "a" if byte.isalpha() or not byte.isascii() else byte.decode()
    if kind == _WORDS[state.words]:
        return _State(words=state.words + 1)
    return state if state.words and kind == _WORDS[state.words - 1] else _State(words=int(kind == " "))
