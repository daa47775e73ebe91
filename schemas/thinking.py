"""The one definition of thinking: a finite automaton on token ids.

The output stages, grammars and traces step through it here, and the budget kernels run it as a table.

- A start marker opens a block only while the answer is blank. An end marker there is dropped. Once the
  answer has text, markers are text too, unless the model writes its turn as a series of messages.
- If the request offers tools, a call inside a block is a draft. It counts only if the turn ends before
  any other text. A tool opener that no call follows is a mention. `call_syntax` finds where a draft that
  was never closed gives way to prose.
- The tokens between a block's markers are spent, out of one budget for the whole response.
- When the budget is spent, or the sequence has reached `close_at`, the phrase is forced. It goes on from
  wherever the block already ends in a part of it. It waits for a draft to be decided, and for three tokens
  at most until a UTF-8 character is complete.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from tokenbus.schemas import call_syntax
from tokenbus.schemas.call_syntax import overlap
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import Phrase, ThinkingParams

MAX_CHARACTER_WAIT = 3

Pieces = Sequence[bytes] | Mapping[int, bytes]
"""The bytes of each token, by id."""


class Lexeme(enum.IntEnum):
    """What the automaton reads: a whole marker, or one other token."""

    START = enum.auto()
    END = enum.auto()
    OPENER = enum.auto()
    CLOSER = enum.auto()
    LINE_BREAK = enum.auto()
    SPACE = enum.auto()
    LEAD = enum.auto()
    """Text that would begin a call, if it followed the tool opener."""
    TEXT = enum.auto()


class Phase(enum.IntEnum):
    BLANK = enum.auto()
    """No block is open, and the answer has nothing but white space."""
    THINKING = enum.auto()
    OPENED_CALL = enum.auto()
    """In a block, after the tool opener. The next text tells a call from a mention."""
    IN_CALL = enum.auto()
    AFTER_CALL = enum.auto()
    CLOSED_ON_CALL = enum.auto()
    """The block closed right after a call, and the answer is still blank."""
    ANSWER = enum.auto()


IN_BLOCK = frozenset({Phase.THINKING, Phase.OPENED_CALL, Phase.IN_CALL, Phase.AFTER_CALL})
CALLING = frozenset({Phase.IN_CALL, Phase.AFTER_CALL, Phase.CLOSED_ON_CALL})
"""If the turn ends in one of these phases, the draft counts."""
DRAFTING = CALLING | {Phase.OPENED_CALL}

_TRANSITIONS: dict[Phase, dict[Lexeme, Phase]] = {
    Phase.BLANK: {
        Lexeme.START: Phase.THINKING,
        Lexeme.END: Phase.BLANK,
        Lexeme.LINE_BREAK: Phase.BLANK,
        Lexeme.SPACE: Phase.BLANK,
        Lexeme.TEXT: Phase.ANSWER,
    },
    Phase.THINKING: {
        Lexeme.START: Phase.THINKING,
        Lexeme.END: Phase.BLANK,
        Lexeme.OPENER: Phase.OPENED_CALL,
        Lexeme.TEXT: Phase.THINKING,
    },
    Phase.OPENED_CALL: {
        Lexeme.END: Phase.BLANK,
        Lexeme.OPENER: Phase.THINKING,
        Lexeme.CLOSER: Phase.THINKING,
        Lexeme.LINE_BREAK: Phase.OPENED_CALL,
        Lexeme.LEAD: Phase.IN_CALL,
        Lexeme.TEXT: Phase.THINKING,
    },
    Phase.IN_CALL: {
        Lexeme.END: Phase.CLOSED_ON_CALL,
        Lexeme.CLOSER: Phase.AFTER_CALL,
        Lexeme.TEXT: Phase.IN_CALL,
    },
    Phase.AFTER_CALL: {
        Lexeme.END: Phase.CLOSED_ON_CALL,
        Lexeme.OPENER: Phase.OPENED_CALL,
        Lexeme.LINE_BREAK: Phase.AFTER_CALL,
        Lexeme.SPACE: Phase.AFTER_CALL,
        Lexeme.TEXT: Phase.THINKING,
    },
    Phase.CLOSED_ON_CALL: {
        Lexeme.START: Phase.THINKING,
        Lexeme.END: Phase.CLOSED_ON_CALL,
        Lexeme.LINE_BREAK: Phase.CLOSED_ON_CALL,
        Lexeme.SPACE: Phase.CLOSED_ON_CALL,
        Lexeme.TEXT: Phase.ANSWER,
    },
    Phase.ANSWER: {Lexeme.TEXT: Phase.ANSWER},
}
"""A marker that a phase does not list is ordinary text there. Any other lexeme acts as TEXT."""
_BETWEEN_MESSAGES = {Phase.ANSWER: {Lexeme.END: Phase.BLANK, Lexeme.TEXT: Phase.ANSWER}}


class Role(enum.IntEnum):
    """Where a token belongs. A block's markers count as reasoning, and have no text in a chat."""

    ANSWER = enum.auto()
    REASONING = enum.auto()
    START = enum.auto()
    END = enum.auto()


class State(NamedTuple):
    tools: bool
    """Whether the request offers tools. Like `phrase`, it never changes."""
    phrase: Phrase
    phase: Phase = Phase.BLANK
    partial: tuple[int, ...] = ()
    """The latest tokens, while they could be the beginning of a marker."""
    written: int = 0
    """How many tokens of the phrase the block ends in."""
    missing: int = 0
    """How many bytes the block's last character lacks."""
    syntax: int = call_syntax.START
    """In a call, the state of `call_syntax`."""


class Run(NamedTuple):
    """The tokens of one lexeme."""

    length: int
    role: Role
    """For a draft's tokens, their role if the draft does not count."""
    phase: Phase
    """The phase after them."""


class Step(NamedTuple):
    state: State
    cost: int
    """What the token adds to the tokens spent. The end marker takes back what its beginning had added."""
    runs: tuple[Run, ...]
    """What the token has settled of itself and the `partial` tokens before it, in order."""


class Forced(NamedTuple):
    token: int
    delay: int
    """The token is forced once the block is this many tokens overdue."""
    is_wording: bool
    """Whether the token is part of the phrase's words, and not of its end marker."""


class _Symbol(NamedTuple):
    """All that the automaton can tell about a token."""

    token: int | None
    """The token's id, if it occurs in a marker or a phrase."""
    lexeme: Lexeme
    """What the token is when it is not part of a marker."""
    ending: int
    """How many bytes its last character lacks; or -1 - n if it is nothing but n continuation bytes."""
    syntax: bytes
    """What it does to each state of `call_syntax`."""


class _Reading(NamedTuple):
    """The part of a step that does not depend on the phrase. Most states differ in the phrase alone."""

    phase: Phase
    partial: tuple[int, ...]
    syntax: int
    cost: int
    runs: tuple[Run, ...]
    goes_on_thinking: bool


class Rule:
    """The automaton for one model. It works out each transition once, when it is first taken."""

    def __init__(self, markers: Markers, pieces: Pieces) -> None:
        self.markers = markers
        self.pieces = pieces
        self._transitions = _TRANSITIONS | (_BETWEEN_MESSAGES if markers.channels else {})
        self._spellings = {
            Lexeme.OPENER: markers.tool,
            Lexeme.CLOSER: markers.tool_closer,
            Lexeme.END: markers.end,
            Lexeme.START: markers.start,
        }
        self._named = markers.forcible.union(*self._spellings.values())
        self._lead = markers.call_lead.encode()
        self._symbols: dict[_Symbol, int] = {}
        self._descriptions: dict[int, _Symbol] = {}
        self._symbol_of: dict[int, int] = {}
        self._steps: dict[tuple[State, int], Step] = {}
        self._readings: dict[tuple[bool, Phase, tuple[int, ...], int, int], _Reading] = {}

    def symbol(self, token: int) -> int:
        """A small number, shared by the tokens that the automaton cannot tell apart."""
        if (symbol := self._symbol_of.get(token)) is None:
            description = self._describe(token)
            symbol = self._symbols.setdefault(description, len(self._symbols))
            self._descriptions[symbol] = description
            self._symbol_of[token] = symbol
        return symbol

    def step(self, state: State, token: int) -> Step:
        key = state, self.symbol(token)
        if (step := self._steps.get(key)) is None:
            step = self._steps[key] = self._work_out(state, token)
        return step

    def forced(self, state: State) -> Forced | None:
        """What an overdue block must go on with. None where nothing may be forced."""
        if state.phase is not Phase.THINKING:
            return None
        end, phrase, begun = self.markers.end, self.markers.phrase(state.phrase), len(state.partial)
        if begun > state.written and state.partial == end[:begun]:
            return Forced(end[begun], 0, False)
        delay = MAX_CHARACTER_WAIT if state.missing and not state.written else 0
        return Forced(phrase[state.written], delay, state.written < len(phrase) - len(end))

    def _description(self, token: int) -> _Symbol:
        return self._descriptions[self.symbol(token)]

    def _describe(self, token: int) -> _Symbol:
        piece = self.pieces[token]
        if text := piece.lstrip():
            # A space before a word is prose, but not before a bracket.
            is_lead = text[0] in self._lead and not (piece.startswith(b" ") and text[:1].isalpha())
            lexeme = Lexeme.LEAD if is_lead else Lexeme.TEXT
        else:
            lexeme = Lexeme.SPACE if piece.strip(b"\r\n") else Lexeme.LINE_BREAK
        syntax = call_syntax.effect(piece, self.markers.value_tags) if self.markers.tool else b""
        return _Symbol(token if token in self._named else None, lexeme, _ending(piece), syntax)

    def _work_out(self, state: State, token: int) -> Step:
        symbol = self.symbol(token)
        key = state.tools, state.phase, state.partial, state.syntax, symbol
        if (reading := self._readings.get(key)) is None:
            reading = self._readings[key] = self._read(state, token)
        phase, partial, syntax, cost, runs, goes_on_thinking = reading
        written = missing = 0
        if goes_on_thinking:
            phrase, ending = self.markers.phrase(state.phrase), self._descriptions[symbol].ending
            if token in phrase:
                written = overlap((*phrase[: state.written], token), phrase)
            missing = ending if ending >= 0 else max(state.missing + ending + 1, 0)
        return Step(State(state.tools, state.phrase, phase, partial, written, missing, syntax), cost, runs)

    def _read(self, state: State, token: int) -> _Reading:
        phase, syntax, unread, runs = state.phase, state.syntax, (*state.partial, token), []
        cost = -len(state.partial) * (phase in IN_BLOCK)
        while unread and (lexed := self._lex(phase, state.tools, unread)):
            lexeme, length = lexed
            role, moves = _role(phase, lexeme), self._transitions[phase]
            cost += length * (phase in IN_BLOCK and role is not Role.END)
            phase = moves.get(lexeme, moves[Lexeme.TEXT])
            syntax = (
                self._description(unread[0]).syntax[syntax] if phase is Phase.IN_CALL else call_syntax.START
            )
            if syntax == call_syntax.PROSE:
                phase, syntax = Phase.THINKING, call_syntax.START
            unread = unread[length:]
            runs.append(Run(length, role, phase))
        cost += len(unread) * (phase in IN_BLOCK)
        goes_on_thinking = state.phase in IN_BLOCK and phase is Phase.THINKING
        return _Reading(phase, unread, syntax, cost, tuple(runs), goes_on_thinking)

    def _lex(self, phase: Phase, tools: bool, tokens: tuple[int, ...]) -> tuple[Lexeme, int] | None:
        """The lexeme that `tokens` begin with, and its length. None while they could become a marker."""
        live = {
            lexeme: marker
            for lexeme, marker in self._spellings.items()
            if marker and lexeme in self._transitions[phase] and (tools or lexeme is not Lexeme.OPENER)
        }
        for lexeme, marker in live.items():
            if tokens[: len(marker)] == marker:
                return lexeme, len(marker)
        if any(marker[: len(tokens)] == tokens for marker in live.values()):
            return None
        return self._description(tokens[0]).lexeme, 1


class ThinkingScan(msgspec.Struct):
    """A sample's state in the automaton. It is plain data of bounded size, so it can be stored and copied."""

    state: State
    position: int
    """The position of the next token, in prompt plus output."""
    spent: int = 0

    @property
    def is_open(self) -> bool:
        return self.state.phase in IN_BLOCK

    def advance(self, rule: Rule, token: int) -> Step:
        step = rule.step(self.state, token)
        self.state = step.state
        self.position += 1
        self.spent += step.cost
        return step

    def overdue(self, params: ThinkingParams) -> int:
        """By how many tokens thinking has outlasted its limits. Negative while it may go on."""
        return max(self.spent - params.budget, self.position - params.close_at)

    def forced(self, rule: Rule, params: ThinkingParams) -> Forced | None:
        """The token that must come next, if any."""
        forced = rule.forced(self.state)
        return forced if forced and self.overdue(params) >= forced.delay else None


def first_position(markers: Markers, prompt: list[int], params: ThinkingParams, offset: int = 0) -> int:
    """Where the automaton starts, given the prompt from position `offset` on.

    A prompt's own text is not the answer. So that is at the block which the prompt leaves open, or has begun
    to open, and otherwise at `answer_from`.
    """
    stop = max(min(params.answer_from - offset, len(prompt)), 0)
    tokens = prompt[max(params.scan_from - offset, 0) : stop]
    if markers.start[0] not in tokens:
        return offset + stop
    # As strings of one character a token, which Python searches quickly.
    text, start, end = ("".join(map(chr, ids)) for ids in (tokens, markers.start, markers.end))
    rest = text.rpartition(end)[2]
    return offset + stop - (len(rest) - rest.index(start) if start in rest else overlap(rest, start))


def _role(phase: Phase, lexeme: Lexeme) -> Role:
    if phase is Phase.ANSWER:
        return Role.ANSWER
    markers = {Lexeme.START: Role.START, Lexeme.END: Role.END}
    return markers.get(lexeme, Role.REASONING if phase in IN_BLOCK else Role.ANSWER)


def _ending(piece: bytes) -> int:
    head = piece.rstrip(_CONTINUATION_BYTES)
    following = min(len(piece) - len(head), 3)
    if not head:
        return -1 - following
    return max(sum(head[-1] >= lead for lead in (0xC0, 0xE0, 0xF0)) - following, 0)


_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
