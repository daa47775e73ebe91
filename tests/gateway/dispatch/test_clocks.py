"""A gateway whose clock is wrong neither ends nor prolongs what another gateway holds."""

import time
from types import SimpleNamespace

import pytest

from tests.support.servers import eventually, running
from tokenbus.gateway.api.sglang import session_store
from tokenbus.gateway.api.sglang.session_store import Sessions
from tokenbus.gateway.dispatch.early_aborts import EARLY_ABORT_TTL
from tokenbus.gateway.models.broadcast import Broadcaster
from tokenbus.infra.bus import reads
from tokenbus.schemas.orders import EarlyAbort

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("error", [-3600, 3600])]


async def test_an_early_abort_lasts_its_time_from_when_it_was_stored(bus, error):
    heard = []
    await bus.send(EarlyAbort(key="name", expires=time.time() + error + EARLY_ABORT_TTL))
    async with running(Broadcaster(bus, await bus.membership(), heard.append).run()):
        await eventually(lambda: heard)
    assert heard[0].expires == pytest.approx(time.time() + EARLY_ABORT_TTL, abs=10)


async def test_a_session_times_out_by_the_brokers_clock_whoever_renews_or_reads_it(bus, error, monkeypatch):
    sessions, wrong = Sessions(bus), SimpleNamespace(time=lambda: time.time() + error)
    timeouts = {"lasting": 600, "brief": 0.5}
    for name, timeout in timeouts.items():
        await sessions.open(name, 0, timeout)
    opened = [await sessions.find(name) for name in timeouts]
    with monkeypatch.context() as patch:
        for module in (session_store, reads):
            patch.setattr(module, "time", wrong)
        assert await sessions.find("lasting")
        for session in filter(None, opened):
            await sessions.renew(session)

    async def has_timed_out():
        return await sessions.find("brief") is None

    await eventually(has_timed_out)
    assert await sessions.find("lasting")
