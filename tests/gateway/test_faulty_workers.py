"""A gateway alone on a real broker. The test plays the workers, to send what healthy ones never do."""

import asyncio
import json
import subprocess

import httpx
import pytest

from tests.gateway.calls import CHAT, chat
from tests.rig import TOKENBUS, environment
from tokenbus.infra.broker import free_port
from tokenbus.infra.bus import PARTITIONS, REQUESTS, SAMPLED, Bus
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings, to_environment
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import partition_of, sample_id
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import BatchStrOutput, Extras, Finish
from tokenbus.schemas.requests import PromptInfo, TokenizerVerdict

pytestmark = pytest.mark.anyio

CRASH = Extras(finish=Finish(reason="error", failure=Failure(message="The executor failed.", status=500)))


@pytest.fixture
async def stand(broker):
    """The bus, and a client of a gateway that has heard from a tokenizer and no other stage."""
    port = free_port()
    settings = Settings(model=f"faulty-{port}", nats_url=broker, port=port)
    card = ModelCard(
        name="m", source="m", vocab_size=9, max_model_len=99, eos_token_ids=(), markers=None, tool_format=None
    )
    bus = await Bus.connect(settings, "test")
    heart = asyncio.create_task(beat(bus, "tokenizer", "tokenizer-1", card, Vitals))
    command, env = (*TOKENBUS, "stage", "gateway"), environment(to_environment(settings))
    gateway = await asyncio.create_subprocess_exec(*command, env=env, stdout=subprocess.DEVNULL)
    transport = httpx.AsyncHTTPTransport(retries=8)
    try:
        async with httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", transport=transport, timeout=60
        ) as http:
            yield bus, http
    finally:
        gateway.terminate()
        heart.cancel()
        await bus.close()
    assert await gateway.wait() == 0


async def answer(bus, http, body, rows):
    """Send `rows` of (offset, text, extras) for the first choice, with a late and repeated verdict."""

    async def one():
        return 1

    response = asyncio.create_task(http.post(CHAT, json=body))
    deliveries = bus.puller(REQUESTS).deliveries(one)
    delivery = await anext(deliveries)
    await delivery.ack()
    await deliveries.aclose()
    rid, route = delivery.message.rid, delivery.message.route
    for offset, text, extras in rows:
        row = {"rids": sample_id(rid, 0), "routes": route, "attempts": 1, "offsets": offset, "extras": extras}
        row |= {"token_ids": [1] * len(text), "texts": text, "reasonings": "", "reasoning_tokens": 0}
        await bus.send(BatchStrOutput(**{name: [value] for name, value in row.items()}))
        await bus.send(TokenizerVerdict(rid=rid, route=route, prompts=[PromptInfo(num_tokens=1)]))
    return rid, await response


async def test_a_gap_is_an_error_event_after_the_good_text_and_aborts_the_request(stand):
    bus, http = stand
    rows = [(0, "a", None), (0, "a", None), (1, "b", None), (3, "d", None)]
    rid, response = await answer(bus, http, chat(stream=True, n=2), rows)
    *parts, error, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert "".join(json.loads(part)["choices"][0]["delta"].get("content", "") for part in parts) == "ab"
    assert (json.loads(error)["error"]["code"], done) == ("stream_gap", "[DONE]")
    _, abort = await anext(aiter(await bus.follow(SAMPLED, partition_of(rid, PARTITIONS), after=0)))
    assert abort.rids == [sample_id(rid, 0), sample_id(rid, 1)]


async def test_a_failed_choice_fails_a_whole_reply_with_its_status(stand):
    _, response = await answer(*stand, chat(n=2), [(0, "a", None), (1, "", CRASH)])
    assert (response.status_code, response.json()["error"]["message"]) == (500, "The executor failed.")


async def test_health_names_the_stages_that_are_silent(stand):
    response = await stand[1].get("/health")
    assert response.status_code == 503
    assert response.json()["problems"] == dict.fromkeys(
        ("executor", "output-processor", "detokenizer"), "silent"
    )
