"""The gateway process: it takes the port, joins the bus, learns the model from the workers, and serves.

On SIGTERM or SIGINT it stops accepting, and gives open replies --drain-timeout to finish. Then those
that can be resumed are cut, and the rest get an error. Requests that outlast their client run on.
"""

import asyncio
import logging
import secrets
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

import uvicorn
import uvloop
from starlette.types import ASGIApp

from tokenbus.gateway.app import build_app
from tokenbus.gateway.dispatcher import Dispatcher
from tokenbus.gateway.metrics import RequestMetrics
from tokenbus.gateway.monitor import Monitor
from tokenbus.gateway.openai.routes import OpenAIRoutes
from tokenbus.gateway.streams import StreamRoutes
from tokenbus.gateway.tasks import cancel
from tokenbus.gateway.upkeep import Upkeep
from tokenbus.infra.bus import TEXT, Bus
from tokenbus.infra.listener import BACKLOG
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.runtime.signals import SIGNALS, drain_on_signal
from tokenbus.infra.settings import Settings
from tokenbus.schemas.codec import encode
from tokenbus.schemas.status import WorkerStatus

logger = logging.getLogger(__name__)

PATIENCE = 30.0
IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep theirs, so that they close first."""
SETTLE_SECONDS = 0.1
"""For a connection that was just accepted to send its request, which would otherwise be dropped."""
PARTING_SECONDS = 1.0
"""For error events to be written, and then for the last aborts and records to be stored."""


def run(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until told to stop. Raises StartupError."""
    with listener, suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, listener, on_ready))


async def _serve(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    loop, main = asyncio.get_running_loop(), asyncio.current_task()
    assert main is not None
    for number in SIGNALS:
        loop.add_signal_handler(number, main.cancel)
    bus = await Bus.connect(settings, "gateway")
    try:
        roster = await bus.roster()
        notice = loop.call_later(
            PATIENCE, logger.warning, "no worker of %s is on the bus yet", settings.model
        )
        card = await roster.card()
        notice.cancel()
        route = secrets.token_hex(8)
        replies = await bus.follow(TEXT, route)
        metrics = RequestMetrics(card.name)
        dispatcher = Dispatcher(bus, settings, route, replies, metrics)

        def vitals() -> Vitals:
            return Vitals(tables=dispatcher.tables(), totals=metrics.totals())

        def status() -> WorkerStatus:
            now, counters = vitals(), dict(bus.counters)
            return WorkerStatus(
                stage="gateway",
                worker=route,
                card=card,
                counters=counters,
                tables=now.tables,
                totals=now.totals,
            )

        openai, upkeep = OpenAIRoutes(dispatcher, card), Upkeep(bus, roster, dispatcher)
        monitor = Monitor(bus, roster, metrics, status)
        await monitor.inherit()
        routes = [
            *openai.routes(),
            *StreamRoutes(bus, dispatcher, card, openai.dialects()).routes(),
            *monitor.routes(),
        ]
        server = _HttpServer(build_app(routes, settings.api_key), settings.drain_timeout, dispatcher.shut)
        drain_on_signal(lambda: server.handle_exit(signal.SIGTERM, None))
        on_ready()
        async with asyncio.TaskGroup() as tasks:
            heart = beat(bus, "gateway", route, card, vitals)
            duties = (dispatcher.feeds.run(), upkeep.run(), upkeep.survey(), monitor.run(), heart)
            running = [tasks.create_task(duty) for duty in duties]
            await server.serve([listener])
            with suppress(TimeoutError):
                async with asyncio.timeout(PARTING_SECONDS):
                    await bus.link.tell(bus.layout.status, encode(status()))
                    await bus.outbox.flush()
            for task in running:
                cancel(task)
    finally:
        await bus.close()


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, drain_timeout: float, give_up: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(config)
        self._drain_timeout, self._give_up = drain_timeout, give_up

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await asyncio.sleep(SETTLE_SECONDS)
        drained = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([drained], timeout=self._drain_timeout)
        self._give_up()
        await asyncio.wait([drained], timeout=PARTING_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await drained

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would raise the signal again once it has stopped, and the exit would not be clean."""
        return nullcontext()
