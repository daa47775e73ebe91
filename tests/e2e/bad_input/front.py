"""A gateway in the test's process, for a model with every task. Whatever it lets through gets PASSED."""

import asyncio
from contextlib import asynccontextmanager

import httpx
from msgspec.structs import replace

from tests.gateway.stand import CARD
from tests.support.servers import running
from tokenbus.gateway.api.routes import dialects
from tokenbus.gateway.http.app import build_app
from tokenbus.gateway.http.auth import Keys
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import REQUESTS
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure
from tokenbus.schemas.requests import TokenizerVerdict

PASSED = 418


@asynccontextmanager
async def front_on(bus):
    """A client of it. The tokenizer answers only while the client's `answering` is set."""
    card = replace(CARD, tasks=("generate", "embed", "classify", "score"))
    answering = asyncio.Event()
    answering.set()

    async def one():
        return 1

    async def refuse_all():
        async for delivery in bus.puller(REQUESTS).deliveries(one):
            await answering.wait()
            request, failure = delivery.message, Failure(message="It has passed.", status=PASSED)
            await bus.send(TokenizerVerdict(rid=request.rid, route=request.route, failure=failure))
            await delivery.ack()

    async with running(beat(bus, "tokenizer", "tokenizer-1", card, Vitals)), running(refuse_all()):
        pipeline = await Pipeline.join(Settings(), bus)
        app = build_app(dialects(ModelRegistry(pipeline)), Keys({}, inspector_key="look"))
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")
        client.headers["x-api-key"] = "look"
        async with running(pipeline.run()), client:
            client.app, client.answering, client.pipeline = app, answering, pipeline
            yield client
