"""Finds the token sequences that delimit thinking, from the flags or else from the model.

What it returns works under the rule in `schemas.thinking`: the start opens a block, and the natural
end and the forced phrase each close it with their last token.
"""

import re

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import Markers
from tokenbus.schemas.thinking import Marker, ThinkingScan
from tokenbus.stages.vocab import Vocab

START, END = "<think>", "</think>"
TOOL_OPENERS = ("<｜tool▁calls▁begin｜>", "<tool_call>")  # noqa: RUF001
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def load_markers(settings: Settings, vocab: Vocab, template: str) -> Markers | None:
    start, end = _unescape(settings.reasoning_start), _unescape(settings.reasoning_end)
    if (start is None) != (end is None):
        raise StartupError("--reasoning-start and --reasoning-end go together. Give both or neither.")
    if settings.thinking_token_budget < -1 or settings.min_answer_tokens < 0:
        raise StartupError("--thinking-token-budget must be at least -1, and --min-answer-tokens at least 0.")
    if start is None or end is None:
        if not _reasons(vocab, template):
            _refuse_thinking_flags(settings)
            return None
        start, end = START, END

    force = _unescape(settings.reasoning_force)
    if force is not None and not force.endswith(end):
        raise StartupError(f"--reasoning-force must end with the natural end {end!r}, but it is {force!r}.")
    tool = _unescape(settings.tool_call_start)
    if tool is None:
        tool = next((text for text in TOOL_OPENERS if vocab.tokenizer.token_to_id(text) is not None), "")
    end_ids = _encode(vocab, end, "--reasoning-end")
    markers = Markers(
        start=_encode(vocab, start, "--reasoning-start"),
        end=end_ids,
        # Encoded apart, since the phrase's last characters could merge with the end's first.
        force=_encode(vocab, (force or end).removesuffix(end), "--reasoning-force") + end_ids,
        tool=_encode(vocab, tool, "--tool-call-start"),
    )
    _check(markers)
    return markers


def encode_fragment(vocab: Vocab, text: str) -> list[int]:
    """The ids of `text` amid other text, so without the space that SentencePiece puts before a prompt."""
    wanted = text.encode()
    for lead in ("", "\n"):
        ids: list[int] = vocab.tokenizer.encode(lead + text, add_special_tokens=False).ids
        first, size = len(ids), 0
        while first and size < len(wanted):
            first -= 1
            size += len(vocab.pieces[ids[first]])
        if b"".join(vocab.pieces[token] for token in ids[first:]) == wanted:
            return ids[first:]
    raise ValueError(f"the model's tokenizer cannot spell {text!r}")


def _reasons(vocab: Vocab, template: str) -> bool:
    """Models that do not reason may share a vocabulary with those that do, so the template decides."""
    has_tokens = all(vocab.tokenizer.token_to_id(text) is not None for text in (START, END))
    return has_tokens and (START in template or END in template)


def _unescape(flag: str | None) -> str | None:
    """A shell passes "\\n" on as two characters."""
    return flag and re.sub(r"\\([nrt\\])", lambda match: ESCAPES[match[1]], flag)


def _encode(vocab: Vocab, text: str, flag: str) -> tuple[int, ...]:
    try:
        return tuple(encode_fragment(vocab, text))
    except ValueError as error:
        raise StartupError(f"Change {flag}: {error}.") from None


def _refuse_thinking_flags(settings: Settings) -> None:
    given = {
        "--thinking-token-budget": settings.thinking_token_budget != -1,
        "--min-answer-tokens": settings.min_answer_tokens != 0,
        "--reasoning-force": settings.reasoning_force is not None,
    }
    for flag, is_set in given.items():
        if is_set:
            raise StartupError(
                f"{flag} needs thinking markers, and {settings.model} has none that tokenbus knows. "
                "Set --reasoning-start and --reasoning-end."
            )


def _check(markers: Markers) -> None:
    def completes_last(tokens: tuple[int, ...], expected: Marker, opened_at: int | None) -> bool:
        scan = ThinkingScan(position=0, opened_at=opened_at)
        *earlier, last = (scan.advance(markers, token) for token in tokens)
        return last is expected and set(earlier) <= {None, Marker.REPEATED_START}

    if not markers.start or not markers.end:
        raise StartupError("--reasoning-start and --reasoning-end cannot be empty.")
    if not completes_last(markers.start, Marker.START, None):
        raise StartupError("--reasoning-start must differ from the natural end and from the tool opener.")
    if not completes_last(markers.end, Marker.END, 0):
        raise StartupError("--reasoning-end must not contain the tool opener.")
    if not completes_last(markers.force, Marker.END, 0):
        raise StartupError("--reasoning-force closes the block before its own end. Reword it.")
