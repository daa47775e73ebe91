"""Finds the models that a broker has, and connects to one as a guest: nothing is created or changed.

A stream's name holds only a slug and a hash of its model's name, so the name is the stream's description.
"""

from contextlib import aclosing

from nats.js.errors import ServiceUnavailableError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.connection import redact
from tokenbus.infra.bus.layout import REQUESTS, Layout
from tokenbus.infra.bus.link import TRANSIENT, Link
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings


async def attach(settings: Settings, model: str) -> Bus:
    """`Bus.connect` without declaring streams. Raises StartupError."""
    link = Link(Layout(model))
    await link.connect(settings, "tokenbus guest")
    return Bus(link, settings)


async def models_on(settings: Settings) -> list[str]:
    """The served names of all that have streams, with or without workers. Raises StartupError."""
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
            if config.description and Layout(config.description).stream(REQUESTS) == config.name:
                names.add(config.description)
    return sorted(names)
