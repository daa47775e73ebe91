"""One model's pipeline as a gateway sees it: its bus, its workers, and the requests that are open on it."""

import asyncio
import logging
import math
import secrets
from contextlib import suppress
from typing import Self

from tokenbus.gateway.dispatch.admission import ImageBackpressure
from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.gateway.dispatch.upkeep import Upkeep
from tokenbus.gateway.models.adapters import Adapters
from tokenbus.gateway.models.broadcast import Broadcaster
from tokenbus.gateway.multimodal import ImageLoader
from tokenbus.gateway.observability.metrics import MetricsCollector, RequestMetrics
from tokenbus.infra.bus import TEXT, Bus, BusError, Cursor, Membership
from tokenbus.infra.bus.files import FileStore
from tokenbus.infra.bus.link import TRANSIENT
from tokenbus.infra.bus.partitions import follow_partitions, read_partitions
from tokenbus.infra.bus.subqueues import keep_subqueues_open, open_subqueues
from tokenbus.infra.runtime.heartbeat import Vitals, beat, status_of
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import TaskGroup
from tokenbus.schemas.codec import encode
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import WorkerStatus
from tokenbus.schemas.weights import DEFAULT_VERSION

logger = logging.getLogger(__name__)

FIRST_WORKER_WARNING_SECONDS = 30.0


class Pipeline:
    def __init__(
        self,
        settings: Settings,
        bus: Bus,
        membership: Membership,
        card: ModelCard,
        route: str,
        replies: Cursor,
    ) -> None:
        self.settings, self.bus, self.membership, self.card, self.route = (
            settings,
            bus,
            membership,
            card,
            route,
        )
        self.discovered = False
        """Whether the gateway was started for another model."""
        self.live_time = -math.inf
        """When the latest request came that was not batch work, by `time.monotonic`."""
        self.images = ImageLoader(settings, card)
        self.metrics = RequestMetrics(card.name)
        self._backpressure = ImageBackpressure(
            card.vision, lambda: sum(one.stage == "gateway" for one in membership.workers())
        )
        self.dispatcher = Dispatcher(
            bus, settings, route, replies, self._backpressure, self.metrics.on_tokens, self.metrics.on_close
        )
        self.broadcaster = Broadcaster(bus, membership, self.dispatcher.early_aborts.hear)
        self.adapters = Adapters(bus)
        self.files = FileStore(bus)
        self.collector = MetricsCollector(bus, membership, self.metrics, self._status)
        self.weight_version = DEFAULT_VERSION
        """Of the executor that was heard last."""
        membership.on_status.add(self._hear)

    @classmethod
    async def join(cls, settings: Settings, bus: Bus, *, discovered: bool = False) -> Self:
        """Waits for the model's first worker, from which it learns the card."""
        membership = await bus.membership()
        notice = asyncio.get_running_loop().call_later(
            FIRST_WORKER_WARNING_SECONDS,
            logger.warning,
            "no worker of %s is on the bus yet",
            bus.streams.model,
        )
        try:
            card = await membership.card()
        finally:
            notice.cancel()
        await bus.link.retry(lambda: read_partitions(bus.link))  # The first worker may have chosen them.
        route = secrets.token_hex(8)
        pipeline = cls(settings, bus, membership, card, route, await bus.follow(TEXT, route))
        pipeline.discovered = discovered
        if card.vision is not None:
            pipeline._backpressure.store_bytes = await bus.object_capacity()
        await bus.link.retry(lambda: open_subqueues(bus.link, pipeline.dispatcher.shares.subqueues))
        await pipeline.collector.inherit()
        await pipeline.adapters.read()
        with suppress(BusError):  # A request's record says where the logs ended when it came.
            await pipeline.dispatcher.admission.poll_logs()
        return pipeline

    async def run(self) -> None:
        """Run the pipeline's background tasks, until cancelled."""
        upkeep = Upkeep(self.bus, self.membership, self.dispatcher)
        heart = beat(self.bus, "gateway", self.route, self.card, self._vitals)
        background = (
            self.dispatcher.output_reader.run(),
            upkeep.run(),
            upkeep.poll_logs(),
            upkeep.measure_shares(),
            upkeep.look_for_lost(),
            self.collector.run(),
            keep_subqueues_open(self.bus.link, self.dispatcher.shares.subqueues),
            follow_partitions(self.bus.link),
            heart,
            self.broadcaster.run(),
            self.adapters.run(),
        )
        async with TaskGroup() as tasks:
            for job in background:
                tasks.create_task(job)
            await asyncio.Future()

    async def flush(self) -> None:
        """Report the last totals, and wait for the last aborts and records to be stored."""
        await self.bus.link.tell(self.bus.streams.status, encode(self._status()))
        await self.bus.outbox.flush()
        with suppress(*TRANSIENT):
            await self.dispatcher.private_ids.erase_own_keys()

    def _hear(self, status: WorkerStatus) -> None:
        self.weight_version = str(status.settings.get("weight_version", self.weight_version))

    def _vitals(self) -> Vitals:
        position = self.dispatcher.output_reader.position
        return Vitals(
            tables=self.dispatcher.tables(),
            position=position,
            totals=self.metrics.totals(),
            discovered=self.discovered,
        )

    def _status(self) -> WorkerStatus:
        return status_of(self.bus, "gateway", self.route, self.card, self._vitals())
