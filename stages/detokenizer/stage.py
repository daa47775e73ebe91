"""The detokenizer of one partition: rows of tokens in, rows of text, tool calls and logprob bytes out.

Its table of live samples is bounded and never evicts: a sample that has no room, or that it does not know,
ends with an error. Its output is a function of its input log. The work on each token is in `stages.decoding`.
"""

import hashlib
from typing import ClassVar, Self

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.base import Failure, Message
from tokenbus.schemas.control import AbortReq, OutputSpec
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import (
    BatchStrOutput,
    BatchTokenIDOutput,
    Extras,
    Finish,
    Logprob,
    PositionLogprobs,
)
from tokenbus.schemas.params import TextParams
from tokenbus.schemas.timeline import Stamps
from tokenbus.stages.decoding.offsets import (
    MAX_LIVE,
    NO_EXTRAS,
    OVERLOADED,
    UNKNOWN,
    Offsets,
    RecentIds,
    bad_row,
    failed,
)
from tokenbus.stages.decoding.output_parser import DecodeConfig, OutputParser
from tokenbus.stages.formats.tool_parser import Ending, Parsed, ToolParser
from tokenbus.stages.model.vocab import Vocab

_Row = tuple[int, list[int], str, str, Extras | None]
"""A row's offset, tokens, reasoning, answer and extras."""


class DecodeStatus(msgspec.Struct, kw_only=True):
    """One live sample."""

    offsets: Offsets
    parser: OutputParser
    calls: ToolParser | None
    route: str

    @classmethod
    def open(cls, config: DecodeConfig, spec: OutputSpec, rid: str, route: str) -> Self:
        text, calls = spec.text, None
        if config.parses(text):
            calls = ToolParser(
                # Hashed, since a rid gives access to its stream and call ids travel on in chat histories.
                digest=hashlib.blake2b(rid.encode(), digest_size=11).hexdigest(),
                finds_calls=text.parse_tools,
                parallel=text.parallel_tool_calls,
                repairs=text.repairs_arguments,
                types=text.tool_types,
            )
        parser = OutputParser.open(config, spec, wants_text=True)
        return cls(offsets=Offsets(), parser=parser, calls=calls, route=route)

    def decode(
        self, config: DecodeConfig, tokens: list[int], extras: Extras | None
    ) -> tuple[str, str, Extras | None]:
        """Return the reasoning, the answer and the extras for a row's new tokens."""
        parser = self.parser
        if extras is not None:
            parser.note(extras)
        for token in tokens:
            if token in config.forcible and parser.is_forced(config, token):
                extras = extras or NO_EXTRAS
                extras = replace(extras, forced=sorted({*extras.forced, parser.pushed}))
            parser.push(config, token)
        if extras is not None:
            if extras.finish is not None:
                parser.finish(config)
            logprobs = _with_pieces(extras.logprobs, config, parser.params)
            if extras.forced:
                numbered = enumerate(logprobs, parser.pushed - len(tokens))
                logprobs = [replace(one, forced=at in extras.forced) for at, one in numbered]
            extras = replace(
                extras,
                spec=None,
                source=0,
                logprobs=logprobs,
                prompt_logprobs=_with_pieces(extras.prompt_logprobs, config, parser.params),
            )
        reasoning, answer = parser.take()
        if self.calls is not None:
            parsed, extras = _parse_calls(self.calls, config, answer, extras)
            reasoning, answer = reasoning + parsed.reasoning, parsed.content
        return reasoning, "" if parser.params.calls_only else answer, extras


class _Snapshot(msgspec.Struct):
    decode_status: dict[str, DecodeStatus]
    finished: list[str]
    latest_source: int
    position: int


class Detokenizer:
    STATE: ClassVar[type[msgspec.Struct]] = _Snapshot

    def __init__(self, vocab: Vocab, card: ModelCard, capacity: int = MAX_LIVE) -> None:
        self._config = DecodeConfig(vocab, card)
        self._capacity = capacity
        self._decode_status: dict[str, DecodeStatus] = {}
        self._finished = RecentIds()
        self._latest_source = self._position = 0

    def __len__(self) -> int:
        return len(self._decode_status)

    def handle(self, message: Message, position: int, stored: float = 0.0) -> list[Message]:
        """`stored` is when the broker stored the message. Without it, no row is stamped."""
        if not isinstance(message, BatchTokenIDOutput):
            return []
        if 0 < position < self._position:  # the broker has lost its logs, and counts from 1 again
            self._latest_source = 0
        self._position = position or self._position
        out = BatchStrOutput()
        aborts: list[Message] = []
        for rid, route, attempt, offset, tokens, given, reasoning_tokens in message.rows():
            if (row := self._read(rid, route, offset, tokens, given)) is None:
                continue
            offset, tokens, reasoning, answer, extras = row
            out.append(rid, route, attempt, offset, tokens, extras, reasoning_tokens, answer, reasoning)
            if extras is not None and extras.finish is not None:
                self._decode_status.pop(rid, None)
                self._finished.add(rid)
                if stored:
                    out.extras[-1] = _stamped(extras, given, stored)
                if extras.finish.reason == "error" and (given is None or given.finish is None):
                    # The error is this stage's own, so the executor is still at work.
                    failure = extras.finish.failure
                    aborts.append(AbortReq(rid=request_id_of(rid), route=route, rids=[rid], failure=failure))
        return [out, *aborts] if out.rids else []

    def fail_all(self, failure: Failure) -> list[Message]:
        finishes = BatchTokenIDOutput()
        for rid, status in self._decode_status.items():
            finishes.append(rid, status.route, 0, status.offsets.offset, [], Extras(finish=failed(failure)))
        return self.handle(finishes, 0)

    def snapshot(self) -> bytes:
        state = _Snapshot(self._decode_status, list(self._finished), self._latest_source, self._position)
        return msgspec.msgpack.encode(state)

    def restore(self, data: bytes) -> None:
        state = msgspec.msgpack.decode(data, type=_Snapshot)
        self._decode_status, self._finished = state.decode_status, RecentIds(state.finished)
        self._latest_source, self._position = state.latest_source, state.position

    def _read(
        self, rid: str, route: str, offset: int, tokens: list[int], extras: Extras | None
    ) -> _Row | None:
        """Return None for a row that has nothing new."""
        status = self._decode_status.get(rid)
        if status is None:
            if rid in self._finished:
                return None
            if extras is None or extras.spec is None:
                return _last_row(offset, _upstream_finish(extras) or failed(UNKNOWN))
            if extras.finish is None and self._is_repeat(extras.source):
                return _last_row(offset, failed(UNKNOWN))  # behind its true finish, so no reader takes it
            if len(self._decode_status) >= self._capacity:
                return _last_row(offset, failed(OVERLOADED))
            status = self._decode_status[rid] = DecodeStatus.open(self._config, extras.spec, rid, route)
        start = status.offsets.offset
        if offset + len(tokens) < start and _upstream_finish(extras) is None:
            return None  # an old repeat, whose count of reasoning tokens is out of date too
        try:
            tokens, extras = status.offsets.trim(offset, tokens, extras)
            reasoning, answer, extras = status.decode(self._config, tokens, extras)
            if pieces := status.parser.take_decisive(self._config):
                extras = replace(extras or NO_EXTRAS, pieces=pieces)
        except Exception as error:  # a bad row fails its sample alone
            return _last_row(start, _upstream_finish(extras) or bad_row(rid, error))
        if extras is not None and extras == NO_EXTRAS:
            extras = None
        return (start, tokens, reasoning, answer, extras) if tokens or extras is not None else None

    def _is_repeat(self, source: int) -> bool:
        """Whether a first row is from an output processor that lags by more than `_finished` remembers.

        First rows come in the order of their sources. A repeat's finish may never follow it.
        """
        if source < self._latest_source and self._finished.full:
            return True
        self._latest_source = source
        return False


def _upstream_finish(extras: Extras | None) -> Finish | None:
    """An abort or error from upstream. It needs no decode state, and says more than this stage's error."""
    finish = extras.finish if extras is not None else None
    return finish if finish is not None and finish.reason in ("abort", "error") else None


def _stamped(last: Extras, given: Extras | None, stored: float) -> Extras:
    return replace(last, stamps=replace((given and given.stamps) or Stamps(), judged=stored))


def _last_row(offset: int, finish: Finish) -> _Row:
    return offset, [], "", "", Extras(finish=finish)


def _parse_calls(
    parser: ToolParser, config: DecodeConfig, answer: str, extras: Extras | None
) -> tuple[Parsed, Extras | None]:
    assert config.tools is not None
    finish = extras.finish if extras is not None else None
    parsed = parser.feed(config.tools, answer, _how_it_ended(finish, config) if finish else None)
    if finish is not None and finish.reason == "stop" and parser.complete:
        finish = replace(finish, reason="tool_calls")
    if parsed.calls or finish is not None:
        extras = replace(extras or Extras(), tool_calls=parsed.calls, finish=finish)
    return parsed, extras


def _how_it_ended(finish: Finish, config: DecodeConfig) -> Ending:
    if finish.reason != "stop":
        return "cut"
    return "turn" if finish.matched in config.eos_ids else "stop"


def _with_pieces(
    positions: list[PositionLogprobs], config: DecodeConfig, text: TextParams
) -> list[PositionLogprobs]:
    pieces, special_ids = config.vocab.pieces, config.vocab.special_ids

    def fill(entry: Logprob) -> Logprob:
        return Logprob(token_id=entry.token_id, logprob=entry.logprob, piece=pieces[entry.token_id])

    return [
        PositionLogprobs(
            token=fill(at.token),
            top=[*map(fill, at.top)],
            chosen=[*map(fill, at.chosen)],
            state=at.state,
            skipped=at.token.token_id in special_ids and config.hides(at.token.token_id, text),
        )
        for at in positions
    ]
