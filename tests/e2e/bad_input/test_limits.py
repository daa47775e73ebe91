"""What is at a limit passes, and one more gets a 4xx in its dialect's form."""

import asyncio
import json
import re
import socket
from pathlib import Path

import pytest

from tests.e2e.bad_input.front import PASSED
from tests.e2e.bad_input.tiny import HELLO, assert_unharmed
from tests.support.servers import eventually
from tokenbus.gateway import limits
from tokenbus.gateway.http import uploads
from tokenbus.schemas.params import MAX_GRAMMAR_LENGTH
from tokenbus.stages.tokenizer.validation import MAX_PROMPT_LOGPROBS, MAX_RETURNED_TOKENS

pytestmark = pytest.mark.anyio

CHAT, TEXT, NATIVE = "/v1/chat/completions", "/v1/completions", "/generate"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
USER = {"role": "user", "content": "a"}
LEAST = {
    CHAT: {"messages": [USER]},
    MESSAGES: {"messages": [USER], "max_tokens": 1},
    RESPONSES: {"input": "a", "store": False},
    TEXT: {"prompt": "a"},
    NATIVE: {"text": "a"},
}


def sampling(paths, build):
    """The same field in each dialect. SGLang has it among its `sampling_params`."""
    return [*((path, build) for path in paths), (NATIVE, lambda n: {"sampling_params": build(n)})]


def function(index):
    return {"type": "function", "name": f"f{index}"}


def results(count):
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    blocks = [{"type": "tool_result", "tool_use_id": "a"}] * (count - 1)
    return {"messages": [{"role": "assistant", "content": [call]}, {"role": "user", "content": blocks}]}


def nested(depth):
    return [nested(depth - 1)] if depth > 1 else []


CHATS = (CHAT, MESSAGES, RESPONSES)
CASES = {
    "messages": (
        limits.MAX_MESSAGES,
        *((path, lambda n: {"messages": [USER] * n}) for path in (CHAT, MESSAGES, "/tokenize")),
        (MESSAGES, results),
        (RESPONSES, lambda n: {"input": [USER] * n}),
    ),
    "tools": (
        limits.MAX_TOOLS,
        (CHAT, lambda n: {"tools": [{"function": function(i)} for i in range(n)]}),
        (MESSAGES, lambda n: {"tools": [{"name": f"f{i}", "input_schema": {}} for i in range(n)]}),
        (RESPONSES, lambda n: {"tools": [*map(function, range(n))]}),
        (
            RESPONSES,
            lambda n: {
                "tools": [
                    function(0),
                    {"type": "namespace", "name": "a", "tools": [*map(function, range(1, n))]},
                ]
            },
        ),
    ),
    "prompts": (
        limits.MAX_PROMPTS,
        (TEXT, lambda n: {"prompt": [[1]] * n}),
        *((path, lambda n: {"text": ["a"] * n}) for path in (NATIVE, "/encode", "/classify")),
        *((path, lambda n: {"input": ["a"] * n}) for path in ("/v1/embeddings", "/v1/classify")),
        *((path, lambda n: {"query": "a", "documents": ["a"] * n}) for path in ("/rerank", "/v1/rerank")),
        ("/score", lambda n: {"text_1": "a", "text_2": ["a"] * n}),
        ("/v1/score", lambda n: {"query": "a", "items": ["a"] * n, "label_token_ids": [1]}),
    ),
    "n": (limits.MAX_CHOICES, *sampling([CHAT, TEXT], lambda n: {"n": n})),
    "samples": (
        limits.MAX_SAMPLES,
        (TEXT, lambda n: {"prompt": ["a"] * 16, "n": -(-n // 16)}),
        (NATIVE, lambda n: {"text": ["a"] * 16, "sampling_params": {"n": -(-n // 16)}}),
    ),
    "resumable": (limits.MAX_RESUMABLE_SAMPLES, (CHAT, lambda n: {"n": n, "resumable": True})),
    "stops": (
        limits.MAX_STOPS,
        *sampling([*CHATS, TEXT], lambda n: {"stop": ["a"] * n}),
        (MESSAGES, lambda n: {"stop_sequences": ["a"] * n}),
    ),
    "stop length": (limits.MAX_STOP_LENGTH, *sampling([*CHATS, TEXT], lambda n: {"stop": "é" * n})),
    "stop ids": (limits.MAX_STOP_TOKEN_IDS, *sampling([*CHATS, TEXT], lambda n: {"stop_token_ids": [1] * n})),
    "biases": (
        limits.MAX_BIASED_TOKENS,
        *sampling([*CHATS, TEXT], lambda n: {"logit_bias": dict.fromkeys(map(str, range(n)), 1)}),
    ),
    "logprobs": (
        limits.MAX_TOP_LOGPROBS,
        (CHAT, lambda n: {"logprobs": True, "top_logprobs": n}),
        (TEXT, lambda n: {"logprobs": n}),
        (TEXT, lambda n: {"prompt_logprobs": n}),
        (RESPONSES, lambda n: {"top_logprobs": n}),
        (NATIVE, lambda n: {"return_logprob": True, "top_logprobs_num": n}),
    ),
    "chosen logprobs": (
        limits.MAX_CHOSEN_LOGPROBS,
        (NATIVE, lambda n: {"return_logprob": True, "token_ids_logprob": [1] * n}),
        ("/v1/score", lambda n: {"query": "a", "items": "a", "label_token_ids": [1] * n}),
    ),
    "schema": (
        MAX_GRAMMAR_LENGTH,
        *sampling([*CHATS, TEXT], lambda n: {"json_schema": "{}".ljust(n)}),
        (MESSAGES, lambda n: {"output_format": {"type": "json_schema", "schema": {"": "a" * (n - 7)}}}),
        (RESPONSES, lambda n: {"text": {"format": {"type": "json_schema", "schema": {"": "a" * (n - 7)}}}}),
    ),
    "names": (
        limits.MAX_NAME_LENGTH,
        *((path, lambda n: {"rid": "a" * n}) for path in LEAST),
        ("/encode", lambda n: {"text": "a", "rid": "a" * n}),
        (TEXT, lambda n: {"request_id": "a" * n}),
        ("/v1/embeddings", lambda n: {"input": "a", "request_id": "a" * n}),
        (RESPONSES, lambda n: {"tools": [{"type": "namespace", "name": "a" * n, "tools": [function(0)]}]}),
    ),
    "depth": (limits.MAX_DEPTH, *((path, lambda n: {"unknown": nested(n - 1)}) for path in LEAST)),
}


def message_of(response):
    """The error's message, which must be in the form of the route's dialect."""
    path, body = response.request.url.path, response.json()
    if path.startswith(MESSAGES):
        assert (body["type"], body["error"].keys()) == ("error", {"type", "message"})
    else:
        assert body["error"].keys() == {"message", "type", "param", "code"}
    if path in (NATIVE, "/encode", "/v1/rerank", "/abort_request", "/load_lora_adapter"):
        assert body["error"]["code"] == response.status_code
    return body["error"]["message"]


@pytest.mark.parametrize("name", CASES)
async def test_a_limit_holds_exactly_in_every_dialect(front, name):
    limit, *cases = CASES[name]
    for path, build in cases:
        at, past = [await front.post(path, json=LEAST.get(path, {}) | build(n)) for n in (limit, limit + 1)]
        assert (path, at.status_code, past.status_code) == (path, PASSED, 400)
        assert str(limit) in message_of(past).replace(",", "")


def test_the_manual_states_each_limit():
    table = Path(__file__).parents[3].joinpath("docs/api.md").read_text().partition("\n## Limits")[2]
    units = {"": 1, " KiB": 2**10, " MiB": 2**20}
    stated = {int(n.replace(",", "")) * units[unit] for n, unit in re.findall(r"(\d[\d,]*)( [KM]iB)?", table)}
    values = {value for name, value in vars(limits).items() if name.startswith(("MAX_", "BODY_"))}
    assert values | {MAX_GRAMMAR_LENGTH, MAX_PROMPT_LOGPROBS, MAX_RETURNED_TOKENS} <= stated


async def test_every_route_that_reads_a_body_refuses_one_that_is_too_large_or_deep(front):
    paths = [route.path for route in front.app.routes if "POST" in route.methods and "{" not in route.path]
    paths.remove("/v1/files")  # It streams a form into the store, whose room is its limit.
    announced = {"content-length": str(limits.MAX_BODY_BYTES + 1)}
    for path in paths:
        large = await front.post(path, content=b"{}", headers=announced)
        deep = await front.post(path, content=b"[" * 10_000)
        assert (path, large.status_code, deep.status_code) == (path, 413, 400)
        assert "32 MiB" in message_of(large) and "128 levels" in message_of(deep)


@pytest.mark.parametrize(
    ("item", "limit", "words"),
    [(b"0,", limits.MAX_VALUES, "keys and values"), (b"[],", limits.MAX_CONTAINERS, "arrays and objects")],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
async def test_a_body_that_would_swell_is_refused_and_the_same_in_a_string_is_not(
    front, item, limit, words, encoding
):
    def post(body):
        return front.post(TEXT, content=(body % (item * limit)).decode().encode(encoding))

    refused = await post(b'{"prompt": "a", "unknown": [%b0]}')
    assert refused.status_code == 413 and words in message_of(refused)
    passed = await post(b'{"prompt": "a", "unknown": "\\\\\\"%b\\\\"}')
    assert passed.status_code == PASSED


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["a"] * 2048, "regex": "a" * 2**16},
        {"prompt": ["a"] * 4, "n": 1024, "stop": [str(index) * 500 for index in range(64)]},
    ],
)
async def test_options_are_counted_as_often_as_the_bus_would_repeat_them(front, fields):
    response = await front.post(TEXT, json=fields)
    assert response.status_code == 413 and "options of all prompts" in message_of(response)


async def test_large_bodies_take_turns_while_small_ones_pass(front, monkeypatch):
    monkeypatch.setattr(uploads, "BODY_ROOM_BYTES", 2**21)
    taken, piece = [], b" " * 2**19

    async def body():
        for _ in range(3):
            yield piece
            taken.append(piece)
        yield json.dumps(LEAST[TEXT]).encode()

    front.answering.clear()
    calls = [asyncio.create_task(front.post(TEXT, content=body())) for _ in range(8)]
    await eventually(lambda: front.pipeline.dispatcher.tables()["requests"])
    assert (await front.post(TEXT, json={})).status_code == 400
    assert len(taken) == 3  # All of the first body. The room has no place for a piece of another.
    front.answering.set()
    assert [response.status_code for response in await asyncio.gather(*calls)] == [PASSED] * 8


async def test_an_upload_that_stalls_is_ended_and_frees_its_room(front, monkeypatch):
    monkeypatch.setattr(uploads, "BODY_ROOM_BYTES", 2**20)
    monkeypatch.setattr(uploads, "MAX_UPLOAD_SECONDS", 0.2)

    async def stalling():
        yield b" " * 2**20
        await asyncio.Future()

    behind = json.dumps(LEAST[TEXT]).ljust(2**20)
    responses = await asyncio.gather(
        *(front.post(TEXT, content=one) for one in (stalling(), stalling(), behind))
    )
    assert [response.status_code for response in responses] == [408, 408, PASSED]


def test_a_chunked_body_may_reach_the_limit_and_no_more(tiny):
    padding = [b" " * 2**20] * 31 + [json.dumps(HELLO).encode().ljust(2**20)]
    assert tiny.http.post(CHAT, content=iter(padding)).status_code == 200
    assert tiny.http.post(CHAT, content=iter([*padding, b" "])).status_code == 413


@pytest.mark.parametrize("start", [b"GET /", b"GET /health HTTP/1.1\r\nx: "])
def test_a_head_without_end_is_refused(tiny, start):
    with socket.create_connection(("127.0.0.1", tiny.port), timeout=30) as connection:
        connection.sendall(start.ljust(limits.MAX_HEAD_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 431"
    assert_unharmed(tiny)
