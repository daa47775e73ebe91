"""Which open requests fail when the text log discards what the gateway has not read."""

import pytest

from tests.gateway.test_state import new_state
from tests.support.messages import ROUTE
from tests.support.servers import eventually, running
from tokenbus.gateway.dispatch.feeds import DISCARDED, Feeds
from tokenbus.infra.bus import TEXT
from tokenbus.schemas.requests import TokenizerVerdict

pytestmark = pytest.mark.anyio


async def test_only_requests_that_were_open_across_a_gap_fail(bus):
    async def send():
        return await bus.send(TokenizerVerdict(rid="other", route=ROUTE))

    def join():
        state = new_state()
        state.position = feeds.position + 1
        feeds.join(state)
        return state

    feeds = Feeds(bus, ROUTE, await bus.follow(TEXT, ROUTE), lambda *_: None, lambda *_: None)
    across = join()
    await send()
    kept = await send()
    await bus.link.js.purge_stream(bus.streams.stream(TEXT), keep=1)
    async with running(feeds.run()):
        await eventually(lambda: feeds.position == kept)
        later = join()
        await send()
        last = await send()
        await eventually(lambda: feeds.position == last)
        feeds.fail_discarded(last)  # The later one's start has gone too, but only after it was read.
    assert (across.failure, later.failure) == (DISCARDED, None)
