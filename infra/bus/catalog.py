"""Finds the models that a broker has, and connects to one without creating or changing anything.

A stream's name holds only a slug and a hash of its model's name, so the name is the stream's description.
"""

import json
from collections.abc import Callable
from contextlib import aclosing, suppress

from nats.aio.msg import Msg
from nats.js.errors import ServiceUnavailableError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.link import API_TIMEOUT, TRANSIENT, Link
from tokenbus.infra.bus.streams import REQUESTS, Streams
from tokenbus.infra.errors import StartupError
from tokenbus.infra.redaction import redact
from tokenbus.infra.settings import Settings
from tokenbus.schemas.codec import CodecError, decode
from tokenbus.schemas.status import WorkerStatus


async def attach(settings: Settings, model: str) -> Bus:
    """`Bus.connect` without declaring streams. Raises StartupError."""
    link = Link(Streams(model))
    await link.connect(settings, "tokenbus discovery")
    return Bus(link, settings)


async def models_on(settings: Settings) -> list[str]:
    """The served names of all models that have streams, with or without workers. Raises StartupError."""
    async with aclosing(await attach(settings, "")) as bus:
        try:
            return await list_models(bus.link)
        except TRANSIENT as error:
            absent = isinstance(error, ServiceUnavailableError) and error.err_code is None
            problem = "has no JetStream" if absent else f"does not list its streams ({error!r})"
            raise StartupError(f"The NATS server at {redact(settings.nats_url or '')} {problem}.") from None


async def list_models(link: Link) -> list[str]:
    names, seen = set(), 0
    while page := await link.js.streams_info(seen):
        seen += len(page)
        for config in (info.config for info in page):
            if config.description and Streams(config.description).stream(REQUESTS) == config.name:
                names.add(config.description)
    return sorted(names)


async def listen_for_models(link: Link, hear: Callable[[str], None]) -> None:
    """Calls `hear` with another model's name at each heartbeat of its workers, gateways aside."""

    async def receive(msg: Msg) -> None:
        if msg.subject != link.streams.status:
            with suppress(CodecError):  # That model's own readers count its garbage.
                match decode(msg.data):
                    case WorkerStatus(stage=stage, card=card) if stage != "gateway":
                        if Streams(card.name).status == msg.subject:
                            hear(card.name)

    await link.nc.subscribe(_of_another(link.streams.status, link.streams, "*"), cb=receive)


async def call_other_rolls(bus: Bus) -> bool:
    """Ask the workers of every other model for a heartbeat now. False if no other has streams."""
    link, streams = bus.link, bus.streams
    wanted = json.dumps({"subject": _of_another(streams.subject(REQUESTS), streams, "*")}).encode()
    with suppress(*TRANSIENT, ValueError):
        reply = await link.nc.request("$JS.API.STREAM.NAMES", wanted, API_TIMEOUT)
        names = json.loads(reply.data).get("streams") or ()
        others = {name.split("_")[1] for name in names if name.count("_") == 2} - {streams.namespace}
        for namespace in others:
            await link.tell(_of_another(streams.roll_call, streams, namespace))
        return bool(others)
    return False


def _of_another(subject: str, streams: Streams, namespace: str) -> str:
    return subject.replace(f".{streams.namespace}.", f".{namespace}.", 1)
