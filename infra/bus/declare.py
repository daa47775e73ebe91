"""Creates a model's streams. Those that exist keep their limits, but for what a flag asks for."""

import asyncio
import time

from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from tokenbus.infra.bus.link import TRANSIENT, Link
from tokenbus.infra.bus.queue import CONSUMER, CONSUMER_CONFIG
from tokenbus.infra.bus.streams import DUPLICATE_WINDOW, MIB, QUEUES
from tokenbus.infra.errors import StartupError
from tokenbus.infra.redaction import redact
from tokenbus.infra.settings import Settings

SLACK = 8 * MIB
"""The broker frees a stream's disk a file at a time, so each may take this much more than it holds."""
ELECTION = 30.0
"""How long a cluster may be without a leader, or short of nodes, before starting up fails."""
NO_PEERS = 10005


async def declare(link: Link, settings: Settings) -> None:
    js, configs = link.js, link.layout.stream_configs()
    scale = None
    if settings.retention_bytes is not None:
        scale = (settings.retention_bytes - SLACK * len(configs)) / sum(one.max_bytes or 0 for one in configs)
    for default in configs:
        try:
            found = (await js.stream_info(default.name or "")).config
        except NotFoundError:
            await js.add_stream(_as_asked(default, default, settings, scale))
        else:
            if (asked := _as_asked(found, default, settings, scale)) != found:
                await js.update_stream(asked)
    for queue in QUEUES:
        try:
            await js.consumer_info(link.layout.stream(queue), CONSUMER)
        except NotFoundError:
            await js.add_consumer(link.layout.stream(queue), CONSUMER_CONFIG)


async def declare_at_start(link: Link, settings: Settings) -> None:
    """Raises StartupError."""
    deadline = time.monotonic() + ELECTION
    while True:
        try:
            return await declare(link, settings)
        except TRANSIENT as error:
            if isinstance(error, ServiceUnavailableError) and error.err_code is None:
                problem = "has no JetStream. Start it with `nats-server -js`."
            elif _may_pass(error) and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
                continue
            else:
                reason = error.description if isinstance(error, APIError) else error
                problem = (
                    f"cannot create the streams ({reason}). "
                    "Check its permissions and storage limits, --retention-bytes and --nats-replicas."
                )
            raise StartupError(f"The NATS server at {redact(settings.nats_url or '')} {problem}") from None


def _may_pass(error: Exception) -> bool:
    return not isinstance(error, APIError) or error.code == 503 or error.err_code == NO_PEERS


def _as_asked(
    config: api.StreamConfig, default: api.StreamConfig, settings: Settings, scale: float | None
) -> api.StreamConfig:
    if scale is not None:
        config = config.evolve(max_bytes=max(int((default.max_bytes or 0) * scale), MIB))
    if settings.retention_seconds is not None and default.max_age:
        age = float(settings.retention_seconds)
        config = config.evolve(max_age=age, duplicate_window=min(age, DUPLICATE_WINDOW))
    if settings.nats_replicas is not None:
        config = config.evolve(num_replicas=settings.nats_replicas)
    return config
