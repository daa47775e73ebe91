"""Real gateways on a real broker. The test plays the workers, so it decides every row and its timing."""

import asyncio
import json
import secrets
import subprocess
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

import httpx
from msgspec.structs import replace

from tests.gateway.calls import path_of
from tests.support.servers import (
    PLAIN_HTTP,
    TOKENBUS,
    environment,
    eventually,
    listens,
    metric_totals,
    running,
)
from tokenbus.gateway.dispatch import records
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.infra.bus import PARTITIONS, REQUESTS, SAMPLED, Bus
from tokenbus.infra.process.broker import free_port
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings, to_environment
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import partition_of, sample_id
from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.schemas.outputs import BatchStrOutput, Extras, Finish
from tokenbus.schemas.requests import PromptInfo, TokenizerVerdict

CARD = ModelCard(
    name="m",
    source="m",
    vocab_size=9,
    max_model_len=99,
    eos_token_ids=(),
    markers=Markers(start=(1,), end=(2,), force=(2,)),
    tool_format=None,
)
CRASH = Extras(finish=Finish(reason="error", failure=Failure(message="It broke.", status=500)))
STOP = Extras(finish=Finish(reason="stop"))


class Process:
    """A `Popen` in the manner of asyncio's processes, which uvloop would start cold."""

    def __init__(self, command, **options):
        self._popen = subprocess.Popen(command, **options)

    def __getattr__(self, name):
        return getattr(self._popen, name)

    @property
    def returncode(self):
        return self._popen.poll()

    async def wait(self):
        await eventually(lambda: self.returncode is not None, 120)
        return self.returncode


class Gateway:
    def __init__(self, process, port, http):
        self.process, self.port, self.http = process, port, http

    async def metrics(self, **labels):
        return metric_totals((await self.http.get("/metrics")).text, labels)

    async def has(self, table, size):
        """Wait until all gateways' tables of that name add up to `size`."""

        async def check():
            return (await self.metrics(stage="gateway", table=table))["table_size"] == size

        await eventually(check)

    async def resume(self, name, last_id=None):
        headers = {} if last_id is None else {"last-event-id": last_id}
        return await self.http.get(f"/v1/streams/{name}", headers=headers)

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()


class Stand:
    def __init__(self, stack, bus, settings):
        self.stack, self.bus, self._settings = stack, bus, settings

    async def play(self, stage, vitals=Vitals):
        await self.stack.enter_async_context(running(beat(self.bus, stage, f"{stage}-1", CARD, vitals)))

    async def gateway(self, port=None, **settings):
        port = port or free_port()
        env = environment(to_environment(replace(self._settings, port=port, **settings)))
        process = Process([*TOKENBUS, "stage", "gateway"], env=env, stdout=subprocess.DEVNULL)
        transport = httpx.AsyncHTTPTransport(
            retries=8, limits=httpx.Limits(max_connections=None), **PLAIN_HTTP
        )
        http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60)
        gateway = Gateway(process, port, await self.stack.enter_async_context(http))
        self.stack.push_async_callback(gateway.kill)
        await eventually(lambda: listens(port) or process.returncode is not None, 120)
        await http.get("/v1/models")
        return gateway

    async def next_request(self, subqueue=0):
        async def one():
            return 1

        async with (
            asyncio.timeout(60),
            aclosing(self.bus.puller(REQUESTS, subqueue).deliveries(one)) as deliveries,
        ):
            delivery = await anext(deliveries)
            await delivery.ack()
            return delivery.message

    async def post(self, gateway, body):
        """Send a request. Returns its message on the bus, and a task for its response's head."""
        call = gateway.http.build_request("POST", path_of(body), json=body)
        head = asyncio.create_task(gateway.http.send(call, stream=True))
        return await self.next_request(), head

    async def accept(self, request):
        prompts = [PromptInfo(num_tokens=2, token_ids=[5, 6], text="Hi") for _ in request.prompts]
        await self.bus.send(TokenizerVerdict(rid=request.rid, route=request.route, prompts=prompts))

    async def begin(self, gateway, body):
        """An accepted request, and its response with the body unread."""
        request, head = await self.post(gateway, body)
        await self.accept(request)
        return request, await head

    async def say(self, request, *rows):
        await self.bus.send(BatchStrOutput.concat([row(request, *fields) for fields in rows]))

    async def order(self, request, kind):
        """The first message of that kind that is logged about a request."""
        log = await self.bus.follow(SAMPLED, partition_of(request.rid, PARTITIONS), after=0)
        async with asyncio.timeout(60), aclosing(aiter(log)) as messages:
            async for _, message in messages:
                if isinstance(message, kind) and message.rid == request.rid:
                    return message
        raise AssertionError("a cursor never ends")


@asynccontextmanager
async def stand_on(url):
    """Its gateways hear from a tokenizer, and from no other stage unless the test plays it."""
    settings = Settings(model=f"stand-{secrets.token_hex(4)}", nats_url=url)
    async with AsyncExitStack() as stack:
        bus = await Bus.connect(settings, "test")
        stack.push_async_callback(bus.close)
        stand = Stand(stack, bus, settings)
        await stand.play("tokenizer")
        yield stand


def row(request, index, offset, text, extras=None, reasoning="", reasoning_tokens=0):
    """Each character is a token."""
    batch, rid, ids = BatchStrOutput(), sample_id(request.rid, index), list(map(ord, reasoning + text))
    batch.append(rid, request.route, 1, offset, ids, extras, reasoning_tokens, text, reasoning)
    return batch


def parse_event(block):
    """An event's id and data. The data of the last is "[DONE]"."""
    fields = dict(line.split(": ", 1) for line in block.split("\n"))
    return fields.get("id"), fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])


def events_of(text):
    return [parse_event(block) for block in text.split("\n\n") if block and not block.startswith(":")]


async def arriving(response):
    rest = ""
    async for text in response.aiter_text():
        whole, _, rest = (rest + text).rpartition("\n\n")
        for event in events_of(whole):
            yield event


def text_of(events):
    choices = [choice for _, data in events if data != "[DONE]" for choice in data.get("choices", ())]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content", "") for choice in choices)


def state_for(request):
    return ReqState(
        records.opened(
            request,
            "plain",
            "cmpl-",
            {},
            partition=partition_of(request.rid, PARTITIONS),
            grace=0,
            timeout=60,
        )
    )
