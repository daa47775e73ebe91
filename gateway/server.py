"""The gateway process: it takes the port, joins the bus, learns the model from the workers, and serves.

On SIGTERM or SIGINT it stops accepting, and gives open replies --drain-timeout to finish. Then those
that can be resumed are cut, and the rest get an error. Requests that outlast their client run on.
Nothing finishes during a pause, so it does not wait long for one to end.
"""

import asyncio
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext, suppress

import uvicorn
import uvloop
from starlette.types import ASGIApp

from tokenbus.gateway.apis import dialects
from tokenbus.gateway.app import build_app
from tokenbus.gateway.evidence.calls import Calls
from tokenbus.gateway.evidence.witness import Witness
from tokenbus.gateway.inbound.auth import Keys
from tokenbus.gateway.inbound.guard import Guard
from tokenbus.gateway.inbound.protocol import BoundedProtocol
from tokenbus.gateway.pipelines.guests import Guests
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.infra.bus import Bus
from tokenbus.infra.process.lifecycle import SIGNALS, drain_on_signal
from tokenbus.infra.process.listener import BACKLOG
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancel

IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep theirs, so that they close first."""
SETTLE_SECONDS = 0.1
"""For a connection that was just accepted to send its request, which would otherwise be dropped."""
PAUSED_DRAIN_SECONDS = 5.0
PARTING_SECONDS = 1.0
"""For error events to be written, and then for the last aborts and records to be stored."""


def run(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until told to stop. Raises StartupError."""
    with listener, closing(Witness(settings)) as witness, suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, listener, witness, on_ready))


async def _serve(
    settings: Settings, listener: socket.socket, witness: Witness, on_ready: Callable[[], None]
) -> None:
    loop, main = asyncio.get_running_loop(), asyncio.current_task()
    assert main is not None
    for number in SIGNALS:
        loop.add_signal_handler(number, main.cancel)
    bus = await Bus.connect(settings, "gateway")
    try:
        pipeline = await Pipeline.join(settings, bus)
        guard = Guard.of(settings)
        models = Models(pipeline)
        guests = Guests(models)
        if settings.serve_other_models:
            await guests.gather()
        app = build_app(dialects(models), Keys(settings.api_key, settings.admin_key), guard)
        server = _HttpServer(
            Calls(app, witness, pipeline.metrics),
            settings.drain_timeout,
            models.shut,
            models.all_paused,
        )
        drain_on_signal(lambda: server.handle_exit(signal.SIGTERM, None))
        on_ready()
        async with asyncio.TaskGroup() as tasks:
            duties = tasks.create_task(pipeline.run())
            await server.serve([listener])
            with suppress(TimeoutError):
                async with asyncio.timeout(PARTING_SECONDS):
                    await asyncio.gather(*(one.part() for one in models))
            guests.close()
            cancel(duties)
    finally:
        await bus.close()


class _HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, drain_timeout: float, give_up: Callable[[], None], paused: Callable[[], bool]
    ) -> None:
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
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
        self._drain_timeout, self._give_up, self._paused = drain_timeout, give_up, paused

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await asyncio.sleep(SETTLE_SECONDS)
        drained = asyncio.create_task(super().shutdown(sockets))
        brief = min(self._drain_timeout, PAUSED_DRAIN_SECONDS)
        await asyncio.wait([drained], timeout=brief)
        if not self._paused():
            await asyncio.wait([drained], timeout=self._drain_timeout - brief)
        self._give_up()
        await asyncio.wait([drained], timeout=PARTING_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await drained

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would raise the signal again once it has stopped, and the exit would not be clean."""
        return nullcontext()
