"""The partition's owner ends what no gateway wants, each kind in its own time, and nothing else."""

import asyncio
import time
from contextlib import aclosing
from unittest import mock

import pytest

from tests.support.messages import job
from tests.support.servers import Broker, eventually, own_bus, running
from tokenbus.infra.bus import PARTITIONS, SAMPLED, notices
from tokenbus.infra.bus.archive import find_record, find_shelved
from tokenbus.infra.bus.exits import announce_exits
from tokenbus.infra.process.lifecycle import Holdings
from tokenbus.infra.runtime import reaper
from tokenbus.infra.runtime.reaper import LEASE, Reaper, end_plain_requests
from tokenbus.infra.settings import Settings
from tokenbus.schemas.ids import new_request_id, partition_of, request_id_of, sample_id
from tokenbus.schemas.records import ClaimsNotice, RequestRecord, RouteLease
from tokenbus.schemas.requests import GenerateOptions

pytestmark = pytest.mark.anyio

ROUND = 0.02


class Owner:
    """A partition whose samples live until they are aborted. Its rounds drive the gateways' leases."""

    def __init__(self, bus):
        self.bus, self.live, self.aborts, self.leases, self.rounds = bus, {}, {}, {}, 0
        self.reaper = Reaper(bus, self.live.values, ROUND)

    async def add(self, lifetime, route="dead", grace=0, allowed=1000, clock=0):
        rid = new_request_id()
        while partition_of(rid, PARTITIONS) != 0:
            rid = new_request_id()
        if lifetime is not None:
            await self.bus.send(record_of(rid, lifetime, route, grace * ROUND, allowed, clock))
        self.live[rid] = sample_id(rid, 0), route, 0
        return rid

    async def run(self):
        log = aiter(await self.bus.follow(SAMPLED, 0, after=0))
        async with running(self.reaper.run()), notices.listening(self.bus, self._hear), aclosing(log):
            async for _, abort in log:
                self.live.pop(abort.rid, None)
                self.aborts.setdefault(abort.rid, abort)

    async def after(self, rounds):
        until = self.rounds + rounds
        await eventually(lambda: self.rounds >= until)

    def _hear(self, notice):
        if isinstance(notice, ClaimsNotice):
            self.rounds += 1
            leases = [RouteLease(route=route, rids=rids) for route, rids in self.leases.items()]
            self._sending = asyncio.gather(*(notices.announce(self.bus, lease) for lease in leases))


def record_of(rid, lifetime="plain", route="dead", grace=0, allowed=1000, clock=0):
    fields = {"partition": 0, "num_prompts": 2, "n": 1, "seed": 0, "priority": 0, "id_prefix": "cmpl-"}
    times = {"grace": grace, "received_time": (now := time.time() + clock), "deadline": now + allowed}
    return RequestRecord(
        rid=rid,
        route=route,
        options=GenerateOptions(),
        lifetime=lifetime,
        log_ends={"text": 5},
        **fields,
        **times,
    )


async def test_each_kind_of_request_lasts_as_long_as_it_should(bus):
    owner = Owner(bus)
    served, read_elsewhere = await owner.add("plain", "alive"), await owner.add("resumable", clock=-3600)
    owner.leases = {"alive": [served, read_elsewhere]}
    # Neither is charged for waiting, nor for its gateway's clock being an hour slow.
    background, overdue = [await owner.add("background", allowed=ROUND / 2, clock=-3600) for _ in range(2)]
    owner.live[overdue] = *owner.live[overdue][:2], 1
    plain, unrecorded = await owner.add("plain"), await owner.add(None)
    let_go, orphan = await owner.add("resumable", "alive"), await owner.add("resumable")
    patient = await owner.add("resumable", grace=4 * LEASE)
    async with running(owner.run()):
        await eventually(lambda: let_go in owner.aborts)
        assert owner.aborts.keys() == {overdue, let_go}, "a silent gateway may only be frozen"
        await eventually(lambda: owner.aborts.keys() == {overdue, let_go, plain, unrecorded, orphan})
        await eventually(lambda: patient in owner.aborts)
        assert owner.rounds >= 4 * LEASE
        assert owner.live.keys() == {served, read_elsewhere, background}
        assert await find_shelved(bus, background), "its gateway had not archived it"
        owner.leases = {"alive": [served]}
        await eventually(lambda: read_elsewhere in owner.aborts)
    assert [owner.aborts[rid].failure.code for rid in (overdue, plain)] == ["deadline_exceeded", "abandoned"]
    assert owner.aborts[plain].rids == [sample_id(plain, 0), sample_id(plain, 1)], "its queued prompt too"
    assert (await find_record(bus, plain)).outcome.failure.code == "abandoned"


async def test_the_plain_requests_of_a_gateway_that_has_exited_wait_for_no_lease(bus, broker, monkeypatch):
    monkeypatch.setattr(reaper, "LEASE", 10**9)
    owner = Owner(bus)
    plain, *others = [
        await owner.add(*kind) for kind in (["plain"], ["resumable"], ["background"], ["plain", "frozen"])
    ]
    async with running(owner.run()):
        await owner.after(1)
        await announce_exits(Settings(nats_url=broker), [Holdings([("dead", bus.streams.model)], {})])
        await eventually(lambda: plain in owner.aborts)
        await owner.after(2)
    assert list(owner.live) == others


async def test_a_new_broker_ends_only_the_earlier_requests_that_no_client_can_resume(bus, monkeypatch):
    async def queue(lifetime):
        await bus.send(one := job())
        if lifetime is not None:
            await bus.send(record_of(request_id_of(one.rid), lifetime))
        return request_id_of(one.rid)

    plain, unrecorded, *_ = [await queue(kind) for kind in ("plain", None, "resumable", "background")]
    began = time.time()
    await queue("plain")
    monkeypatch.setattr(bus, "send", send := mock.AsyncMock(wraps=bus.send))
    await end_plain_requests(bus, began)
    assert {call.args[0].rid for call in send.await_args_list} == {plain, unrecorded}


async def test_the_requests_of_a_silent_gateway_share_a_line_of_the_log(bus, caplog):
    caplog.set_level("INFO", reaper.__name__)
    owner = Owner(bus)
    for _ in range(3):
        await owner.add("plain")
    async with running(owner.run()):
        await eventually(lambda: len(owner.aborts) == 3 and caplog.messages)
    assert caplog.messages == ["dropping requests whose client or gateway has gone: 3"]


async def test_the_brokers_absence_is_no_gateways_silence():
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            owner = Owner(bus)
            owner.leases = {"alive": [await owner.add("plain", "alive")]}
            async with running(owner.run()):
                await owner.after(2)
                broker.kill()
                await asyncio.sleep(3 * LEASE * ROUND)
                broker.start()
                await owner.after(2 * LEASE)
            assert (owner.aborts, len(owner.live)) == ({}, 1)
