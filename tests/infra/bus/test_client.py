import asyncio

import pytest

from tests.support.messages import ROUTE, job, new_rid, rows, tokenize_request
from tests.support.servers import Broker, eventually, frozen, own_bus, running, take
from tokenbus.infra.bus import JOBS, PARTITIONS, PRIORITY_JOBS, REQUESTS, SAMPLED, TEXT, BusError, outbox
from tokenbus.infra.bus.streams import Streams
from tokenbus.schemas.codec import CodecError, ObjectRef, encode
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.ids import partition_of
from tokenbus.schemas.requests import PromptInfo, TokenizerVerdict

pytestmark = pytest.mark.anyio


def verdict(rid, text=None, route=ROUTE):
    return TokenizerVerdict(rid=str(rid), route=route, prompts=[PromptInfo(num_tokens=1, text=text)])


async def one():
    return 1


async def follow_rid(bus, rid):
    return aiter(await bus.follow(SAMPLED, partition_of(rid, PARTITIONS)))


async def batches_until(cursor, count):
    batches = []
    while sum(map(len, batches)) < count:
        batches += [batch for _, batch in await take(cursor, 1)]
    return batches


async def test_a_cursor_reads_its_own_route_from_when_it_was_made(bus):
    await bus.send(verdict("before"))
    cursor = await bus.follow(TEXT, ROUTE)
    await bus.send(verdict("another's", route="other"))
    position = await bus.send(verdict("mine"))
    assert await take(aiter(cursor), 1) == [(position, verdict("mine"))]


async def test_each_row_goes_to_the_partition_of_its_request(bus):
    rids = [f"{number:024x}0000" for number in range(64)]
    await bus.send(rows(rids))
    for partition in range(PARTITIONS):
        [(_, batch)] = await take(aiter(await bus.follow(SAMPLED, partition, after=0)), 1)
        assert batch == rows([rid for rid in rids if partition_of(rid, PARTITIONS) == partition])


async def test_steps_that_queue_up_are_merged_in_order(bus):
    rid = new_rid()
    cursor = await follow_rid(bus, rid)
    for offset in range(100):
        bus.post(rows([rid], offset))
    [batch] = await batches_until(cursor, 100)
    assert batch.offsets == list(range(100))


async def test_large_batches_are_split_and_large_messages_go_by_object_store():
    with Broker("max_payload: 16KB") as broker:
        async with own_bus(broker.url) as bus:
            rid = new_rid()
            cursor = await follow_rid(bus, rid)
            sent = [rows([rid], offset, range(20_000 if offset == 500 else 5)) for offset in range(1000)]
            for batch in sent:
                bus.post(batch)
            batches = await batches_until(cursor, 1000)
            assert len(batches) > 2
            assert type(sent[0]).concat(batches) == type(sent[0]).concat(sent)

            # Around the limit, where the headers make the difference.
            requests = [tokenize_request("x" * size) for size in range(15_900, 16_500, 25)]
            for request in requests:
                await bus.send(request)
            deliveries = await take(bus.puller(REQUESTS).deliveries(one), len(requests))
            assert [delivery.message for delivery in deliveries] == requests


async def test_nothing_is_lost_repeated_or_reordered_when_the_broker_is_killed():
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            cursor = aiter(await bus.follow(TEXT, ROUTE))
            for number in range(600):
                bus.post(verdict(number))
            read = []
            for _ in range(2):
                read += await take(cursor, 150)
                broker.kill()
                await eventually(lambda: not bus.connected)
                with pytest.raises(BusError):
                    await bus.backlog()
                await asyncio.to_thread(broker.start)
            read += await take(cursor, 300)
            assert [message.rid for _, message in read] == [str(number) for number in range(600)]
            assert await bus.end_of(TEXT) == 600


async def test_a_publish_that_timed_out_and_arrives_late_is_stored_once(monkeypatch):
    monkeypatch.setattr(outbox, "PUBLISH_TIMEOUT", 0.02)
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            with frozen(broker.process.pid):
                stats = bus.link.nc.stats
                before = stats["out_msgs"]
                [stored] = bus.post(verdict("once"))
                await eventually(lambda: stats["out_msgs"] >= before + 3)
            assert (await stored, await bus.end_of(TEXT)) == (1, 1)


async def test_a_flood_of_subjects_takes_turns_and_holds_up_no_other_stream(bus, monkeypatch):
    publish, release, flooded, begun = bus.link.js.publish, asyncio.Event(), f".{TEXT.name}.", []

    async def held(subject, *rest, **options):
        if flooded in subject:
            begun.append(subject)
            await release.wait()
        return await publish(subject, *rest, **options)

    monkeypatch.setattr(bus.link.js, "publish", held)
    flood = [bus.outbox.put(bus.streams.subject(TEXT, f"r{n}"), verdict(n)) for n in range(500)]
    assert await asyncio.gather(*bus.post(tokenize_request("Hi"))) == [1]
    assert len(begun) == outbox.MAX_IN_FLIGHT
    release.set()
    assert sorted(await asyncio.gather(*flood)) == list(range(1, 501))


async def test_a_reader_far_behind_gets_everything(bus):
    text = "x" * 100_000  # 20 MB in all, past the broker's flow-control window
    for number in range(200):
        await bus.send(verdict(number, text))
    read = await take(aiter(await bus.follow(TEXT, ROUTE, after=0)), 200)
    assert [position for position, _ in read] == list(range(1, 201))


async def test_a_cursor_goes_on_when_its_consumer_vanishes(bus):
    cursor = aiter(await bus.follow(TEXT, ROUTE))
    await bus.send(verdict(0))
    await take(cursor, 1)
    [consumer] = await bus.link.js.consumers_info(bus.streams.stream(TEXT))
    await bus.link.js.delete_consumer(consumer.stream_name, consumer.name)
    await bus.send(verdict(1))
    assert await take(cursor, 1) == [(2, verdict(1))]


async def test_a_cursor_says_when_its_start_was_discarded(bus):
    for number in range(3):
        await bus.send(verdict(number))
    await bus.link.js.purge_stream(bus.streams.stream(TEXT), keep=1)
    cursor = await bus.follow(TEXT, ROUTE, after=0)
    assert await take(aiter(cursor), 1) == [(3, verdict(2))]
    assert cursor.truncated


async def test_garbage_is_counted_and_skipped(bus):
    garbage = [b"", b"\xc1", encode(StopReq(rids=[])), *(encode(ObjectRef(name=n)) for n in ("0" * 24, ">"))]
    garbage += [encode(verdict("x", route=">")), encode(tokenize_request("x", route=">"))]
    cursor = aiter(await bus.follow(TEXT, ROUTE))
    for subject in (bus.streams.subject(TEXT, ROUTE), bus.streams.subject(REQUESTS)):
        for payload in garbage:
            await bus.link.js.publish(subject, payload)
    request = tokenize_request("good")
    await bus.send(verdict("good"))
    await bus.send(request)
    [(_, logged)] = await take(cursor, 1)
    [delivery] = await take(bus.puller(REQUESTS).deliveries(one), 1)
    assert (logged, delivery.message) == (verdict("good"), request)
    assert bus.counters["garbage"] == 2 * len(garbage)


async def test_a_message_that_cannot_be_encoded_fails_alone(bus):
    with pytest.raises(CodecError):
        await bus.send(verdict("\ud800"))
    assert await bus.send(verdict("next")) == 1


async def test_the_backlog_is_what_no_worker_has_taken(bus):
    plain, urgent = [job(), job(priority=-1)], job(priority=1)
    for message in (*plain, urgent, tokenize_request("x")):
        await bus.send(message)
    assert await bus.backlog() == (1, 3)
    for queue, expected in ((JOBS, plain[0]), (PRIORITY_JOBS, urgent)):
        [delivery] = await take(bus.puller(queue).deliveries(one), 1)
        assert delivery.message == expected
    assert await bus.backlog() == (1, 1)


async def test_a_sender_waits_while_the_outbox_is_full(bus, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_PENDING", 4)
    held = asyncio.get_running_loop().create_future()
    for number in range(4):
        bus.outbox.put(bus.streams.subject(TEXT, ROUTE), verdict(number), after=[held])
    async with running(bus.send(verdict("last"))):
        assert (await bus.end_of(TEXT), len(bus.outbox)) == (0, 4)
        held.set_result(0)
        await eventually(lambda: bus.counters["published"] == 5)


@pytest.mark.parametrize("route", ["*", "a.b", "a b", "", "x" * 5000])
def test_a_route_cannot_change_a_subjects_meaning(route):
    with pytest.raises(ValueError, match="subject"):
        Streams("model").address(verdict("rid", route=route))


def test_models_of_one_name_from_two_publishers_have_their_own_streams():
    first, second = (Streams(f"{owner}/Qwen3-0.6B").stream(TEXT) for owner in "ab")
    assert first != second
    assert first.startswith("tokenbus_qwen3-0-6b-")


async def test_a_flush_waits_for_a_message_whose_sender_was_cancelled(bus):
    sending = asyncio.create_task(bus.send(verdict("kept")))
    await asyncio.sleep(0)
    sending.cancel()
    await bus.outbox.flush()
    assert (len(bus.outbox), bus.counters["published"]) == (0, 1)


async def test_a_withdrawn_message_is_not_stored_and_one_that_goes_aside_is_passed(bus):
    [large] = bus.post(tokenize_request("a" * 2**22), aside=True)
    [first], [withdrawn], [last] = (bus.post(tokenize_request("small")) for _ in range(3))
    bus.outbox.withdraw(withdrawn)
    assert await asyncio.gather(first, withdrawn, last, large) == [1, 0, 2, 3]


async def test_writers_take_turns_at_a_full_outbox(bus, monkeypatch):
    monkeypatch.setattr("tokenbus.infra.bus.outbox.MAX_PENDING", 8)
    written = []

    async def write(writer):
        while len(written) < 400:
            bus.post(rows([rid]))
            written.append(writer)
            await bus.outbox.room()

    rid = new_rid()
    await asyncio.gather(*map(write, range(4)))
    assert min(map(written.count, range(4))) > 50
