"""Which open requests fail when the text log discards what the gateway has not read."""

import pytest

from tests.gateway.dispatch.test_state import new_state
from tests.support.messages import ROUTE
from tests.support.servers import eventually, running
from tokenbus.gateway.dispatch.output_reader import DISCARDED, OutputReader
from tokenbus.infra.bus import TEXT
from tokenbus.schemas.requests import TokenizerVerdict

pytestmark = pytest.mark.anyio


async def test_only_requests_that_were_open_across_a_gap_fail(bus):
    async def send():
        return await bus.send(TokenizerVerdict(rid="other", route=ROUTE))

    def join():
        state = new_state()
        state.position = reader.position + 1
        reader.add(state)
        return state

    reader = OutputReader(bus, ROUTE, await bus.follow(TEXT, ROUTE), lambda *_: None, lambda *_: None)
    across = join()
    await send()
    kept = await send()
    await bus.link.js.purge_stream(bus.streams.stream(TEXT), keep=1)
    async with running(reader.run()):
        await eventually(lambda: reader.position == kept)
        later = join()
        await send()
        last = await send()
        await eventually(lambda: reader.position == last)
        reader.note_log_start(last)  # The later one's start has gone too, but only after it was read.
        await eventually(lambda: across.ended)
    assert (across.failure, later.failure) == (DISCARDED, None)
