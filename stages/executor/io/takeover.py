"""For a job that is taken over: reads the tokens of its earlier holders back from the sampled log.

One scan serves all the jobs that are waiting when it starts. As in the output processor, a row counts
only under the latest granted claim before it. The verdict says how many tokens there must be, so a
log that has lost any gives an error, and never a shorter history.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import aclosing
from dataclasses import dataclass, field

from tokenbus.infra.bus import PARTITIONS, SAMPLED, Bus
from tokenbus.schemas.base import Message
from tokenbus.schemas.control import Claim, ClaimVerdict
from tokenbus.schemas.ids import partition_of
from tokenbus.schemas.outputs import BatchSampledOutput, unseen

GATHER_DELAY = 0.02
"""How long a scan waits for more jobs. A dead executor's jobs come back together, in several pulls."""
MAX_SCAN_SLICE = 0.005
"""How long a scan may keep the thread from the running jobs' rows and renewals."""

Outputs = dict[str, list[int]]


@dataclass
class History:
    """One job's tokens, as a scan finds them."""

    verdict: ClaimVerdict
    outputs: Outputs = field(init=False)
    attempt: int | None = None
    """None until the job's first claim is seen. If that claim is lost, nothing says which rows are void."""

    def __post_init__(self) -> None:
        self.outputs = {sample.rid: [] for sample in self.verdict.samples}

    def on_claim(self, claim: Claim, position: int) -> None:
        if position == self.verdict.first_attempt or (self.attempt is not None and not claim.optimistic):
            self.attempt = position

    def on_row(self, rid: str, attempt: int, offset: int, tokens: list[int]) -> None:
        output = self.outputs[rid]
        if attempt == self.attempt and offset <= len(output):  # after a gap, `result` finds the output short
            output += unseen(tokens, offset, len(output))

    def result(self) -> Outputs | None:
        whole = all(len(self.outputs[sample.rid]) == sample.tokens for sample in self.verdict.samples)
        return self.outputs if whole else None


_Waiter = tuple[History, asyncio.Future[Outputs | None]]


class HistoryReader:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._waiters: defaultdict[int, list[_Waiter]] = defaultdict(list)
        self._wanted = [asyncio.Event() for _ in range(PARTITIONS)]

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for partition in range(PARTITIONS):
                tasks.create_task(self._serve(partition))

    async def outputs(self, verdict: ClaimVerdict) -> Outputs | None:
        """Each live sample's tokens up to the claim, or None if the log no longer has them all."""
        history = History(verdict)
        if (nothing_to_read := history.result()) is not None:
            return nothing_to_read
        partition = partition_of(verdict.rid, PARTITIONS)
        found: asyncio.Future[Outputs | None] = asyncio.get_running_loop().create_future()
        self._waiters[partition].append((history, found))
        self._wanted[partition].set()
        return await found

    async def _serve(self, partition: int) -> None:
        while True:
            await self._wanted[partition].wait()
            await asyncio.sleep(GATHER_DELAY)
            self._wanted[partition].clear()
            if waiters := [waiter for waiter in self._waiters.pop(partition) if not waiter[1].done()]:
                await self._scan(partition, waiters)

    async def _scan(self, partition: int, waiters: list[_Waiter]) -> None:
        histories = {rid: history for history, _ in waiters for rid in history.outputs}
        start = min(history.verdict.first_attempt for history, _ in waiters)
        waiters.sort(key=lambda waiter: -waiter[0].verdict.attempt)
        cursor = await self._bus.follow(SAMPLED, partition, after=start - 1)
        turn_ends = 0.0
        async with aclosing(cursor.__aiter__()) as log:
            async for position, message in log:
                while waiters and (waiters[-1][1].done() or waiters[-1][0].verdict.attempt <= position):
                    history, found = waiters.pop()
                    for rid in history.outputs:
                        del histories[rid]
                    if not found.done():
                        found.set_result(history.result())
                if not waiters:
                    return
                _feed(histories, message, position)
                if time.monotonic() > turn_ends:
                    await asyncio.sleep(0)
                    turn_ends = time.monotonic() + MAX_SCAN_SLICE


def _feed(histories: dict[str, History], message: Message, position: int) -> None:
    if isinstance(message, BatchSampledOutput):
        for row, rid in enumerate(message.rids):
            if history := histories.get(rid):
                history.on_row(rid, message.attempts[row], message.offsets[row], message.token_ids[row])
    elif isinstance(message, Claim):
        for rid in message.rids:
            if history := histories.get(rid):
                history.on_claim(message, position)
