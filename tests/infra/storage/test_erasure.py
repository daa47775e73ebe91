import asyncio
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from tests.infra.bus.test_client import one
from tests.support.archive import archived_text, entered, limit, messages_in, planted, text_rows
from tests.support.messages import ROUTE, job, request_record, rows
from tests.support.servers import Broker, own_bus, running, take
from tokenbus.infra.bus import JOBS
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.notices import HeardLeases
from tokenbus.infra.bus.streams import CHECKPOINTS, ONGOING, RECORDS, RESULTS
from tokenbus.infra.bus.subqueues import open_subqueues
from tokenbus.infra.storage.archiver import Archiver
from tokenbus.infra.storage.erasure import KEY_ROUNDS, RECHECKS, Erasures, KeySweeper, ask_to_erase, is_erased
from tokenbus.schemas.conversations import ResponseInput, ResponseResult
from tokenbus.schemas.ids import key_name_of, new_private_id, sample_id
from tokenbus.schemas.records import Outcome, RouteLease

pytestmark = pytest.mark.anyio

COMPLETED = Outcome(kind="completed", finished_time=1.0)


class Keeper:
    """What one detokenizer runs."""

    def __init__(self, bus):
        self.archiver, self.leases = Archiver(bus), HeardLeases()
        self.erasures = Erasures(bus, self.archiver, self.leases)

    async def round(self):
        await self.archiver.round()
        await self.erasures.round()


@pytest.fixture
async def own():
    """A bus, and a function that says whether a word is in its broker's files."""
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            yield (
                bus,
                lambda word: any(word.encode() in path.read_bytes() for path in broker.folder.rglob("*.blk")),
            )


async def stored_response(bus, word):
    record = request_record(view={"stop": word}, outcome=COMPLETED)
    await bus.send(record)
    await bus.send(ResponseInput(rid=record.rid, route=ROUTE, view={}, items=[{"text": word}]))
    return record


async def test_two_archivers_at_once_erase_a_request_and_keep_its_record_and_its_neighbour(own):
    (bus, on_disk), word = own, planted()
    record, neighbour = await stored_response(bus, word), await stored_response(bus, kept := planted())
    for offset in range(2):
        await bus.send(text_rows(offset, {record.rid: word, neighbour.rid: "ab"}, last=offset == 1))
    assert on_disk(word)
    await ask_to_erase(bus, record)
    await asyncio.gather(Keeper(bus).round(), Keeper(bus).round())
    assert await is_erased(bus, record.rid) and not on_disk(word) and on_disk(kept)
    assert (await find_record(bus, record.rid)).erased
    assert await archived_text(bus, neighbour.rid) == "abab"


@pytest.mark.parametrize("succeeded", [False, True])
async def test_what_frozen_processes_write_after_an_erasure_is_erased_too(own, succeeded):
    (bus, on_disk), word = own, planted()
    record, keeper = await stored_response(bus, word), Keeper(bus)
    await ask_to_erase(bus, record)
    await keeper.round()
    assert await is_erased(bus, record.rid) and not on_disk(word)

    late = (
        record,
        text_rows(0, {record.rid: word}),
        ResponseResult(rid=record.rid, route=ROUTE, fields={"text": word}),
    )
    for message in (*late, replace(job(cache_salt=word), rid=sample_id(record.rid, 0))):
        await bus.send(message)
    assert on_disk(word)
    keeper = Keeper(bus) if succeeded else keeper
    for _ in range(RECHECKS + 1):
        await keeper.round()
    assert not on_disk(word) and (await find_record(bus, record.rid)).erased
    assert await messages_in(bus, ONGOING, CHECKPOINTS, JOBS) == 0


async def test_a_prompt_goes_before_any_stage_has_caught_up_and_even_if_its_record_has_gone(own):
    (bus, on_disk), word = own, planted()
    await bus.send(record := request_record(outcome=COMPLETED))
    await bus.send(ResponseInput(rid=record.rid, route=ROUTE, view={}, items=[{"text": word}]))
    await bus.send(rows([sample_id(record.rid, 0)]))
    await ask_to_erase(bus, record)
    await bus.link.js.purge_stream(bus.streams.stream(RECORDS))
    keeper = Keeper(bus)
    await keeper.archiver.round()
    async with running(keeper.erasures.round()):
        await keeper.erasures.begin()
        assert not on_disk(word) and not await is_erased(bus, record.rid)


async def test_a_key_stays_only_while_one_of_its_requests_lives(bus):
    live, ended = [await entered(bus, private=True) for _ in range(2)]
    (leased, _), _ = [await bus.link.keyring.make(REQUEST_KEYS) for _ in range(2)]
    await limit(bus, RESULTS, max_bytes=64)  # so the one that has ended stays among the ongoing
    await bus.send(text_rows(0, {ended.rid: "a"}, last=True))
    keeper = Keeper(bus)
    sweeper = KeySweeper(bus, keeper.archiver, keeper.leases)

    async def keys_after(rounds):
        for _ in range(rounds):
            keeper.leases.hear(RouteLease(route=ROUTE, rids=[new_private_id(leased)]))
            await sweeper.round()
        return {name async for _, name in bus.link.keyring.stored(REQUEST_KEYS)}

    assert len(await keys_after(KEY_ROUNDS - 1)) == 4
    assert await keys_after(1) == {key_name_of(live.rid), leased}


async def test_erasing_the_last_job_of_a_subqueue_hides_none_before_it(bus):
    await open_subqueues(bus.link, 2)
    await bus.send(record := request_record(outcome=Outcome(kind="aborted", finished_time=1.0)))
    running_job, waiting = job(), job()
    for message in (running_job, waiting, replace(job(), rid=sample_id(record.rid, 0)), job(subqueue=1)):
        await bus.send(message)
    async with aclosing(bus.puller(JOBS).deliveries(one)) as deliveries:
        (first,) = await take(deliveries, 1)
        await ask_to_erase(bus, record)
        await Keeper(bus).round()
        await first.link.eraser.erase(first.stream, first.position)
        assert (await take(deliveries, 1))[0].message == waiting
    assert bus.counters["garbage"] == 0
