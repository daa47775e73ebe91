"""One model's pipeline as a gateway sees it: its bus, its workers, and the requests that are open on it."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from msgspec import Struct, to_builtins
from starlette.requests import Request

from tokenbus.gateway.dispatch import records
from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.gateway.dispatch.feeds import DISCARDED
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.dispatch.upkeep import Upkeep
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.evidence.calls import CALL
from tokenbus.gateway.images.load import ImageLoader
from tokenbus.gateway.images.room import ImageRoom
from tokenbus.gateway.inbound.labels import Label, labelled
from tokenbus.gateway.metrics import RequestMetrics
from tokenbus.gateway.outbound.reply import serving
from tokenbus.gateway.pipelines.adapters import Adapters
from tokenbus.gateway.pipelines.monitor import Monitor
from tokenbus.gateway.pipelines.steering import Steering
from tokenbus.infra.bus import TEXT, Bus, BusError, Cursor, Membership
from tokenbus.infra.bus.reads import message_at
from tokenbus.infra.runtime.heartbeat import Vitals, beat, status_of
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.codec import encode
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import TIMED_OUT, Lifetime, RequestRecord
from tokenbus.schemas.requests import GenerateOptions, Prompt, PromptInfo, TokenizeReqInput, TokenizerVerdict
from tokenbus.schemas.status import WorkerStatus

logger = logging.getLogger(__name__)

PATIENCE = 30.0


class Pipeline:
    def __init__(
        self, settings: Settings, bus: Bus, roster: Membership, card: ModelCard, route: str, replies: Cursor
    ) -> None:
        self.settings, self.bus, self.roster, self.card, self.route = settings, bus, roster, card, route
        self.guest = False
        """Whether the gateway was started for another model."""
        self.images = ImageLoader(settings, card)
        self.metrics = RequestMetrics(card.name)
        self._room = ImageRoom(card.vision, lambda: sum(one.stage == "gateway" for one in roster.workers()))
        self.dispatcher = Dispatcher(bus, settings, route, replies, self.metrics, self._room)
        self.steering = Steering(bus, roster, self.dispatcher.tombstones.hear)
        self.adapters = Adapters(bus)
        self.monitor = Monitor(bus, roster, self.metrics, self._status)

    @classmethod
    async def join(cls, settings: Settings, bus: Bus, *, guest: bool = False) -> Self:
        """Waits for the model's first worker, from which it learns the card."""
        roster = await bus.membership()
        notice = asyncio.get_running_loop().call_later(
            PATIENCE, logger.warning, "no worker of %s is on the bus yet", bus.streams.model
        )
        try:
            card = await roster.card()
        finally:
            notice.cancel()
        route = secrets.token_hex(8)
        pipeline = cls(settings, bus, roster, card, route, await bus.follow(TEXT, route))
        pipeline.guest = guest
        if card.vision is not None:
            pipeline._room.store_bytes = await bus.object_capacity()
        await pipeline.monitor.inherit()
        await pipeline.adapters.read()
        with suppress(BusError):  # or nothing would keep room in the logs for its first requests
            await pipeline.dispatcher.admission.survey()
        return pipeline

    async def run(self) -> None:
        """Its duties, until cancelled."""
        upkeep = Upkeep(self.bus, self.roster, self.dispatcher)
        heart = beat(self.bus, "gateway", self.route, self.card, self._vitals)
        duties = (self.dispatcher.feeds.run(), upkeep.run(), upkeep.survey(), self.monitor.run(), heart)
        async with asyncio.TaskGroup() as tasks:
            running = [
                tasks.create_task(duty) for duty in (*duties, self.steering.run(), self.adapters.run())
            ]
            try:
                await asyncio.Future()
            finally:
                for task in running:
                    cancel(task)

    async def part(self) -> None:
        """Report its last totals, and wait for the last aborts and records to be stored."""
        await self.bus.link.tell(self.bus.streams.status, encode(self._status()))
        await self.bus.outbox.flush()

    def track(
        self,
        http: Request | None,
        request: AnyRequest,
        id_prefix: str,
        *,
        lifetime: Lifetime = "plain",
        view: Struct | None = None,
        labels: Sequence[Label] = (),
    ) -> ReqState:
        """The state of a request that a reply is about to send."""
        grace, timeout = self.settings.resume_grace, self.dispatcher.timeout
        kept = {} if view is None or lifetime == "plain" else to_builtins(view)
        record = records.opened(request, lifetime, id_prefix, kept, grace=grace, timeout=timeout)
        state = ReqState(request, record)
        state.labels = labelled(record, http.headers.get("x-request-id") if http else None, labels)
        if http is not None and (call := CALL.get()):
            call.track(state, self.metrics)
        return state

    async def read_back(self, record: RequestRecord) -> ReqState:
        """The state of a request that was sent earlier. A reply fills it from the log, from the start."""
        verdict = await message_at(self.bus, TEXT, record.verdict_position)
        if not isinstance(verdict, TokenizerVerdict) or verdict.rid != record.rid:
            raise ApiError(DISCARDED)
        if record.outcome is None and time.time() > record.deadline:
            self.bus.post(record.abort(TIMED_OUT))  # Nobody else watches a dead gateway's queued request.
        state = ReqState(record, record)
        state.position = record.first_position
        state.on_verdict(verdict)
        if call := CALL.get():
            call.adopt(state, self.metrics, self.roster)
        return state

    async def tokenize(self, http: Request, prompt: Prompt, options: GenerateOptions) -> PromptInfo:
        request = TokenizeReqInput(rid=new_request_id(), route=self.route, prompt=prompt, options=options)
        state = ReqState(request)
        async with serving(self.dispatcher, state, http.receive):
            assert state.verdict is not None
            return state.verdict.prompts[0]

    def _vitals(self) -> Vitals:
        position = self.dispatcher.feeds.position
        return Vitals(
            tables=self.dispatcher.tables(), position=position, totals=self.metrics.totals(), guest=self.guest
        )

    def _status(self) -> WorkerStatus:
        return status_of(self.bus, "gateway", self.route, self.card, self._vitals())
