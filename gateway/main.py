"""The gateway process: it takes the port, joins the bus, learns the model from the workers, and serves.

On SIGTERM or SIGINT it stops accepting, and gives open replies --drain-timeout to finish. Then those
that can be resumed are cut, and the rest get an error. Requests that outlast their client run on.
Nothing finishes during a pause, so it does not wait long for one to end.
"""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import closing, suppress

import uvloop

from tokenbus.gateway.api.batches.runner import Runner
from tokenbus.gateway.api.routes import dialects
from tokenbus.gateway.http.app import build_app
from tokenbus.gateway.http.auth import Keys
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.gateway.http.server import FLUSH_TIMEOUT, HttpServer
from tokenbus.gateway.http.uploads import unmap_freed_bodies
from tokenbus.gateway.models.discovery import Discovery
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.gateway.observability.calls import Calls, Exporters
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.tenants import name_keys
from tokenbus.infra.process.lifecycle import SIGNALS, drain_on_signal
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import TaskGroup, cancel

logger = logging.getLogger(__name__)


def run(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve until told to stop. Raises StartupError."""
    unmap_freed_bodies()
    with listener, closing(Exporters(settings)) as exporters, suppress(asyncio.CancelledError):
        uvloop.run(_serve(settings, listener, exporters, on_ready))


async def _serve(
    settings: Settings, listener: socket.socket, exporters: Exporters, on_ready: Callable[[], None]
) -> None:
    loop, main = asyncio.get_running_loop(), asyncio.current_task()
    assert main is not None
    for number in SIGNALS:
        loop.add_signal_handler(number, main.cancel)
    bus = await Bus.connect(settings, "gateway")
    try:
        keys = Keys(await name_keys(bus, settings.api_keys), settings.admin_key, settings.inspector_key)
        if len(keys.tenants) > 1:
            logger.info("the API keys, in the order given, are the tenants %s", ", ".join(keys.tenants))
        pipeline = await Pipeline.join(settings, bus)
        origin_check = OriginCheck.of(settings)
        models = ModelRegistry(pipeline)
        discovery = Discovery(models)
        if settings.serve_other_models:
            await discovery.start()
        app = Calls(build_app(dialects(models), keys, origin_check), exporters, pipeline.metrics)
        server = HttpServer(app, settings.drain_timeout, models.shut, models.all_paused)
        drain_on_signal(lambda: server.handle_exit(signal.SIGTERM, None))
        on_ready()
        async with TaskGroup() as tasks:
            background = tasks.create_task(pipeline.run())
            batches = tasks.create_task(Runner(app, models).run())
            await server.serve([listener])
            batches.cancel()
            await asyncio.wait([batches], timeout=FLUSH_TIMEOUT)
            with suppress(TimeoutError):
                async with asyncio.timeout(FLUSH_TIMEOUT):
                    await asyncio.gather(*(one.flush() for one in models))
            discovery.close()
            cancel(batches)
            cancel(background)
    finally:
        await bus.close()
