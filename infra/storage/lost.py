"""Finds the archived requests that the broker has lost, as in a power cut, and whose gateway has gone too.

A request is in a queue until its finish is in the tokens log. So one that is in no queue, and that has no
finish in the text log once the detokenizer has caught up, will never end by itself. It is sent again, which
is harmless since it has the same ids and seeds. If that does not help, it ends with an error.
"""

import logging
import math
from collections import Counter

from tokenbus.infra.bus import TOKENS, Bus
from tokenbus.infra.bus.archive import find_record, first_of
from tokenbus.infra.bus.notices import HeardLeases
from tokenbus.infra.bus.reads import first_after
from tokenbus.infra.bus.snapshots import wait_until_handled
from tokenbus.infra.bus.streams import CHECKPOINTS, QUEUES
from tokenbus.infra.bus.unfinished import aborts_of_all
from tokenbus.infra.storage.archiver import Archiver, Ongoing
from tokenbus.schemas.outputs import BatchStrOutput, Extras, Finish
from tokenbus.schemas.records import LOST
from tokenbus.schemas.requests import GenerateReqInput

logger = logging.getLogger(__name__)

CHECK_INTERVAL = 5.0
MAX_RESUBMITS = 2


class LostRequests:
    def __init__(self, bus: Bus, archiver: Archiver, leases: HeardLeases) -> None:
        self._bus, self._archiver, self._leases = bus, archiver, leases
        self._resubmits: Counter[str] = Counter()

    async def round(self) -> None:
        ongoing = self._archiver.ongoing
        self._resubmits = Counter({rid: count for rid, count in self._resubmits.items() if rid in ongoing})
        held = self._leases.held()  # A gateway watches over the requests that it has sent.
        orphans = [
            one for rid, one in ongoing.items() if one.unfinished and (rid, one.entry.route) not in held
        ]
        if not orphans:
            return
        # Reading the queues is slow, so it is done only for requests that are older than all that is queued.
        firsts = [await first_after(self._bus, queue, 0) for queue in QUEUES]
        oldest = min((first.time for first in firsts if first), default=math.inf)
        if not (suspects := [one for one in orphans if one.entry.record.tokenized_time < oldest]):
            return
        queued = {abort.rid for abort in await aborts_of_all(self._bus)}
        if missing := [one for one in suspects if one.entry.rid not in queued]:
            await wait_until_handled(self._bus, TOKENS)
            await self._archiver.catch_up()
            for one in missing:
                if one.unfinished and one.entry.rid in ongoing:
                    await self._recover(one)

    async def _recover(self, one: Ongoing) -> None:
        bus, rid = self._bus, one.entry.rid
        record = await find_record(bus, rid) or one.entry.record
        request = await first_of(bus, CHECKPOINTS, rid, GenerateReqInput)
        if request is not None and record.outcome is None and self._resubmits[rid] < MAX_RESUBMITS:
            logger.warning("request %s is in no queue and has not ended, so it is sent again", rid)
            self._resubmits[rid] += 1
            await bus.send(request)
            return
        logger.error("request %s is lost", rid)
        failure = (record.outcome and record.outcome.failure) or LOST
        ends, last = BatchStrOutput(), Extras(finish=Finish(reason="error", failure=failure))
        for sample in sorted(one.unfinished):
            ends.append(rid + sample, record.route, 0, 0, [], last)
        await bus.send(ends)
        await bus.send(record.abort(failure))
