"""The output processor of one partition: claims, sampled rows and aborts in, accepted rows and stops out.

Every sample that it hears of finishes exactly once. Its output is a function of its input log.

It also decides who holds a job. A claim on live samples supersedes their holder, and is answered with
how far they have come. An optimistic one is refused instead, since its executor has started afresh.
All of a sample's output is from the same weights: a claim with others aborts a sample that has begun.
"""

from collections.abc import Iterator
from typing import ClassVar

import msgspec

from tokenbus.schemas import quarantine, timestamps
from tokenbus.schemas.base import Failure, Message
from tokenbus.schemas.control import AbortReq, Claim, ClaimVerdict, EndThinkingReq, HolderNote, StopReq
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import BatchSampledOutput, BatchTokenIDOutput, Extras, Finish
from tokenbus.schemas.timeline import Stamps
from tokenbus.stages.decoding.offsets import (
    EARLY_FACTOR,
    MAX_LIVE,
    NO_EXTRAS,
    OVERLOADED,
    UNKNOWN,
    RecentIds,
    bad_row,
    failed,
)
from tokenbus.stages.decoding.output_parser import DecodeConfig
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.output_processor.sample_state import LiveSample


class _Snapshot(msgspec.Struct):
    live: dict[str, LiveSample]
    finished: list[str]
    aborted_early: list[str]
    ended_early: list[str]


class _Output:
    """What one input message gives rise to."""

    def __init__(self, stored: float = 0.0) -> None:
        self.stored = stored
        self.rows = BatchTokenIDOutput()
        self.stopped: list[str] = []

    def messages(self) -> list[Message]:
        # The stop comes second: it tells executors that the finish is stored.
        rows: list[Message] = [self.rows] if self.rows.rids else []
        return [*rows, StopReq(rids=self.stopped)] if self.stopped else rows


class OutputProcessor:
    STATE: ClassVar[type[msgspec.Struct]] = _Snapshot

    def __init__(self, vocab: Vocab, card: ModelCard, capacity: int = MAX_LIVE) -> None:
        self._config = DecodeConfig(vocab, card)
        self._capacity = capacity
        self._live: dict[str, LiveSample] = {}
        self._finished = RecentIds()
        # Aborts and requests to end thinking that came before their claim. They are kept apart from
        # `_finished`, so that other traffic cannot push them out while their job waits in the queue.
        self._aborted_early = RecentIds(times=EARLY_FACTOR)
        self._ended_early = RecentIds(times=EARLY_FACTOR)

    def __len__(self) -> int:
        return len(self._live)

    def live(self) -> Iterator[tuple[str, str, int]]:
        """Each live sample's id, route and number of tokens."""
        return ((rid, sample.route, sample.offsets.offset) for rid, sample in self._live.items())

    def handle(self, message: Message, position: int, stored: float = 0.0) -> list[Message]:
        """`stored` is when the broker stored the message. Without it, no row is stamped."""
        match message:
            case BatchSampledOutput():
                return self._accept(message, position, _Output(stored))
            case Claim():
                return self._claim(message, position, _Output(stored))
            case HolderNote():
                for rid in message.rids:
                    if (sample := self._live.get(rid)) is not None:
                        sample.ownership.note(message.attempt, message.event)
            case AbortReq():
                return self._abort(message, _Output(stored))
            case EndThinkingReq():
                return self._end_thinking(message)
        return []

    def fail_all(self, failure: Failure) -> list[Message]:
        out = _Output()
        for rid, sample in list(self._live.items()):
            self._cut(out, rid, sample, failed(failure), sample.offsets.offset)
        return out.messages()

    def snapshot(self) -> bytes:
        recent = (self._finished, self._aborted_early, self._ended_early)
        return msgspec.msgpack.encode(_Snapshot(self._live, *map(list, recent)))

    def restore(self, data: bytes) -> None:
        state = msgspec.msgpack.decode(data, type=_Snapshot)
        self._live = state.live
        self._finished = RecentIds(state.finished)
        self._aborted_early = RecentIds(state.aborted_early, EARLY_FACTOR)
        self._ended_early = RecentIds(state.ended_early, EARLY_FACTOR)

    def _accept(self, batch: BatchSampledOutput, position: int, out: _Output) -> list[Message]:
        for rid, route, attempt, offset, tokens, extras in batch.rows():
            sample = self._live.get(rid)
            if sample is None:
                if not self._has_finished(rid):
                    self._refuse(out, rid, route, failed(UNKNOWN), offset)
                continue
            if attempt != sample.ownership.attempt:
                continue
            start = sample.offsets.offset
            try:
                tokens, extras = sample.accept(self._config, offset, tokens, extras, position)
            except Exception as error:  # a bad row fails its sample alone
                reported = extras.failure if extras is not None else None
                finish = failed(reported) if reported is not None else bad_row(rid, error)
                self._cut(out, rid, sample, finish, start)
                continue
            last = extras is not None and extras.finish is not None
            if tokens or (extras is not None and extras != NO_EXTRAS):
                if last or not start:
                    extras = sample.stamp(tokens, extras, out.stored)
                out.rows.append(rid, route, attempt, start, tokens, extras, sample.reasoning_tokens)
            if last:
                self._retire(out, rid)
        return out.messages()

    def _claim(self, claim: Claim, position: int, out: _Output) -> list[Message]:
        begun = any(rid in self._live for rid in claim.rids)
        granted = not (begun and claim.optimistic)
        for rid in dict.fromkeys(claim.rids):
            if (live := self._live.get(rid)) is not None:
                if granted and live.would_mix_weights(claim):
                    self._cut(
                        out, rid, live, live.close(self._config, Finish(reason="abort")), live.offsets.offset
                    )
                elif granted:
                    live.pass_to(claim, position)
            # A job's samples begin together, so one that is missing has finished, even if forgotten.
            elif self._aborted_early.pop(rid) or begun or rid in self._finished:
                self._retire(out, rid)
            else:
                self._admit(out, rid, claim, position)
        samples = {rid: self._live[rid] for rid in claim.rids if rid in self._live}
        if granted:
            for sample in samples.values():
                sample.stamps = timestamps.claimed(sample.stamps, out.stored)
        if any(sample.ownership.guilty for sample in samples.values()):
            for rid, sample in samples.items():
                self._cut(out, rid, sample, failed(quarantine.EXECUTOR.failure), sample.offsets.offset)
            return out.messages()

        answers = out.messages()
        if samples and (begun or not claim.optimistic):
            answers.append(_verdict(claim, position, samples, granted=granted))
        if to_end := [rid for rid, sample in samples.items() if granted and sample.owes_end_thinking]:
            answers.append(EndThinkingReq(rid=claim.rid, route=claim.route, rids=to_end))
        return answers

    def _admit(self, out: _Output, rid: str, claim: Claim, position: int) -> None:
        if len(self._live) >= self._capacity:
            self._refuse(out, rid, claim.route, failed(OVERLOADED))
        else:
            sample = self._live[rid] = LiveSample.open(self._config, claim, position)
            sample.end_requested = self._ended_early.pop(rid)

    def _abort(self, abort: AbortReq, out: _Output) -> list[Message]:
        finish = Finish(reason="abort", failure=abort.failure)
        for rid in abort.rids:
            if (sample := self._live.get(rid)) is not None:
                closed = sample.close(self._config, finish)
                self._cut(out, rid, sample, closed, sample.offsets.offset)
            elif not self._has_finished(rid):
                self._refuse(out, rid, abort.route, finish)
                self._aborted_early.add(rid)
        return out.messages()

    def _end_thinking(self, request: EndThinkingReq) -> list[Message]:
        rids = [rid for rid in request.rids if not self._has_finished(rid)]
        for rid in rids:
            if (sample := self._live.get(rid)) is not None:
                sample.end_requested = True
            else:
                self._ended_early.add(rid)
        return [msgspec.structs.replace(request, rids=rids)] if rids else []

    def _has_finished(self, rid: str) -> bool:
        return rid in self._finished or rid in self._aborted_early

    def _cut(self, out: _Output, rid: str, sample: LiveSample, finish: Finish, offset: int) -> None:
        """End a live sample with a row that has no tokens."""
        extras = sample.stamp([], Extras(finish=finish, spec=sample.unsent_spec), out.stored)
        out.rows.append(
            rid, sample.route, sample.ownership.attempt, offset, [], extras, sample.reasoning_tokens
        )
        self._retire(out, rid)

    def _refuse(self, out: _Output, rid: str, route: str, finish: Finish, offset: int = 0) -> None:
        """End a sample that is not live."""
        stamps = Stamps(last_sampled=out.stored) if out.stored else None
        out.rows.append(rid, route, 0, offset, [], Extras(finish=finish, stamps=stamps), 0)
        self._retire(out, rid)

    def _retire(self, out: _Output, rid: str) -> None:
        self._live.pop(rid, None)
        self._ended_early.pop(rid)
        self._finished.add(rid)
        out.stopped.append(rid)


def _verdict(claim: Claim, position: int, samples: dict[str, LiveSample], *, granted: bool) -> ClaimVerdict:
    return ClaimVerdict(
        rid=claim.rid,
        route=claim.route,
        attempt=position,
        granted=granted,
        job_position=claim.job_position,
        first_attempt=min(sample.ownership.first_attempt for sample in samples.values()),
        samples=[sample.progress(rid) for rid, sample in samples.items()],
        suspect=any(sample.ownership.suspect for sample in samples.values()),
    )
