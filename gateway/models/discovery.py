"""Finds the other models on a gateway's broker, and serves each for as long as it has workers.

The gateway changes none of such a model's streams, and its heartbeat does not stop new workers from
starting with another version of that model.
"""

import asyncio
import logging
from contextlib import aclosing, suppress

from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import catalog
from tokenbus.infra.tasks import TaskGroup, cancel
from tokenbus.schemas.base import Failure

logger = logging.getLogger(__name__)

MAX_DISCOVERED_MODELS = 64
JOIN_SECONDS = 5.0
ROLL_CALL_SECONDS = 0.25
ROUND_SECONDS = 0.5
LINGER_ROUNDS = 30
"""Rounds that a model is kept without workers, as in a restart. They count only while the broker answers."""

GONE = Failure(message="The model's workers have left. Try again.", status=503, code="model_unavailable")


class Discovery:
    def __init__(self, models: ModelRegistry) -> None:
        self._models, self._default = models, models.default
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._joining: set[asyncio.Task[Pipeline]] = set()

    async def start(self) -> None:
        """Listen for models from now on. Waits for those that run already, whose clients may want to
        resume.
        """
        await catalog.listen_for_models(self._default.bus.link, self._hear)
        if await catalog.call_other_rolls(self._default.bus):
            await asyncio.sleep(ROLL_CALL_SECONDS)
            if self._joining:
                await asyncio.wait(self._joining)

    def close(self) -> None:
        for task in self._tasks.values():
            cancel(task)

    def _hear(self, name: str) -> None:
        if name not in self._tasks and len(self._tasks) < MAX_DISCOVERED_MODELS:
            self._tasks[name] = asyncio.create_task(self._serve(name))

    async def _serve(self, name: str) -> None:
        try:
            self._joining.add(joining := asyncio.create_task(self._join(name)))
            joining.add_done_callback(self._joining.discard)
            pipeline = await joining
            async with aclosing(pipeline.bus), TaskGroup() as tasks:
                background = tasks.create_task(pipeline.run())
                await self._until_workers_leave(pipeline)
                with suppress(TimeoutError):
                    await asyncio.wait_for(pipeline.flush(), JOIN_SECONDS)
                cancel(background)
        except Exception as error:  # One model's trouble must not reach the others.
            logger.warning("cannot serve %.200r: %r", name, error)
            self._models.remove(name)
            await asyncio.sleep(JOIN_SECONDS)
        del self._tasks[name]

    async def _join(self, name: str) -> Pipeline:
        bus = await catalog.attach(self._default.settings, name)
        try:
            async with asyncio.timeout(JOIN_SECONDS):
                pipeline = await Pipeline.join(self._default.settings, bus, discovered=True)
        except BaseException:
            await bus.close()
            raise
        self._models.add(pipeline)
        logger.info("serving %.200r too", name)
        return pipeline

    async def _until_workers_leave(self, pipeline: Pipeline) -> None:
        """Returns when the model has no worker and no open request. A resumable one may see the workers
        return.
        """
        silent = 0
        while silent < LINGER_ROUNDS or not pipeline.dispatcher.idle:
            await asyncio.sleep(ROUND_SECONDS)
            if cards := [one.card for one in pipeline.membership.workers() if one.stage != "gateway"]:
                silent, pipeline.card = 0, cards[0]
                self._models.add(pipeline)
            elif pipeline.bus.connected and (silent := silent + 1) == LINGER_ROUNDS:
                logger.info("%.200r has no workers, and is no longer served", pipeline.card.name)
                self._models.remove(pipeline.card.name)
                pipeline.dispatcher.fail_all(GONE)
