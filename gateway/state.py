"""An open request: what has arrived for it, and what its reply has yet to take. No I/O.

Rows come at least once, and are delivered exactly once: a row behind its sample's offset is dropped,
and one ahead of it fails the request. Whatever arrives between two takes is merged, so a reply that
takes only at the end gets the stream, joined.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field

from tokenbus.gateway.errors import ApiError
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import sample_id
from tokenbus.schemas.outputs import Extras, Finish, PositionLogprobs, SampleStats, ToolCallDelta
from tokenbus.schemas.requests import GenerateReqInput, PromptInfo, TokenizeReqInput, TokenizerVerdict

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Sample:
    """One choice of one prompt, as far as it has arrived."""

    rid: str
    index: int
    """Prompt * n + choice."""
    tokens: int = 0
    reasoning_tokens: int = 0
    prompt_logprobs: list[PositionLogprobs] = field(default_factory=list)
    """Complete before the sample's first delta."""
    stats: SampleStats | None = None
    finish: Finish | None = None
    first_token_time: float = 0.0
    last_token_time: float = 0.0


@dataclass(slots=True)
class Delta:
    """What is new for a sample. It has a token or the finish, so only the first has offset 0."""

    sample: Sample
    offset: int
    token_ids: list[int]
    texts: list[str]
    reasonings: list[str]
    logprobs: list[PositionLogprobs]
    tool_calls: list[ToolCallDelta]
    finish: Finish | None = None


@dataclass(slots=True, frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int


class ReqState:
    def __init__(self, request: GenerateReqInput | TokenizeReqInput) -> None:
        self.request = request
        self.opened_time = time.monotonic()
        self.n = count = self._prompt_from = 0
        if isinstance(request, GenerateReqInput):
            self.n, count = request.n, request.n * len(request.prompts)
            if logprobs := request.options.logprobs:
                self._prompt_from = logprobs.prompt_from or 0
        self.samples = [Sample(sample_id(request.rid, index), index) for index in range(count)]
        self.unfinished = count
        self.verdict: TokenizerVerdict | None = None
        self.failure: Failure | None = None
        self._pending: dict[int, Delta] = {}
        self._waiter: asyncio.Future[None] | None = None
        self._wants_deltas = False

    def on_verdict(self, verdict: TokenizerVerdict) -> None:
        if self.verdict is None:
            self.verdict = verdict
            self.failure = self.failure or verdict.failure
            self.wake()

    def on_row(
        self,
        sample: Sample,
        offset: int,
        token_ids: list[int],
        text: str,
        reasoning: str,
        reasoning_tokens: int,
        extras: Extras | None,
    ) -> bool:
        """Take in a row of `BatchStrOutput`, and say whether it had new tokens."""
        if sample.finish is not None or self.failure is not None:
            return False
        finish = extras.finish if extras else None
        if offset != sample.tokens:
            if finish is not None or offset + len(token_ids) > sample.tokens:
                self._lost(sample, "output", offset, sample.tokens, finish)
            return False
        if extras is not None:
            sample.stats = extras.stats or sample.stats
            if extras.prompt_logprobs and not self._add_prompt_logprobs(sample, extras):
                return False
        if finish is not None and finish.failure is not None:
            self.fail(finish.failure)
        elif finish is None and not token_ids:
            return False

        sample.tokens += len(token_ids)
        sample.reasoning_tokens = reasoning_tokens
        delta = self._pending.get(sample.index)
        if delta is None:
            delta = self._pending[sample.index] = Delta(
                sample, offset, token_ids, [text], [reasoning], [], []
            )
        else:
            delta.token_ids += token_ids
            delta.texts.append(text)
            delta.reasonings.append(reasoning)
        if extras is not None:
            delta.logprobs += extras.logprobs
            delta.tool_calls += extras.tool_calls
            if finish is not None:
                sample.finish = finish
                delta.finish = None if finish.failure else finish
                self.unfinished -= 1
        if self._wants_deltas or not self.unfinished:
            self.wake()
        return bool(token_ids)

    def fail(self, failure: Failure) -> None:
        """End the request. The first failure stands."""
        self.failure = self.failure or failure
        self.wake()

    def wake(self) -> None:
        if self._waiter is not None:
            waiter, self._waiter = self._waiter, None
            if not waiter.done():
                waiter.set_result(None)

    def changed(self) -> asyncio.Future[None]:
        """Resolves at the next `wake`. A request has one reader."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    async def accepted(self) -> list[PromptInfo]:
        """Wait for the tokenizer's verdict. Rows that overtake it are kept."""
        while self.verdict is None and self.failure is None:
            await self.changed()
        if self.verdict is None or self.verdict.failure is not None:
            assert self.failure is not None
            raise ApiError(self.failure)
        return self.verdict.prompts

    async def joined(self) -> list[Delta]:
        """Wait for the end, and take each sample's whole output, in order."""
        while self.unfinished and self.failure is None:
            await self.changed()
        if self.failure is not None:
            raise ApiError(self.failure)
        return sorted(self.take(), key=lambda delta: delta.sample.index)

    def take(self) -> list[Delta]:
        """All that is new. From the first call on, every new delta wakes the reader."""
        self._wants_deltas = True
        deltas = list(self._pending.values())
        self._pending.clear()
        return deltas

    def unfinished_rids(self) -> list[str]:
        return [sample.rid for sample in self.samples if sample.finish is None]

    def prompt_of(self, sample: Sample) -> PromptInfo:
        assert self.verdict is not None
        return self.verdict.prompts[sample.index // self.n]

    def usage(self, samples: list[Sample]) -> Usage:
        """Over whole prompts or a single sample. A prompt counts once, however many choices it has."""
        firsts = samples[:: self.n]
        return Usage(
            prompt_tokens=sum(self.prompt_of(sample).num_tokens for sample in firsts),
            cached_tokens=sum(sample.stats.cached_tokens for sample in firsts if sample.stats),
            completion_tokens=sum(sample.tokens for sample in samples),
            reasoning_tokens=sum(sample.reasoning_tokens for sample in samples),
        )

    def _add_prompt_logprobs(self, sample: Sample, extras: Extras) -> bool:
        expected = self._prompt_from + len(sample.prompt_logprobs)
        if extras.prompt_offset > expected:
            self._lost(sample, "prompt logprobs", extras.prompt_offset, expected, extras.finish)
            return False
        sample.prompt_logprobs += extras.prompt_logprobs[expected - extras.prompt_offset :]
        return True

    def _lost(self, sample: Sample, what: str, offset: int, expected: int, finish: Finish | None) -> None:
        message = f"The stream is broken: {what} arrived for position {offset} where {expected} was due."
        logger.error("%s: %s", sample.rid, message)
        self.fail((finish and finish.failure) or Failure(message=message, status=500, code="stream_gap"))
