"""A server with one slot, so that requests queue. It also has a key, and a natural end of two apples."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from tests.gateway.calls import (
    COMPLETIONS,
    USER,
    chat,
    completion,
    connection,
    reasoning_tokens,
    said,
    thinking,
    wait_until_idle,
    whole,
)
from tests.support.servers import APPLE, MODEL, TINY, Server, model_with, wait_until
from tokenbus.infra.bus import SAMPLED, Bus
from tokenbus.infra.bus.reads import message_at
from tokenbus.infra.settings import Settings
from tokenbus.schemas.control import AbortReq

KEY = "open-sesame"
ENDLESS = chat(max_tokens=4000, n=2)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    model = model_with(tmp_path_factory.mktemp("narrow") / "model", **TINY)
    flags = ("--reasoning-start", "<think>", "--reasoning-end", " apple apple", "--max-num-seqs", 1)
    with Server(*model, "--api-key", KEY, "--served-model-name", "org/small", *flags) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server


def next_line(lines, prefix):
    return next(line for line in lines if line.startswith(prefix))


async def steps_after_the_last_abort(server):
    """By the log, since a count that the test took at the hang-up would include its own delays."""
    bus = await Bus.connect(Settings(model="org/small", nats_url=server.nats_url), "test")
    try:
        end = await bus.end_of(SAMPLED)
        for steps in range(end):
            if isinstance(await message_at(bus, SAMPLED, end - steps), AbortReq):
                return steps
        raise AssertionError("nothing was aborted")
    finally:
        await bus.link.nc.close()


def test_nothing_is_forced_after_a_natural_end(narrow):
    reply = whole(narrow, thinking(50, return_token_ids=True))
    assert reply["choices"][0]["token_ids"] == [APPLE] * 20
    assert (said(reply), reasoning_tokens(reply)) == ((None, "", "natural"), 20)


@pytest.mark.parametrize("stream", [True, False])
def test_generation_stops_when_the_client_hangs_up(narrow, stream):
    before = wait_until_idle(narrow)["generation_tokens_total"]
    with connection(narrow, ENDLESS | {"stream": stream}):
        wait_until(lambda: narrow.metrics()["generation_tokens_total"] > before + 2)
    assert wait_until_idle(narrow)["generation_tokens_total"] < before + ENDLESS["max_tokens"]
    assert asyncio.run(steps_after_the_last_abort(narrow)) <= 5


def test_a_queued_stream_gets_comments_and_never_runs_if_its_client_leaves(narrow):
    aborted = narrow.metrics(finished_reason="abort")["request_success_total"]
    with connection(narrow, chat(max_tokens=4000, stream=True)) as running:
        next_line(running, b"data:")
        with connection(narrow, ENDLESS | {"stream": True}) as queued:
            assert next_line(queued, (b":", b"data:")).startswith(b":")
            metrics = narrow.metrics()
            assert (metrics["num_requests_running"], metrics["num_requests_waiting"] > 0) == (1, True)
        wait_until(lambda: narrow.metrics(stage="gateway", table="requests")["table_size"] == 1)
        at_hang_up = narrow.metrics()["generation_tokens_total"]
    assert wait_until_idle(narrow)["generation_tokens_total"] < at_hang_up + 100
    assert narrow.metrics(finished_reason="abort")["request_success_total"] == aborted + 3


def test_more_streams_than_slots_under_one_request_id_each_get_their_own_output(narrow):
    def stream(token):
        body = completion(logit_bias={str(token): 100}, max_tokens=3, stream=True, return_token_ids=True)
        text = narrow.http.post(COMPLETIONS, json=body, headers={"x-request-id": "one"}).text
        events = [json.loads(line[6:]) for line in text.split("\n\n") if line.startswith("data: {")]
        return [token for event in events for token in event["choices"][0]["token_ids"]]

    tokens = range(1000, 1012)
    with ThreadPoolExecutor(len(tokens)) as pool:
        assert list(pool.map(stream, tokens)) == [[token] * 3 for token in tokens]
    wait_until_idle(narrow)


@pytest.mark.parametrize("header", [None, f"Bearer {KEY}x", f"Basic {KEY}", "Bearer", "Bearer clé".encode()])
def test_every_route_but_health_needs_the_key(narrow, header):
    headers = {} if header is None else {"authorization": header}
    with httpx.Client(base_url=narrow.url, headers=headers, trust_env=False) as stranger:
        assert stranger.get("/health").status_code == 200
        for path in ("/metrics", "/v1/models", "/tokenize", COMPLETIONS, "/v1/streams/x/end_thinking", "/x"):
            response = stranger.post(path, json=completion())
            assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_the_sdk_uses_the_key_and_the_served_name(narrow):
    with pytest.raises(openai.AuthenticationError):
        narrow.client.models.list()
    client = narrow.client.with_options(api_key=KEY)
    assert client.models.retrieve("org/small").root == narrow.command[narrow.command.index("--model") + 1]
    assert (
        client.chat.completions.create(model="org/small", messages=[USER], max_tokens=1).model == "org/small"
    )
    with pytest.raises(openai.NotFoundError, match="org/small"):
        client.chat.completions.create(model=MODEL, messages=[USER])
