"""The adapters that a model has loaded, as a gateway knows them, and how a request comes to carry one."""

import asyncio
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from tokenbus.gateway.errors import refusal
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.state import read_adapters
from tokenbus.infra.bus.streams import ADAPTERS
from tokenbus.schemas.adapters import Adapter, AdapterSet
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import GenerateReqInput


class Adapters:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._revision = 0
        self.loaded = AdapterSet()
        self.changing = asyncio.Lock()

    async def read(self) -> None:
        self.note(*await self._bus.link.retry(partial(read_adapters, self._bus)))

    async def run(self) -> None:
        async with aclosing(aiter(await self._bus.follow(ADAPTERS))) as changes:
            await self.read()
            async for revision, loaded in changes:
                if isinstance(loaded, AdapterSet):  # in order, even if the broker has lost its storage
                    self.loaded, self._revision = loaded, revision

    def note(self, loaded: AdapterSet, revision: int) -> None:
        if revision > self._revision:
            self.loaded, self._revision = loaded, revision

    def named(self, name: object, param: str) -> Adapter:
        if (adapter := self.loaded.get(name)) is None:
            message = f"The adapter `{name!s:.200}` is not loaded. GET /v1/models lists those that are."
            raise refusal(message, status=404, param=param, code="model_not_found")
        return adapter


def with_adapter(request: GenerateReqInput, adapter: Adapter | None) -> GenerateReqInput:
    """For a request whose prompts all have the same options."""
    return replace(request, options=replace(request.options, adapter=adapter)) if adapter else request


def model_name(record: RequestRecord, card: ModelCard) -> str:
    """What a reply gives as its `model`."""
    adapter = record.options.adapter
    return adapter.name if adapter else card.name
