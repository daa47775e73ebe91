"""Keeps the LoRA cache in step with the stored set of adapters, and finds each job's. On the bus thread.

A job names its adapter by digest, and is run with those weights or refused. So nothing depends on the
order in which jobs and changes to the set arrive.
"""

import asyncio
import logging
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.state import change_adapters, read_adapters, with_named
from tokenbus.infra.bus.streams import ORDERS, TO_EXECUTORS
from tokenbus.schemas.adapters import (
    Adapter,
    AdapterOrder,
    AdapterSet,
    ReadAdapterReqInput,
    SyncAdaptersReqInput,
)
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.orders import OrderConfirmation
from tokenbus.stages.executor.lora.files import AdapterError

if TYPE_CHECKING:
    from tokenbus.stages.executor.lora.cache import AdapterCache
    from tokenbus.stages.executor.lora.peft import AdapterWeights

logger = logging.getLogger(__name__)

MAX_PENDING = 4
"""How many adapters that have been read may wait for their gateway to put them in the set."""


class AdapterSync:
    def __init__(self, bus: Bus, name: str) -> None:
        self._bus, self._name = bus, name
        self._cache: AdapterCache | None = None
        self._pending: deque[AdapterWeights] = deque(maxlen=MAX_PENDING)
        self._reading, self._syncing = asyncio.Lock(), asyncio.Lock()

    async def open(self, cache: "AdapterCache | None") -> None:
        """Call it once the model is loaded, and before the first job. `cache` is None if LoRA is off."""
        self._cache = cache
        change = partial(with_named, cache.named) if cache else lambda _: AdapterSet()
        await self._bus.link.retry(partial(change_adapters, self._bus, change))
        if cache:
            await self._sync()
            self._bus.post(SyncAdaptersReqInput(rid=new_request_id(), route="executor"))

    async def join(self) -> None:
        self._orders = await self._bus.follow(ORDERS, TO_EXECUTORS)

    async def run(self) -> None:
        async for _, order in self._orders:
            if isinstance(order, AdapterOrder):
                self._bus.post(await self._obey(order))

    async def fetch(self, adapter: Adapter) -> "AdapterWeights | Failure":
        try:
            if self._cache is None:
                raise AdapterError("the executor was started without --enable-lora")
            if weights := self._cache.held(adapter):
                return weights
            async with self._reading:
                return await asyncio.to_thread(self._cache.fetch, adapter)
        except Exception as error:
            message = f"The adapter `{adapter.name}` is not available: {_reason(error)}."
            logger.warning("%s", message)
            return Failure(message=message, status=409, code="adapter_unavailable")

    async def _obey(self, order: AdapterOrder) -> OrderConfirmation:
        """An executor that is still loading confirms any order, and reads the set when it is ready."""
        confirm = partial(OrderConfirmation, rid=order.rid, executor=self._name)
        if self._cache is None:
            return confirm()
        if not isinstance(order, ReadAdapterReqInput):
            await self._sync()
            return confirm()
        try:
            async with self._reading:
                self._pending.append(await asyncio.to_thread(self._cache.read, order.path))
        except Exception as error:
            return confirm(obeyed=False, detail=_reason(error))
        return confirm(detail=self._pending[-1].digest)

    async def _sync(self) -> None:
        assert self._cache is not None
        async with self._syncing:
            wanted, _ = await self._bus.link.retry(partial(read_adapters, self._bus))
            found = [await self.fetch(adapter) for adapter in wanted.adapters]
            self._cache.loaded = [one for one in found if not isinstance(one, Failure)]
            for weights in [one for one in self._pending if one in self._cache.loaded]:
                self._pending.remove(weights)


def _reason(error: Exception) -> str:
    """No adapter may take the executor down."""
    if isinstance(error, AdapterError):
        return str(error)
    logger.error("cannot read an adapter", exc_info=error)
    return "it cannot be read (see the server's log)"
