"""Finds the requests that the bus seems to have lost. No I/O.

Silence alone proves nothing, since a request may be queued behind others. It is suspect only while
the workers that should have it are idle, or while one that was sent well after it has got further in
the same subqueue. Sending it again is harmless: it has the same ids and seeds, and repeats are dropped.

A claim is seen only through its partition, which may lag behind others. So jobs are compared within one.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.infra.runtime.tokenizer_worker import LARGE_BATCH
from tokenbus.schemas.ids import request_id_of, sample_index_of
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.requests import TokenizeReqInput
from tokenbus.schemas.status import Stage

SUSPECT_ROUNDS = 10
"""A request is lost after this many suspect rounds in a row. That is longer than a dead worker's lease,
whose expiry repairs most losses by itself.
"""
OVERTAKE_ROUNDS = 2
"""A request that was queued this many rounds after another is surely behind it in the queue."""


@dataclass(slots=True)
class _Watch:
    queued: int
    """The round in which the request was last seen to enter a queue."""
    subqueue: int
    partition: int
    urgent: set[int]
    """The prompts whose jobs go to the priority queue."""
    delayed: int = 0
    """The latest round in which a tokenizer may have let other requests pass it."""
    accepted: bool = False
    claimed: set[int] = field(default_factory=set)
    """The request's prompts that an executor has taken."""
    progress: tuple[int, ...] = ()
    silent: int = 0
    suspect: int = 0


class Watchdog:
    def __init__(self) -> None:
        self._round = 0
        self._watched: dict[str, tuple[ReqState, _Watch]] = {}
        self._passed: dict[tuple[str, int], int] = {}
        """For each subqueue, the latest round in which a request entered it that has since left it."""

    def add(self, state: ReqState, request: AnyRequest | TokenizeReqInput) -> None:
        urgent: set[int] = set()
        if isinstance(request, AnyRequest):
            urgent = {
                prompt for prompt in range(len(request.prompts)) if request.terms_of(prompt).priority > 0
            }
        self._watched[state.rid] = (
            state,
            _Watch(self._round, request.subqueue, state.record.partition, urgent),
        )

    def remove(self, state: ReqState) -> None:
        self._observe(*self._watched.pop(state.rid))

    def on_claims(self, rids: Iterable[str]) -> None:
        for rid in rids:
            if (found := self._watched.get(request_id_of(rid))) is not None:
                found[1].claimed.add(sample_index_of(rid) // found[0].n)

    def lost(self, idle: Collection[Stage], *, healthy: bool, delayed: bool = False) -> list[ReqState]:
        """Call it once a round. `idle` has the stages in which no worker has work.

        `delayed` says that a tokenizer has long held a costly request, or a batch that it sends in slices.
        """
        self._round += 1
        for state, watch in self._watched.values():
            self._observe(state, watch)
            if delayed and (not watch.accepted or state.record.num_prompts > LARGE_BATCH):
                watch.delayed = self._round
        lost = []
        for state, watch in self._watched.values():
            tokens = sum(sample.tokens for sample in state.samples)
            progress = (watch.accepted, len(watch.claimed), tokens, state.unfinished)
            silent, watch.progress = progress == watch.progress, progress
            watch.silent = watch.silent + 1 if silent else 0
            suspect = healthy and silent and self._is_suspect(state, watch, idle)
            watch.suspect = watch.suspect + 1 if suspect else 0
            if watch.suspect >= SUSPECT_ROUNDS:
                watch.suspect, watch.queued = 0, self._round
                lost.append(state)
        return lost

    def stalled(self) -> list[ReqState]:
        """The requests that have begun, and been silent since. While executors are busy, none is suspect."""
        watched = self._watched.values()
        return [state for state, watch in watched if watch.claimed and watch.silent >= SUSPECT_ROUNDS]

    def _observe(self, state: ReqState, watch: _Watch) -> None:
        if state.verdict is not None and not watch.accepted:
            self._pass("requests", watch)
            watch.accepted, entered = True, self._round
        else:
            entered = watch.queued
        watch.claimed.update(
            sample.index // state.n
            for sample in state.samples
            if sample.stats or sample.tokens or (sample.finish and sample.finish.reason != "abort")
        )
        for queue in _job_queues(watch, watch.claimed):
            self._pass(queue, watch)
        if not watch.claimed:
            watch.queued = entered

    def _pass(self, queue: str, watch: _Watch) -> None:
        key = queue, watch.subqueue
        self._passed[key] = max(self._passed.get(key, 0), watch.queued)

    def _is_overtaken(self, queue: str, watch: _Watch) -> bool:
        return (
            self._passed.get((queue, watch.subqueue), 0) >= max(watch.queued, watch.delayed) + OVERTAKE_ROUNDS
        )

    def _is_suspect(self, state: ReqState, watch: _Watch, idle: Collection[Stage]) -> bool:
        if state.ended or state.parked:
            return False
        if not watch.accepted:
            return "tokenizer" in idle or self._is_overtaken("requests", watch)
        unclaimed = {sample.index // state.n for sample in state.samples} - watch.claimed
        return "executor" in idle or any(
            self._is_overtaken(queue, watch) for queue in _job_queues(watch, unclaimed)
        )


def _job_queues(watch: _Watch, prompts: set[int]) -> set[str]:
    """The queues of those prompts' jobs, as seen through the request's partition."""
    queues = {"priority-jobs" if prompt in watch.urgent else "jobs" for prompt in prompts}
    return {f"{queue}.{watch.partition}" for queue in queues}
