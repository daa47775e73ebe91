"""A request's output, as far as one reader has received it. No I/O.

Rows come at least once, and are delivered exactly once: a row behind its sample's offset is dropped, and a
row ahead of it is a gap. Whatever arrives between two calls of `take` is merged, so a reply that
takes only at the end gets the stream, joined. A reply that takes as it goes has a bounded buffer.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.limits import MAX_WHOLE_LOGPROBS
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import (
    Extras,
    Finish,
    GapError,
    PositionLogprobs,
    SampleStats,
    ToolCallDelta,
    unseen,
)
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import PromptInfo, TokenizerVerdict
from tokenbus.schemas.timeline import Stamps
from tokenbus.schemas.weights import DEFAULT_VERSION

NO_STAMPS = Stamps()

Mark = tuple[int, int, int, int, Literal[0, 1, 2]] | None
"""How much of a sample a client has: tokens, reasoning tokens, cached tokens, memo, and 1 if that
includes its finish or 2 if its abort. None for nothing."""


logger = logging.getLogger(__name__)

STREAM_BUFFER_TOKENS = 16384
"""Tokens that may wait for a stream's client."""
LOGPROB_WEIGHT = 16
"""How many tokens of that buffer one token's logprobs count for."""

HUNG_UP = Failure(message="The client closed the connection.", status=499)
TOO_LARGE = Failure(
    message=f"A whole reply may have {MAX_WHOLE_LOGPROBS} logprobs. Stream it, or ask for fewer.",
    status=413,
    param="stream",
)


@dataclass(slots=True)
class Sample:
    """One choice of one prompt, as far as it has arrived."""

    rid: str
    index: int
    """Prompt * n + choice."""
    tokens: int = 0
    reasoning_tokens: int = 0
    prompt_logprobs: list[PositionLogprobs] = field(default_factory=list)
    """This list is complete before the sample's first delta."""
    stats: SampleStats | None = None
    weight_version: str | None = None
    """None if it has not run, or until the finish of a stream that was resumed in the middle."""
    cached_tokens: int = 0
    memo: int = 0
    """A number that the renderer keeps here, so that an event's id carries it across a resume."""
    finish: Finish | None = None
    first_token_time: float = 0.0
    last_token_time: float = 0.0
    stamps: Stamps = NO_STAMPS
    pooled: tuple[bytes, list[int]] | None = None
    """For a pooling request's group of inputs: their vectors, and their lengths in tokens."""

    def mark(self) -> Mark:
        end: Literal[0, 1, 2] = 0
        if self.finish is not None and self.finish.failure is None:  # A failure is read from the log again.
            end = 2 if self.finish.reason == "abort" else 1
        return self.tokens, self.reasoning_tokens, self.cached_tokens, self.memo, end

    def skip_to(self, mark: Mark) -> None:
        if mark is not None:
            self.tokens, self.reasoning_tokens, self.cached_tokens, self.memo, end = mark
            if end:
                self.finish = Finish(reason="abort" if end == 2 else "stop")


class RowExtras(NamedTuple):
    number: int
    """The index in the delta's `texts` of the row that had these extras."""
    reasoning_tokens: int
    extras: Extras


@dataclass(slots=True)
class Delta:
    """What is new for a sample. A delta has a token or the finish, so only the first one has offset 0."""

    sample: Sample
    position: int
    """The position in the text log of the delta's first row."""
    offset: int
    token_ids: list[int]
    texts: list[str]
    reasonings: list[str]
    logprobs: list[PositionLogprobs]
    tool_calls: list[ToolCallDelta]
    finish: Finish | None = None
    extras: list[RowExtras] | None = None
    """The rows' own extras. With `texts` and `reasonings`, they give back the rows that were merged."""

    @property
    def forced(self) -> list[int]:
        """The output positions of the tokens that the model did not choose."""
        return [position for row in self.extras or () for position in row.extras.forced]


@dataclass(slots=True, frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class ReqState:
    def __init__(self, record: RequestRecord, *, reads_back: bool = False) -> None:
        self.record = record
        self.rid, self.n = record.rid, record.n
        self.reads_back = reads_back
        """True if the request was submitted earlier, and its rows are being read from the log again."""
        self.outlives_client = record.lifetime != "plain"
        self.samples = [Sample(rid, index) for index, rid in enumerate(record.sample_ids())]
        self.unfinished = len(self.samples)
        self.verdict: TokenizerVerdict | None = None
        self.failure: Failure | None = None
        self.version_in_force = DEFAULT_VERSION
        """For a reply that must name weights although it never ran."""

        self.opened_time = time.monotonic()
        self.sent_time = self.finished_time = 0.0
        """When the first and the last output were taken. Monotonic, as are the samples' times."""
        self.position = 0
        """Where in the text log the output reader starts for this request."""
        self.last_position: int | None = None
        """Where in the text log the request's last row was found."""

        self.buffer_room = sys.maxsize
        """How many more tokens may wait for the next `take`."""
        self.parked = False
        """The buffer was full, so the output reader has stopped delivering rows."""
        self.logprobs_held = 0
        """Logprobs, with their alternatives, that arrived before the first `take`."""
        self.client_connected = True
        self.announced = False
        """The client has been told the request's id."""
        self.on_gap: Callable[[ReqState, Failure], None] = ReqState.fail
        """Is called when rows are missing, with the failure that is due unless they can be found."""

        self._pending: dict[int, Delta] = {}
        self._held: dict[int, int] = {}
        """By sample, the position of rows that have given no delta yet."""
        self._waiter: asyncio.Future[None] | None = None
        self._wants_deltas = False
        self._detached = False

    @property
    def ended(self) -> bool:
        return self.failure is not None or (self.verdict is not None and not self.unfinished)

    @property
    def refused(self) -> bool:
        return self.verdict is not None and self.verdict.failure is not None

    @property
    def weight_version(self) -> str | None:
        """None unless all samples that have run had the same."""
        versions = {sample.weight_version for sample in self.samples} - {None}
        return versions.pop() if len(versions) == 1 else None

    def resume_at(self, position: int, marks: list[Mark]) -> None:
        """Start where a client broke off."""
        self.position = position
        for sample, mark in zip(self.samples, marks, strict=True):
            sample.skip_to(mark)
        self.unfinished = sum(sample.finish is None for sample in self.samples)

    def on_verdict(self, verdict: TokenizerVerdict) -> None:
        if self.verdict is None:
            self.verdict = verdict
            self.failure = self.failure or verdict.failure
            self.wake()

    def on_row(
        self,
        sample: Sample,
        position: int,
        offset: int,
        token_ids: list[int],
        text: str,
        reasoning: str,
        reasoning_tokens: int,
        extras: Extras | None,
        stored: float = 0.0,
    ) -> bool:
        """Take in a row of `BatchStrOutput`, and say whether it had new tokens."""
        if sample.finish is not None or self.failure is not None:
            return False
        finish = None
        if extras is not None:
            finish = extras.finish
            if extras.stamps is not None:
                sample.stamps = extras.stamps if finish is None else replace(extras.stamps, decoded=stored)
        if finish is not None and finish.failure is not None:
            sample.finish, self.last_position = finish, position
            self.fail(finish.failure)
            return False
        if offset != sample.tokens:
            self._drop_repeat(sample, offset, token_ids, finishes=finish is not None)
            return False
        if extras is not None:
            if extras.stats is not None:
                sample.stats, sample.cached_tokens = extras.stats, extras.stats.cached_tokens
                sample.weight_version = extras.stats.weight_version
            if extras.prompt_logprobs and not self._add_prompt_logprobs(sample, extras):
                return False
        if finish is None and not token_ids:
            if sample.index not in self._pending:
                self._held.setdefault(sample.index, position)
            return False

        sample.tokens += len(token_ids)
        sample.reasoning_tokens = reasoning_tokens
        if finish is not None:
            sample.finish = finish
            if sample.tokens or sample.stats:
                sample.weight_version = finish.weight_version
            self.unfinished -= 1
            if not self.unfinished:
                self.last_position = position
        if self._detached:
            if not self.unfinished:
                self.stop_clock()
            return bool(token_ids)

        self.buffer_room -= len(token_ids)
        delta = self._pending.get(sample.index)
        if delta is None:
            since = self._held.pop(sample.index, position)
            # The ids are copied, since other readers are given the same list.
            delta = self._pending[sample.index] = Delta(
                sample, since, offset, token_ids[:], [text], [reasoning], [], []
            )
        else:
            delta.token_ids += token_ids
            delta.texts.append(text)
            delta.reasonings.append(reasoning)
        if extras is not None:
            self.buffer_room -= LOGPROB_WEIGHT * len(extras.logprobs)
            if not self._wants_deltas:
                self._count_logprobs(extras)
            delta.logprobs += extras.logprobs
            delta.tool_calls += extras.tool_calls
            delta.finish = finish
            delta.extras = delta.extras or []
            delta.extras.append(RowExtras(len(delta.texts) - 1, reasoning_tokens, extras))
        if self._wants_deltas or not self.unfinished:
            self.wake()
        return bool(token_ids)

    def hang_up(self) -> None:
        self.client_connected = False
        self.wake()

    def detach(self) -> None:
        """The client has gone and the request runs on. From now on its rows are counted, and not kept."""
        self.client_connected, self._detached, self.buffer_room = False, True, sys.maxsize
        self._pending.clear()

    def fail(self, failure: Failure) -> None:
        """End the request. The first failure stands."""
        self.failure = self.failure or failure
        self.wake()

    def stop_clock(self) -> None:
        """Set the request's finish time, unless that is set already."""
        self.finished_time = self.finished_time or time.monotonic()

    def wake(self) -> None:
        if self._waiter is not None:
            waiter, self._waiter = self._waiter, None
            if not waiter.done():
                waiter.set_result(None)

    def changed(self) -> asyncio.Future[None]:
        """Resolves at the next `wake`. A request has one reader."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def accepted(self) -> None:
        """Wait for the tokenizer's verdict. Rows that overtake it are kept."""
        while self.verdict is None or self.refused:
            await self._change_or_raise()

    async def until(self, event: asyncio.Future[int]) -> None:
        event.add_done_callback(lambda _: self.wake())
        while not event.done():
            await self._change_or_raise()

    async def joined(self) -> list[Delta]:
        """Wait for the end, and take each sample's whole output, in order."""
        while self.unfinished or self.failure is not None:
            await self._change_or_raise()
        return sorted(self.take(), key=lambda delta: delta.sample.index)

    def take(self) -> list[Delta]:
        """The deltas since the last call. From the first call on, every new delta wakes the reader."""
        self._wants_deltas, self.buffer_room = True, STREAM_BUFFER_TOKENS
        deltas = list(self._pending.values())
        self._pending.clear()
        if deltas and not self.sent_time:
            self.sent_time = time.monotonic()
        if not self.unfinished:
            self.stop_clock()
        return deltas

    def unsent_from(self) -> int | None:
        """The position of the first row that has arrived and not been taken."""
        return min(
            [*self._held.values(), *(delta.position for delta in self._pending.values())], default=None
        )

    def running_rids(self) -> list[str]:
        """The samples that may still run. An executor does not learn of an error in the detokenizer."""
        return [
            sample.rid for sample in self.samples if sample.finish is None or sample.finish.reason == "error"
        ]

    def finish_reason_of(self, sample: Sample) -> str:
        """The sample's finish reason once its request is closed, whether or not its finish had come."""
        if self.failure is not None and (sample.finish is None or sample.finish.failure is not None):
            return "error"
        return sample.finish.reason if sample.finish else "abort"

    def prompt_of(self, sample: Sample) -> PromptInfo:
        assert self.verdict is not None
        return self.verdict.prompts[sample.index // self.n]

    def usage(self, samples: list[Sample]) -> Usage:
        """Over whole prompts or a single sample. A prompt counts once, however many choices it has."""
        firsts = samples[:: self.n]
        return Usage(
            prompt_tokens=sum(self.prompt_of(sample).num_tokens for sample in firsts),
            cached_tokens=sum(sample.cached_tokens for sample in firsts),
            completion_tokens=sum(sample.tokens for sample in samples),
            reasoning_tokens=sum(sample.reasoning_tokens for sample in samples),
        )

    async def _change_or_raise(self) -> None:
        if self.failure is not None or not self.client_connected:
            raise ApiError(self.failure or HUNG_UP)
        await self.changed()

    def _count_logprobs(self, extras: Extras) -> None:
        self.logprobs_held += sum(1 + len(one.top) + len(one.chosen) for one in extras.logprobs)
        if self.logprobs_held > MAX_WHOLE_LOGPROBS:
            self.fail(TOO_LARGE)

    def _drop_repeat(self, sample: Sample, offset: int, token_ids: list[int], *, finishes: bool) -> None:
        """A row's text cannot be divided by token, so a row that is only partly a repeat is an error too."""
        try:
            if unseen(token_ids, offset, sample.tokens) or finishes:
                raise GapError(f"output arrived for position {offset} where {sample.tokens} was due")
        except GapError as gap:
            self._lost(sample, gap)

    def _add_prompt_logprobs(self, sample: Sample, extras: Extras) -> bool:
        starts = self.record.logprobs_from
        expected = (starts[sample.index // self.n] if starts else 0) + len(sample.prompt_logprobs)
        try:
            new = unseen(extras.prompt_logprobs, extras.prompt_offset, expected, "prompt logprobs")
        except GapError as gap:
            self._lost(sample, gap)
            return False
        sample.prompt_logprobs += new
        return True

    def _lost(self, sample: Sample, gap: GapError) -> None:
        logger.info("%s: %s", sample.rid, gap)
        self.on_gap(self, Failure(message=f"The stream is broken: {gap}.", status=500, code="stream_gap"))
