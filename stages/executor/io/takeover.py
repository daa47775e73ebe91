"""For a job that is taken over: reads the tokens of its earlier holders back from the sampled log.

One scan serves all the jobs that are waiting when it starts. As in the output processor, a row counts
only under the latest granted claim before it. The verdict says how many tokens there must be, so a
log that has lost any gives an error, and never a shorter history.

Tokens that the sampled log has discarded or erased are read from the archive and the text log instead.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS, Bus, BusError
from tokenbus.infra.bus.archive import find_record, find_shelved, rows_in_log, transcripts
from tokenbus.infra.bus.reads import stream_info
from tokenbus.infra.bus.snapshots import wait_until_handled
from tokenbus.infra.tasks import TaskGroup
from tokenbus.schemas.archive import TextRow
from tokenbus.schemas.base import Message
from tokenbus.schemas.control import Claim, ClaimVerdict
from tokenbus.schemas.ids import request_id_of
from tokenbus.schemas.outputs import BatchSampledOutput, unseen

GATHER_DELAY = 0.02
"""How long a scan waits for more jobs. A dead executor's jobs come back together, in several pulls."""
MAX_SCAN_SLICE = 0.005
"""How long a scan may keep the thread from the running jobs' rows and renewals."""
RETRY_WAIT = 0.5
TEXT_READS = 3
"""The detokenizer may be behind at the first reading, and the archiver at the second."""

T = TypeVar("T")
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
        if attempt == self.attempt:
            self.add(rid, offset, tokens)

    def add(self, rid: str, offset: int, tokens: list[int]) -> None:
        output = self.outputs[rid]
        if offset <= len(output):  # after a gap, `result` finds the output short
            output += unseen(tokens, offset, len(output))

    def result(self) -> Outputs | None:
        whole = all(len(self.outputs[sample.rid]) == sample.tokens for sample in self.verdict.samples)
        return self.outputs if whole else None


_Waiter = tuple[History, asyncio.Future[Outputs | None]]


class _Scans:
    """Gathers the jobs that ask at about the same time, so that they share a scan."""

    def __init__(self, scan: Callable[[list[_Waiter]], Awaitable[None]]) -> None:
        self._scan = scan
        self._waiters: list[_Waiter] = []
        self._wanted = asyncio.Event()

    async def ask(self, verdict: ClaimVerdict) -> Outputs | None:
        found: asyncio.Future[Outputs | None] = asyncio.get_running_loop().create_future()
        self._waiters.append((History(verdict), found))
        self._wanted.set()
        return await found

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            await asyncio.sleep(GATHER_DELAY)
            self._wanted.clear()
            waiters, self._waiters = [waiter for waiter in self._waiters if not waiter[1].done()], []
            if waiters:
                await self._scan(waiters)


class HistoryReader:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._sampled = [
            _Scans(partial(self._scan, partition)) for partition in range(bus.streams.partitions)
        ]
        self._text = _Scans(self._scan_text)

    async def run(self) -> None:
        async with TaskGroup() as tasks:
            for scans in (*self._sampled, self._text):
                tasks.create_task(scans.run())

    async def outputs(self, verdict: ClaimVerdict) -> Outputs | None:
        """Each live sample's tokens up to the claim, or None if they are no longer all stored."""
        if (nothing := History(verdict).result()) is not None:
            return None if await _patiently(partial(self._was_begun, verdict)) else nothing
        log = await _patiently(partial(stream_info, self._bus, SAMPLED))
        if log.state.first_seq <= verdict.first_attempt:
            outputs = await self._sampled[self._bus.streams.partition_of(verdict.rid)].ask(verdict)
            if outputs is not None:
                return outputs
        return await self._text.ask(verdict)

    async def _was_begun(self, verdict: ClaimVerdict) -> bool:
        """Whether the output processor has forgotten tokens. A fresh start might not give them again."""
        if (shelved := await find_shelved(self._bus, request_id_of(verdict.rid))) is None:
            return False
        rids = {sample.rid for sample in verdict.samples}
        async with aclosing(transcripts(self._bus, shelved)) as stored:
            async for transcript in stored:
                if any(row.token_ids and transcript.rid + row.sample in rids for row in transcript.rows):
                    return True
        return False

    async def _scan_text(self, waiters: list[_Waiter]) -> None:
        for reads in range(1, TEXT_READS + 1):
            await _patiently(partial(self._read_text, [history for history, _ in waiters]))
            for history, found in waiters:
                if not found.done() and (history.result() is not None or reads == TEXT_READS):
                    found.set_result(history.result())
            if not (waiters := [waiter for waiter in waiters if not waiter[1].done()]):
                return
            await _patiently(partial(wait_until_handled, self._bus, TOKENS))
            await asyncio.sleep(RETRY_WAIT * (reads - 1))

    async def _read_text(self, histories: list[History]) -> None:
        by_sample = {rid: history for history in histories for rid in history.outputs}

        def add(request_id: str, row: TextRow) -> None:
            if history := by_sample.get(rid := request_id + row.sample):
                history.add(rid, row.offset, row.token_ids)

        read_to = {}
        for request_id in {*map(request_id_of, by_sample)}:
            record = await find_record(self._bus, request_id)
            read_to[request_id] = max(record.first_position - 1, 0) if record else 0
            if shelved := await find_shelved(self._bus, request_id):
                async for transcript in transcripts(self._bus, shelved):
                    read_to[request_id] = transcript.end
                    for row in transcript.rows:
                        add(request_id, row)
        async for request_id, row in rows_in_log(self._bus, read_to, await self._bus.end_of(TEXT)):
            add(request_id, row)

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


async def _patiently(read: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await read()
        except BusError:
            await asyncio.sleep(RETRY_WAIT)


def _feed(histories: dict[str, History], message: Message, position: int) -> None:
    if isinstance(message, BatchSampledOutput):
        for row, rid in enumerate(message.rids):
            if history := histories.get(rid):
                history.on_row(rid, message.attempts[row], message.offsets[row], message.token_ids[row])
    elif isinstance(message, Claim):
        for rid in message.rids:
            if history := histories.get(rid):
                history.on_claim(message, position)
