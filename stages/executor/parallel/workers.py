"""Keeps the ranks' workers in step. Rank 0 schedules, and sends the others each call that its worker gets.

Every rank has all the logits and samples the same tokens from them, so no result travels back.
"""

import zlib
from itertools import count
from queue import SimpleQueue
from weakref import finalize

import msgspec

from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.sampling.grammar import Grammars
from tokenbus.stages.executor.sampling.sampler import Sampler
from tokenbus.stages.executor.scheduler.plan import StepPlan, StepResult
from tokenbus.stages.executor.speculation.drafter import Drafter
from tokenbus.stages.executor.worker.runner import Runner
from tokenbus.stages.executor.worker.worker import Prepared, Worker


class _Compile(msgspec.Struct, tag=True):
    """A job with a grammar, which every rank compiles while the steps go on."""

    number: int
    job: TokenizedGenerateReqInput


class _Step(msgspec.Struct, tag=True):
    plan: StepPlan | None
    """None only waits for the step in flight."""
    released: list[int]
    """The numbers of the compiled jobs that have ended."""
    checksum: int
    """Of the tokens that the last order gave."""


class _Dismiss(msgspec.Struct, tag=True):
    pass


def _checksum(result: StepResult | None) -> int:
    return zlib.crc32(msgspec.msgpack.encode(result and result.tokens))


class LeadingWorker(Worker):
    """Rank 0's worker."""

    def __init__(
        self, ranks: Ranks, runner: Runner, sampler: Sampler, grammars: Grammars, drafter: Drafter | None
    ) -> None:
        super().__init__(runner, sampler, grammars, drafter)
        self._ranks, self._numbers, self._checksum = ranks, count(), _checksum(None)
        self._released: SimpleQueue[int] = SimpleQueue()  # The collector may run on any thread.

    def prepare(self, job: TokenizedGenerateReqInput) -> Prepared:
        prepared = super().prepare(job)
        if prepared.grammar:
            order = _Compile(next(self._numbers), job)
            self._ranks.send(msgspec.msgpack.encode(order))
            finalize(prepared, self._released.put, order.number)
        return prepared

    def execute(self, plan: StepPlan) -> StepResult | None:
        self._announce(plan)
        return super().execute(plan)

    def wait(self) -> StepResult | None:
        self._announce(None)
        return super().wait()

    def dismiss(self) -> None:
        """Have `follow` return on the other ranks. They must follow again before the next step."""
        self._ranks.send(msgspec.msgpack.encode(_Dismiss()))
        self._checksum = _checksum(None)

    def _read(self) -> StepResult | None:
        result = super()._read()
        self._checksum = _checksum(result)
        return result

    def _announce(self, plan: StepPlan | None) -> None:
        released = [self._released.get() for _ in range(self._released.qsize())]
        self._ranks.send(msgspec.msgpack.encode(_Step(plan, released, self._checksum)))


def follow(worker: Worker, ranks: Ranks) -> None:
    """What the other ranks do, until they are dismissed."""
    decoder = msgspec.msgpack.Decoder(_Compile | _Step | _Dismiss)
    compiled: dict[int, Prepared] = {}
    result = None
    while not isinstance(order := decoder.decode(ranks.receive()), _Dismiss):
        if isinstance(order, _Compile):
            compiled[order.number] = worker.prepare(order.job)
            continue
        if order.checksum != _checksum(result):
            raise RuntimeError(
                f"Rank {ranks.rank} sampled other tokens than rank 0. Do their devices differ?"
            )
        for number in order.released:
            del compiled[number]
        result = worker.wait() if order.plan is None else _execute(worker, order.plan)


def _execute(worker: Worker, plan: StepPlan) -> StepResult | None:
    _held = [worker.prepare(one.job) for one in plan.admitted if one.job.sampling.grammar is None]
    return worker.execute(plan)
