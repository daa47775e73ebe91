"""An open request: what has arrived for it, and what its reply has yet to take. No I/O.

Rows come at least once, and are delivered exactly once: a row behind its sample's offset is dropped,
and one ahead of it fails the request. Whatever arrives between two takes is merged, so a reply that
takes only at the end gets the stream, joined. A reply that takes as it goes has only so much room.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from tokenbus.gateway.dispatch.samples import Delta, Mark, RowExtras, Sample, Usage
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.limits import MAX_WHOLE_LOGPROBS
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import sample_id
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import LabelRecord, Lifetime, RequestRecord
from tokenbus.schemas.requests import PromptInfo, TokenizeReqInput, TokenizerVerdict

logger = logging.getLogger(__name__)

ROOM = 16384
"""Tokens that may wait for a stream's client."""
LOGPROB_WEIGHT = 16
"""What a token's logprobs count for against that."""

HUNG_UP = Failure(message="The client closed the connection.", status=499)
TOO_LARGE = Failure(
    message=f"A whole reply may have {MAX_WHOLE_LOGPROBS} logprobs. Stream it, or ask for fewer.",
    status=413,
    param="stream",
)


class ReqState:
    def __init__(
        self,
        request: AnyRequest | TokenizeReqInput | RequestRecord,
        record: RequestRecord | None = None,
    ) -> None:
        """Given a record for a request, it reads back the output of one that was sent earlier."""
        self.request, self.record = request, record
        self.labels: list[LabelRecord] = []
        self.reads_back = isinstance(request, RequestRecord)
        self.lifetime: Lifetime = record.lifetime if record else "plain"
        self.lasts = self.lifetime != "plain"
        self.opened_time = time.monotonic()
        self.sent_time = self.finished_time = 0.0
        """When its first and its last output were taken. Monotonic, as are its samples' times."""
        self.n = count = 0
        if not isinstance(request, TokenizeReqInput):
            prompts = request.num_prompts if isinstance(request, RequestRecord) else len(request.prompts)
            self.n, count = request.n, request.n * prompts
        self.samples = [Sample(sample_id(request.rid, index), index) for index in range(count)]
        self.unfinished = count
        self.verdict: TokenizerVerdict | None = None
        self.failure: Failure | None = None
        self.position = 0
        """Where in the text log its feed starts."""
        self.last_position: int | None = None
        """Where its end was found."""
        self.room = sys.maxsize
        self.logprobs_held = 0
        """With their alternatives, before the first take."""
        self.parked = False
        """It ran out of room, and is not being fed."""
        self.attended = True
        self.announced = False
        """Its client has been told its id."""
        self.on_accepted: Callable[[], Awaitable[None]] | None = None
        """What its dialect does between the verdict and the first byte."""
        self.on_settled: Callable[[ReqState, RequestRecord], None] | None = None
        """Told of the record that has its outcome."""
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

    def carry_on(self, position: int, marks: list[Mark]) -> None:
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
            if finish is not None or offset + len(token_ids) > sample.tokens:
                self._lost(sample, "output", offset, sample.tokens)
            return False
        if extras is not None:
            if extras.stats is not None:
                sample.stats, sample.cached_tokens = extras.stats, extras.stats.cached_tokens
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
            self.unfinished -= 1
            if not self.unfinished:
                self.last_position = position
        if self._detached:
            if not self.unfinished:
                self.conclude()
            return bool(token_ids)

        self.room -= len(token_ids)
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
            self.room -= LOGPROB_WEIGHT * len(extras.logprobs)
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
        self.attended = False
        self.wake()

    def detach(self) -> None:
        """From now on, only keep count."""
        self.attended, self._detached, self.room = False, True, sys.maxsize
        self._pending.clear()

    def fail(self, failure: Failure) -> None:
        """End the request. The first failure stands."""
        self.failure = self.failure or failure
        self.wake()

    def conclude(self) -> None:
        """Stop its clock. The first call counts."""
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
        """All that is new. From the first call on, every new delta wakes the reader."""
        self._wants_deltas, self.room = True, ROOM
        deltas = list(self._pending.values())
        self._pending.clear()
        if deltas and not self.sent_time:
            self.sent_time = time.monotonic()
        if not self.unfinished:
            self.conclude()
        return deltas

    def unsent_from(self) -> int | None:
        """The position of the first row that has arrived and not been taken."""
        return min(
            [*self._held.values(), *(delta.position for delta in self._pending.values())], default=None
        )

    def running_rids(self) -> list[str]:
        """The samples that an executor may have. It knows nothing of an error in the detokenizer."""
        return [
            sample.rid for sample in self.samples if sample.finish is None or sample.finish.reason == "error"
        ]

    def finish_reason_of(self, sample: Sample) -> str:
        """For a request that has been closed, whether or not the sample's finish had come."""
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
        if self.failure is not None or not self.attended:
            raise ApiError(self.failure or HUNG_UP)
        await self.changed()

    def _count_logprobs(self, extras: Extras) -> None:
        self.logprobs_held += sum(1 + len(one.top) + len(one.chosen) for one in extras.logprobs)
        if self.logprobs_held > MAX_WHOLE_LOGPROBS:
            self.fail(TOO_LARGE)

    def _add_prompt_logprobs(self, sample: Sample, extras: Extras) -> bool:
        starts = self.record.logprobs_from if self.record else []
        expected = (starts[sample.index // self.n] if starts else 0) + len(sample.prompt_logprobs)
        if extras.prompt_offset > expected:
            self._lost(sample, "prompt logprobs", extras.prompt_offset, expected)
            return False
        sample.prompt_logprobs += extras.prompt_logprobs[expected - extras.prompt_offset :]
        return True

    def _lost(self, sample: Sample, what: str, offset: int, expected: int) -> None:
        message = f"The stream is broken: {what} arrived for position {offset} where {expected} was due."
        logger.error("%s: %s", sample.rid, message)
        self.fail(Failure(message=message, status=500, code="stream_gap"))
