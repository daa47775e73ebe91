"""Sends jobs as a new request, and stands in for its gateway: it keeps the record and holds the lease.

If the command is interrupted it aborts the request, and if it is killed the lease runs out.
"""

import asyncio
import secrets
import time
from collections import defaultdict
from contextlib import aclosing, suppress
from typing import Literal, Self

from msgspec.structs import replace

from tokenbus.cli.debug.escape import escaped
from tokenbus.cli.debug.images import without_image_bytes
from tokenbus.infra.bus import PARTITIONS, TEXT, Bus, Membership, notices
from tokenbus.infra.bus.streams import MAX_AGE
from tokenbus.infra.diagnostics.history import Entry, Output
from tokenbus.infra.diagnostics.history.output import rows_of
from tokenbus.infra.diagnostics.history.request import BOUNDARIES
from tokenbus.infra.errors import StartupError
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.ids import new_request_id, partition_of
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.records import Outcome, PromptRecord, RequestRecord, RouteLease

PREFIX = "replay-"
PRIORITY = -INT32_MAX
PATIENCE = 10
"""Seconds for which a stage may be missing."""
FAREWELL = 2.0


class Submission:
    def __init__(self, bus: Bus, membership: Membership, card: ModelCard, record: RequestRecord) -> None:
        self.card, self.rid, self.route = card, record.rid, record.route
        self.response_id = PREFIX + record.rid
        self._bus, self._membership, self._record = bus, membership, record
        self._outputs: defaultdict[str, Output] = defaultdict(Output)
        self._position: int | None = None

    @classmethod
    async def open(cls, bus: Bus, like: RequestRecord) -> Self:
        """Nothing is sent yet. Raises StartupError."""
        membership = await bus.membership()
        try:
            card = await asyncio.wait_for(membership.card(), PATIENCE)
        except TimeoutError:
            raise StartupError(f"Cannot regenerate: {escaped(bus.streams.model)} has no workers.") from None
        rid, now = new_request_id(), time.time()
        record = RequestRecord(
            rid=rid,
            route=secrets.token_hex(8),
            partition=partition_of(rid, PARTITIONS),
            num_prompts=like.num_prompts,
            n=like.n,
            seed=like.seed,
            priority=PRIORITY,
            options=like.options,
            lifetime="plain",
            id_prefix=PREFIX,
            grace=0.0,
            received_time=now,
            accepted_time=now,
            tokenized_time=now,
            deadline=now + MAX_AGE,
            log_ends={log.name: await bus.end_of(log) for log in BOUNDARIES},
        )
        return cls(bus, membership, card, record)

    async def run(self, prompts: PromptRecord) -> defaultdict[str, Output]:
        """Each sample's output, once all have finished. Raises StartupError."""
        request = replace(prompts.request, rid=self.rid, route=self.route)
        prompts = replace(prompts, rid=self.rid, route=self.route, request=request, card=self.card)
        waiting = {sample.rid for job in prompts.jobs for sample in job.samples}
        kind: Literal["completed", "aborted"] = "aborted"
        recorded = replace(prompts, jobs=[*map(without_image_bytes, prompts.jobs)])
        for message in (self._record, recorded, *prompts.jobs):
            self._bus.post(message)
        tasks = [asyncio.create_task(self._read(waiting)), asyncio.create_task(self._attend())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            kind = "completed"
        finally:
            for task in tasks:
                cancel(task)
            await self._close(kind)
        return self._outputs

    async def _read(self, waiting: set[str]) -> None:
        cursor = await self._bus.follow(TEXT, self.route, after=self._record.log_ends[TEXT.name])
        async with aclosing(aiter(cursor)) as messages:
            async for position, message in messages:
                for row in rows_of([Entry(position=position, time=cursor.stored_time, message=message)]):
                    (output := self._outputs[row.rid]).add(row)
                    if output.finish is None:
                        continue
                    if output.gap or output.finish.reason in ("abort", "error"):
                        failure = output.finish.failure
                        reason = escaped(failure.message) if failure else "It was cut short."
                        raise StartupError(f"Cannot regenerate: {self.response_id} failed. {reason}")
                    waiting.discard(row.rid)
                if not waiting:
                    self._position = position
                    return

    async def _attend(self) -> None:
        """It ends only by giving up."""
        rounds = 0
        while True:
            await notices.announce(self._bus, RouteLease(route=self.route, rids=[self.rid]))
            await asyncio.sleep(notices.INTERVAL)
            problems = [f"the {s} is {p}" for s, p in self._membership.problems().items() if s != "tokenizer"]
            if self._membership.paused():
                problems.append("generation is paused")
            if (rounds := rounds + 1 if problems else 0) >= PATIENCE:
                raise StartupError(f"Cannot regenerate: {problems[0]}.")

    async def _close(self, kind: Literal["completed", "aborted"]) -> None:
        if kind == "aborted":
            self._bus.post(self._record.abort())
        tokens = sum(len(output.token_ids) for output in self._outputs.values())
        outcome = Outcome(
            kind=kind, finished_time=time.time(), completion_tokens=tokens, last_position=self._position
        )
        self._bus.post(replace(self._record, outcome=outcome))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._bus.outbox.flush(), FAREWELL)
