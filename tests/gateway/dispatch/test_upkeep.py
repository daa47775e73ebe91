import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from tests.gateway.dispatch.test_watchdog import submit
from tests.gateway.stand import CARD
from tests.support.servers import eventually, running
from tokenbus.gateway.dispatch.admission import Admission
from tokenbus.gateway.dispatch.early_aborts import EarlyAborts
from tokenbus.gateway.dispatch.upkeep import Upkeep
from tokenbus.gateway.dispatch.watchdog import SUSPECT_ROUNDS, Watchdog
from tokenbus.infra.bus import PARTITIONS, SAMPLED
from tokenbus.infra.bus.reads import message_at
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.schemas.ids import new_request_id, sample_id
from tokenbus.schemas.orders import EarlyAbort
from tokenbus.schemas.records import LabelRecord
from tokenbus.schemas.status import WORKER_STAGES


@pytest.mark.anyio
@pytest.mark.parametrize("paused", [None, "abort"])
async def test_a_request_that_waits_for_a_paused_executor_is_not_lost(bus, paused):
    membership, again = await bus.membership(), []
    dispatcher = SimpleNamespace(watchdog=Watchdog(), admission=Admission(bus, subqueues=1))
    vitals = Vitals(paused=paused, partitions=dict.fromkeys(range(PARTITIONS), 0))
    async with AsyncExitStack() as stack:
        for stage in WORKER_STAGES:
            await stack.enter_async_context(running(beat(bus, stage, stage, CARD, lambda: vitals)))
        await eventually(lambda: not membership.problems())
        state, upkeep = submit(dispatcher.watchdog), Upkeep(bus, membership, dispatcher)
        for _ in range(SUSPECT_ROUNDS + 1):
            again += upkeep._find_lost()
    assert again == ([] if paused else [state])


@pytest.mark.anyio
async def test_an_early_abort_finds_a_request_that_came_first_unless_it_has_expired(bus):
    old, new = (LabelRecord(rid=new_request_id(), route="r", key=key, samples=(2, 4)) for key in "ab")
    early_aborts = EarlyAborts(bus, lambda: [old, new])
    early_aborts.hear(EarlyAbort(key="a", expires=time.time() - 1))
    early_aborts.hear(EarlyAbort(key="b", expires=time.time() + 60))
    abort = await eventually(lambda: message_at(bus, SAMPLED, 1))
    assert abort.rids == [sample_id(new.rid, 2), sample_id(new.rid, 3)]
    assert await early_aborts.aborts_for([old]) == []


@pytest.mark.anyio
async def test_an_abort_that_ended_a_running_request_spares_the_next_although_no_label_is_in_the_log(bus):
    first, later = (LabelRecord(rid=new_request_id(), route="r", key="a", samples=(0, 1)) for _ in range(2))
    early_aborts = EarlyAborts(bus, lambda: [first])
    early_aborts.hear(early := EarlyAbort(key="a", expires=time.time() + 60))
    assert (await eventually(lambda: message_at(bus, SAMPLED, 1))).rid == first.rid
    assert await early_aborts.aborts_for([later]) == []
    early_aborts.hear(early)  # Its own gateway hears it again from the log.
    assert await early_aborts.aborts_for([later]) == []
