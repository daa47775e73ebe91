"""Creates a model's streams, with limits that follow the flags or else fit the broker's storage."""

import asyncio
import logging
import secrets
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from nats.js import api
from nats.js.errors import APIError, NotFoundError, ServiceUnavailableError

from tokenbus.infra.bus.link import RETRY_WAIT, TRANSIENT, Link
from tokenbus.infra.bus.partitions import read_partitions
from tokenbus.infra.bus.retention import Allotment, least_room, scale_for, scale_for_disk, scales
from tokenbus.infra.bus.streams import DUPLICATE_WINDOW, MIB, QUEUES, Streams
from tokenbus.infra.bus.subqueues import CONSUMER, create_consumer
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import embedded_folder
from tokenbus.infra.process.disk import ROOM_TO_RUN
from tokenbus.infra.redaction import redact
from tokenbus.infra.settings import Settings

logger = logging.getLogger(__name__)

ELECTION_TIMEOUT = 30.0
"""How long a cluster may be without a leader, or short of nodes, before starting up fails."""
LOCK = "tokenbus-lock"
"""An empty stream, which exists while a worker creates others."""
TURN_TIMEOUT = 10.0
NO_PEERS, NAME_IN_USE = 10005, 10058
OVER_LIMIT = (10002, 10047, 10122)
"""The errors for a stream that exceeds the limit of the account, of the server, or on any one stream."""


async def declare_at_start(link: Link, settings: Settings, *, refit: bool) -> None:
    """`declare`, retried while a cluster elects a leader. Raises StartupError."""
    deadline = time.monotonic() + ELECTION_TIMEOUT
    while True:
        try:
            await declare(link, settings, refit=refit, starting=True)
            return await read_partitions(link)
        except TRANSIENT as error:
            if isinstance(error, ServiceUnavailableError) and error.err_code is None:
                problem = "has no JetStream. Start it with `nats-server -js`, on a disk that has room."
            elif _is_over_limit(error) and settings.retention_bytes is None:
                problem = "has no room for even the smallest retention, 256M. Raise its storage limits."
            elif _is_temporary(error) and time.monotonic() < deadline:
                await asyncio.sleep(0.2)
                continue
            else:
                reason = error.description if isinstance(error, APIError) else error
                problem = (
                    f"cannot create the streams ({reason}). "
                    "Check its permissions and storage limits, --retention-bytes and --nats-replicas."
                )
            raise StartupError(f"The NATS server at {redact(settings.nats_url or '')} {problem}") from None


async def declare(link: Link, settings: Settings, *, refit: bool = False, starting: bool = False) -> None:
    """Create the streams that are missing. The others change only for a flag, to make room, or on `refit`."""
    own = await _own_allotments(link)
    if refit or not all(one.found for one in own):
        async with _taking_turns(link):
            await _create(link, settings, starting=starting)
    else:
        await _apply(link, settings, _asked_limits(own, settings))
    for queue in QUEUES:
        try:
            await link.js.consumer_info(link.streams.stream(queue), CONSUMER)
        except NotFoundError:
            await create_consumer(link, queue, 0)


@asynccontextmanager
async def _taking_turns(link: Link) -> AsyncIterator[None]:
    """Streams that are created at once can exceed a server's limit together. It then refuses every change."""
    taken, deadline = False, time.monotonic() + TURN_TIMEOUT
    lock = api.StreamConfig(name=LOCK, description=secrets.token_hex(8), max_bytes=1024)
    storages = [api.StorageType.MEMORY, api.StorageType.FILE]
    while storages and not taken:
        try:
            taken = bool(await link.js.add_stream(lock.evolve(storage=storages[0])))
        except TRANSIENT as error:
            if not isinstance(error, APIError) or error.err_code != NAME_IN_USE:
                del storages[0]  # If the broker allows neither, go on without the lock.
            elif not (taken := time.monotonic() > deadline):  # Its holder may have died.
                await asyncio.sleep(RETRY_WAIT)
    try:
        yield
    finally:
        if taken:
            with suppress(*TRANSIENT):
                await link.js.delete_stream(LOCK)


async def _create(link: Link, settings: Settings, *, starting: bool) -> None:
    own, folder = await _own_allotments(link), embedded_folder(settings)
    if settings.retention_bytes is None and folder is not None:
        await _fit_to_disk(link, settings, own, folder, insist=starting)
        return
    try:
        await _apply(link, settings, _asked_limits(own, settings))
    except APIError as error:
        if settings.retention_bytes is not None or not _is_over_limit(error):
            raise
        await _fit_to_broker(link, settings, [one.default for one in own])


def _asked_limits(own: list[Allotment], settings: Settings) -> list[tuple[Allotment, int]]:
    if settings.retention_bytes is None:
        return [(one, one.limit) for one in own]
    scale = scale_for(settings.retention_bytes, [one.default for one in own])
    return [(one, max(int((one.default.max_bytes or 0) * scale), MIB)) for one in own]


async def _fit_to_disk(
    link: Link, settings: Settings, own: list[Allotment], folder: Path, *, insist: bool
) -> None:
    everyone, defaults = own + await _other_allotments(link), [one.default for one in own]
    free, needed = shutil.disk_usage(folder).free, least_room(everyone, defaults) + ROOM_TO_RUN
    if insist and free < needed:
        raise StartupError(
            f"The disk of {folder} has {free // MIB} MiB free, and the smallest retention needs "
            f"{-(-needed // MIB)}. Free some space, or give another --data-dir."
        )
    scale = scale_for_disk(everyone, defaults, free)
    limits = [(one, one.scaled(scale) if one.automatic else one.limit) for one in everyone]
    await _apply(link, settings, limits)
    if scale < 1:
        shared = ", beside the other models that have been served from it" if len(everyone) > len(own) else ""
        _tell_of_fit(limits[: len(own)], f"the disk of {folder}{shared}")


async def _fit_to_broker(link: Link, settings: Settings, defaults: list[api.StreamConfig]) -> None:
    """A server does not tell its clients its limit, so lower the streams' until it takes them.

    As a last resort, the limits that the operator has set on this model's streams give way too, or an
    upgrade that adds a stream could not start.
    """
    attempts = [(scale, last_resort) for last_resort in (False, True) for scale in scales(defaults)]
    for scale, last_resort in attempts:
        own, others = await _own_allotments(link), await _other_allotments(link)
        limits = [
            (one, min(one.scaled(scale), one.limit) if one.automatic or last_resort else one.limit)
            for one in own
        ]
        limits += [(one, min(one.scaled(scale), one.limit)) for one in others if one.automatic]
        try:
            await _apply(link, settings, limits)
        except APIError as error:
            if not _is_over_limit(error) or (scale, last_resort) == attempts[-1]:
                raise
        else:
            _tell_of_fit(limits[: len(own)], "the broker's storage limits")
            return


def _tell_of_fit(limits: list[tuple[Allotment, int]], room: str) -> None:
    logger.warning("retention is %d MiB, to fit %s", sum(limit for _, limit in limits) // MIB, room)


async def _own_allotments(link: Link) -> list[Allotment]:
    allotments = []
    for default in link.streams.stream_configs():
        try:
            info = await link.js.stream_info(default.name or "")
        except NotFoundError:
            allotments.append(Allotment(default))
        else:
            allotments.append(Allotment(default, info.config, info.state.bytes))
    return allotments


async def _other_allotments(link: Link) -> list[Allotment]:
    """Those of the broker's other models, whose names are their streams' descriptions."""
    infos: list[api.StreamInfo] = []
    while page := await link.js.streams_info(len(infos)):
        infos += page
    models = {info.config.description for info in infos} - {link.streams.model}
    defaults = {one.name: one for model in models if model for one in Streams(model).stream_configs()}
    return [
        Allotment(defaults[info.config.name], info.config, info.state.bytes)
        for info in infos
        if info.config.name in defaults
    ]


async def _apply(link: Link, settings: Settings, limits: list[tuple[Allotment, int]]) -> None:
    """Give each stream its limit, and this model's their flags. Those that give up room go first."""
    own = {one.name for one in link.streams.stream_configs()}
    for one, limit in sorted(limits, key=lambda pair: not pair[0].found or pair[1] > pair[0].limit):
        config = (one.found or one.default).evolve(max_bytes=limit)
        if config.name in own:
            config = _with_flags(config, one.default, settings)
        if one.found is None:
            await link.js.add_stream(config)
        elif config != one.found:
            await link.js.update_stream(config)


def _with_flags(config: api.StreamConfig, default: api.StreamConfig, settings: Settings) -> api.StreamConfig:
    if not default.max_age:  # An earlier release let the queues and snapshots expire.
        config = config.evolve(max_age=0)
    elif settings.retention_seconds:  # With 0, requests are sealed, and their times and counts stay.
        age = float(settings.retention_seconds)
        config = config.evolve(max_age=age, duplicate_window=min(age, DUPLICATE_WINDOW))
    if settings.nats_replicas is not None:
        config = config.evolve(num_replicas=settings.nats_replicas)
    return config


def _is_over_limit(error: Exception) -> bool:
    """A cluster gives its lack of storage as a reason for having no peers."""
    return isinstance(error, APIError) and (
        error.err_code in OVER_LIMIT or "insufficient storage" in (error.description or "")
    )


def _is_temporary(error: Exception) -> bool:
    return not isinstance(error, APIError) or error.code == 503 or error.err_code in (NO_PEERS, NAME_IN_USE)
