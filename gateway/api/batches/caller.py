"""Runs the lines of a gateway's batches, each as a call to the gateway's own routes.

So a line is checked, answered, counted and logged like any request. It is a plain one, which costs the
archive nothing: if its gateway dies, it is run again.
"""

import asyncio
import itertools
import logging
from functools import partial

from starlette.types import ASGIApp, Message

from tokenbus.gateway.api.batches.lines import Call, Reply
from tokenbus.gateway.api.batches.window import OpenLine, Window
from tokenbus.gateway.errors import ABORTED
from tokenbus.gateway.http.auth import BATCH_LINE, BatchLine
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus.subqueues import open_batch_subqueue
from tokenbus.schemas.base import Failure
from tokenbus.schemas.batches import BatchRecord, TokenCounts

logger = logging.getLogger(__name__)

MAX_TRIES = 4
MAX_BACKOFF = 5.0
_MISHAPS = {
    *("aborted", "abandoned", "erased", "request_lost"),
    *("stream_gap", "stream_lost", "history_lost", "log_truncated"),
}
"""The codes of failures that say nothing about the line, which is tried again."""


class Caller:
    def __init__(self, app: ASGIApp, models: ModelRegistry) -> None:
        self._app, self._models = app, models
        self.window = Window(models)

    async def open_queues(self, opened: set[Pipeline]) -> set[Pipeline]:
        """Give the models that have come since a subqueue for batch work. Returns all that have one."""
        for pipeline in (pipelines := set(self._models)) - opened:
            await pipeline.bus.link.retry(partial(open_batch_subqueue, pipeline.bus.link))
        return pipelines

    async def answer(
        self, batch: BatchRecord, call: Call, line: OpenLine
    ) -> tuple[Reply | None, TokenCounts, Failure | None]:
        """While the server is busy or its model is away, this waits for as long as the batch may run."""
        mishaps = 0
        for tries in itertools.count():
            caller = BatchLine(batch.tenant, line.started)
            reply = await self._post(call, caller)
            tokens, failure = reply.summary()
            if failure is None and caller.was_aborted():
                failure = ABORTED
            if failure is None:
                break
            mishaps += failure.code in _MISHAPS
            is_away = failure.code == "model_not_found" and call.model in batch.models
            if not (
                is_away or failure.status in (429, 503) or (failure.code in _MISHAPS and mishaps < MAX_TRIES)
            ):
                break
            line.started()
            await asyncio.sleep(min(0.1 * 2 ** min(tries, 8), MAX_BACKOFF))
        return reply, tokens, failure

    async def _post(self, call: Call, caller: BatchLine) -> Reply:
        unread: list[Message] = [{"type": "http.request", "body": call.body}]
        sent: list[Message] = []

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Message) -> None:
            sent.append(message)

        headers = [(b"host", b"localhost"), (b"content-length", b"%d" % len(call.body))]
        scope = {"type": "http", "method": "POST", "path": call.url, "query_string": b"", "headers": headers}
        try:
            await self._app(scope | {BATCH_LINE: caller}, receive, send)
        except Exception:  # Starlette has sent a 500, and leaves the logging to the server.
            logger.exception("failed on a line of a batch")
        head, *parts = sent
        name = dict(head["headers"]).get(b"x-request-id")
        return Reply(head["status"], name and name.decode(), b"".join(part["body"] for part in parts))
