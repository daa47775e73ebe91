import asyncio

import pytest

from tests.support.servers import Broker, eventually, own_bus
from tokenbus.infra.bus.reads import first_after, stream_info
from tokenbus.infra.bus.streams import ONGOING, RESULTS
from tokenbus.infra.process.disk import mend_streams

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("erased", [(2, 4), (1, 4), (1, 2, 4, 6), (1, 2, 4, 5, 6)])
async def test_a_broker_that_is_killed_just_after_erasing_loses_nothing_else(erased):
    with Broker() as broker:
        async with own_bus(broker.url) as bus:
            stream, subject = bus.streams.stream(ONGOING), bus.streams.subject(ONGOING, "key")

            async def restart():
                broker.start()
                await bus.link.retry(lambda: bus.link.js.stream_info(stream))

            async def held():
                positions = [0]
                while stored := await first_after(bus, ONGOING, positions[-1]):
                    positions.append(stored.position)
                assert (await stream_info(bus, ONGOING)).state.messages == len(positions) - 1
                return positions[1:]

            for _ in range(6):
                await bus.link.js.publish(subject, b"message")
            await bus.link.js.delete_msg(stream, 3)
            broker.process.terminate()  # so that it saves an index, which it would trust after the kill
            broker.process.wait()
            await eventually(lambda: not bus.connected)
            await restart()
            for position in erased:
                await bus.link.eraser.erase(stream, position)
            broker.kill()
            await eventually(lambda: not bus.connected)
            mend_streams(broker.folder)
            await restart()
            kept = sorted({1, 2, 4, 5, 6} - {*erased})
            assert await held() == kept
            for position in kept[:1]:
                await bus.link.js.delete_msg(stream, position)
            await bus.link.js.publish(subject, b"message")
            assert await held() == [*kept[1:], 7]


async def test_a_block_that_ends_with_an_erased_message_does_not_expire_with_its_first():
    with Broker() as broker:
        async with own_bus(broker.url, retention_seconds=6) as bus:
            stream, subject = bus.streams.stream(RESULTS), bus.streams.subject(RESULTS, "key")
            await bus.link.js.publish(subject, b"old")
            await asyncio.sleep(5)
            for payload in (b"young", b"erased"):
                await bus.link.js.publish(subject, payload)
            await bus.link.eraser.erase(stream, 3)
            broker.process.terminate()
            broker.process.wait()
            await asyncio.sleep(1)
            mend_streams(broker.folder)
            broker.start()
            assert (await bus.link.retry(lambda: bus.link.next_of(stream, ">", 1))).data == b"young"
