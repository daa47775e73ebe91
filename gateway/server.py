"""The gateway process: it takes the port, joins the bus, learns the model from the workers, and serves.

On SIGTERM or SIGINT it stops accepting, and lets open replies finish.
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
from tokenbus.infra.bus import TEXT, Bus
from tokenbus.infra.listener import BACKLOG
from tokenbus.infra.runtime.heartbeat import Vitals, reassure_supervisor
from tokenbus.infra.settings import Settings
from tokenbus.schemas.status import WorkerStatus

logger = logging.getLogger(__name__)

PATIENCE = 30.0
IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep theirs, so that they close first."""
SIGNALS = (signal.SIGTERM, signal.SIGINT)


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
        dispatcher = Dispatcher(bus, route, metrics)

        def status() -> WorkerStatus:
            counters, tables = dict(bus.counters), dispatcher.tables()
            return WorkerStatus(stage="gateway", worker=route, card=card, counters=counters, tables=tables)

        routes = [
            *OpenAIRoutes(dispatcher, card).routes(),
            *StreamRoutes(dispatcher, card).routes(),
            *Monitor(bus, roster, metrics, status).routes(),
        ]
        server = _HttpServer(build_app(routes, settings.api_key))
        for number in SIGNALS:
            loop.add_signal_handler(number, server.handle_exit, number, None)
        on_ready()
        async with asyncio.TaskGroup() as tasks:
            reader = tasks.create_task(dispatcher.read(replies))
            alive = tasks.create_task(reassure_supervisor(Vitals))
            await server.serve([listener])
            alive.cancel()
            reader.cancel()
    finally:
        await bus.close()


class _HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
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

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would raise the signal again once it has stopped, and the exit would not be clean."""
        return nullcontext()
