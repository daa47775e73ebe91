"""Checks the checkpoints that a gateway names, and watches the update in force. On the bus thread."""

import asyncio
import logging
from functools import partial

import msgspec

from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.state import read_update
from tokenbus.infra.bus.streams import ORDERS, TO_EXECUTORS, WEIGHTS_IN_FORCE
from tokenbus.infra.settings import Settings
from tokenbus.schemas.orders import OrderConfirmation
from tokenbus.schemas.status import SettingValues
from tokenbus.schemas.weights import ReadWeightsReqInput, WeightsInForce, WeightUpdate
from tokenbus.stages.executor.io.served_weights import ServedWeights
from tokenbus.stages.executor.updates.copies import CheckpointError

logger = logging.getLogger(__name__)


class WeightSync:
    def __init__(self, bus: Bus, name: str, settings: Settings, served: ServedWeights | None) -> None:
        self._bus, self._name, self._settings, self._served = bus, name, settings, served
        self._in_force, update = "", served.update if served else None
        self.version = update.weight_version if update else settings.weight_version
        self.reported: SettingValues = {"weight_version": self.version}
        """For the heartbeat."""
        if update:
            self.reported |= {"model_path": update.path, "weight_update": update.key}
        self.outdated = asyncio.Event()
        """Set while other weights are in force than the executor's."""

    def resolve_dtype(self, dtype: str) -> None:
        """New weights must fit the type that the engine has chosen for `--dtype auto`."""
        self._settings = msgspec.structs.replace(self._settings, dtype=dtype)

    async def join(self) -> None:
        """Call it before the first job."""
        self._changes = await self._bus.follow(WEIGHTS_IN_FORCE)
        self._orders = await self._bus.follow(ORDERS, TO_EXECUTORS)
        self._note((await self._bus.link.retry(partial(read_update, self._bus)))[0])

    async def run(self) -> None:
        await asyncio.gather(self._follow_changes(), self._follow_orders())

    async def _follow_changes(self) -> None:
        async for _, weights in self._changes:
            if isinstance(weights, WeightsInForce):
                self._note(weights.update)

    def _note(self, update: WeightUpdate | None) -> None:
        self._in_force = update.key if update else ""
        if self._in_force == (self._served.key if self._served else ""):
            self.outdated.clear()
        else:
            self.outdated.set()

    async def _follow_orders(self) -> None:
        async for _, order in self._orders:
            if isinstance(order, ReadWeightsReqInput):
                self._bus.post(await self._check(order))

    async def _check(self, order: ReadWeightsReqInput) -> OrderConfirmation:
        confirm = partial(OrderConfirmation, rid=order.rid, executor=self._name)
        if self._served is None or not self._settings.allowed_model_dirs:
            return confirm(obeyed=False, detail="this server was started without --allowed-model-dirs")
        try:
            check = partial(self._served.check, self._settings, order.rid, order.path, [self._in_force])
            return confirm(detail=msgspec.json.encode(await asyncio.to_thread(check)).decode())
        except CheckpointError as error:
            return confirm(obeyed=False, detail=str(error).encode(errors="replace").decode())
        except Exception:  # No checkpoint may take the executor down.
            logger.exception("cannot read a checkpoint")
            return confirm(obeyed=False, detail="it cannot be read (see the server's log)")
