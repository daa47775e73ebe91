import pytest

from tests.support.archive import limit, messages_in, private_id
from tests.support.messages import ROUTE
from tests.support.servers import Broker, own_bus
from tokenbus.infra.bus.archive import all_of, shelve
from tokenbus.infra.bus.outbox import ShelfFullError
from tokenbus.infra.bus.reads import first_after
from tokenbus.infra.bus.streams import CHECKPOINTS, OBJECTS
from tokenbus.schemas.conversations import ResponseInput
from tokenbus.schemas.ids import new_request_id

pytestmark = pytest.mark.anyio


def given(rid, text):
    return ResponseInput(rid=rid, route=ROUTE, view={}, items=[{"text": text}])


@pytest.mark.parametrize("private", [False, True])
async def test_a_large_message_is_kept_in_parts_and_one_that_lacks_a_part_is_skipped(private):
    with Broker("max_payload: 16KB") as broker:
        async with own_bus(broker.url) as bus:
            rid = await private_id(bus) if private else new_request_id()
            messages = [
                given(rid, letter * size) for letter, size in zip("abc", (50_000, 5, 70_000), strict=True)
            ]
            for message in messages:
                await shelve(bus, CHECKPOINTS, message)
            assert [one async for one in all_of(bus, CHECKPOINTS, rid, ResponseInput)] == messages
            assert await messages_in(bus, OBJECTS) == 0
            assert (b"a" * 99 in (await first_after(bus, CHECKPOINTS, 0)).payload) is not private
            await bus.link.eraser.erase(bus.streams.stream(CHECKPOINTS), 2)
            assert [one async for one in all_of(bus, CHECKPOINTS, rid, ResponseInput)] == messages[1:]


async def test_a_full_shelf_refuses_at_once_and_keeps_what_it_has(bus):
    await limit(bus, CHECKPOINTS, max_bytes=2**16)
    await shelve(bus, CHECKPOINTS, kept := given(new_request_id(), "a" * 2**15))
    for size in (2**15, 2**21):
        with pytest.raises(ShelfFullError):
            await shelve(bus, CHECKPOINTS, given(kept.rid, "b" * size))
    assert [one async for one in all_of(bus, CHECKPOINTS, kept.rid, ResponseInput)] == [kept]
    assert await messages_in(bus, CHECKPOINTS) == 1
