"""Requests that the gateway's tests share, and a strict client that joins a stream by itself."""

import json
import socket
from contextlib import contextmanager

import pytest

from tests.support.servers import APPLE, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = {"role": "user", "content": "Hi"}
PHRASE = " Time is up.\n"
PHRASE_TOKENS = 8

GREEDY = {"temperature": 0, "max_tokens": 20}
APPLES = GREEDY | {"logit_bias": {str(APPLE): 100}}
"""Every free token is " apple"."""


def chat(**fields):
    return APPLES | {"messages": [USER]} | fields


def completion(**fields):
    return APPLES | {"prompt": "Hi"} | fields


def thinking(budget, prefill="<think>", history=(USER,), **fields):
    """A chat that starts inside a thinking block, and keeps no room to answer."""
    messages = [*history, {"role": "assistant", "content": prefill}]
    opened = {"continue_final_message": True, "add_generation_prompt": False, "thinking_token_budget": budget}
    return chat(messages=messages) | opened | {"min_answer_tokens": 0} | fields


def path_of(body):
    return CHAT if "messages" in body else COMPLETIONS


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def whole(server, body):
    response = server.http.post(path_of(body), json=body)
    assert response.status_code == 200, response.text
    return strict_json(response.text)


def first(server, body):
    return whole(server, body)["choices"][0]


def chunks(server, body):
    """The data events before the one [DONE]."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}} | body
    response = server.http.post(path_of(body), json=streamed)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith(("data: {", ":")) and len(event.splitlines()) == 1 for event in events)
    return [strict_json(event.removeprefix("data: ")) for event in events if not event.startswith(":")]


def same(server, body):
    """The whole reply, after checking that the stream adds up to it."""
    reply, (*parts, last) = whole(server, body), chunks(server, body)
    choices = {}
    for part in parts:
        (choice,) = part["choices"]
        index = choice.pop("index")
        assert not choices.get(index, {}).get("finish_reason"), "a chunk follows its choice's finish"
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
        choices[index] = _add(choices.get(index), choice)
    streamed = [choice | {"index": index} for index, choice in sorted(choices.items())]
    assert _comparable(streamed, pytest.approx) == _comparable(reply["choices"])
    assert last["choices"] == []
    uncached = {"prompt_tokens_details": None}
    assert last["usage"] | uncached == reply["usage"] | uncached
    return reply


def _add(old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict):
        return {key: _add(old.get(key), new.get(key)) for key in old | new}
    return old + new


def _comparable(value, approx=None):
    """Without null fields. Logprobs on the CPU depend a little on the batch and the cache."""
    if isinstance(value, dict):
        return {key: _comparable(item, approx) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_comparable(item, approx) for item in value]
    return approx(value, abs=1e-2) if approx and isinstance(value, float) else value


def said(reply, index=0):
    """A chat choice's reasoning, content and how thinking ended."""
    choice = reply["choices"][index]
    message = choice["message"]
    assert message["reasoning"] == message["reasoning_content"]
    return message["reasoning"], message["content"], choice["reasoning_end"]


def reasoning_tokens(reply):
    return reply["usage"]["completion_tokens_details"]["reasoning_tokens"]


def refused(server, body, status=400, path=None):
    """The error of a request that must get no event stream, although it asks for one."""
    response = server.http.post(path or path_of(body), content=json.dumps({"stream": True} | body))
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    return response.json()["error"]


@contextmanager
def connection(server, body):
    """Send a request, and hang up at the end of the block. Yields the response's lines."""
    data = json.dumps(body)
    key = server.http.headers.get("authorization", "")
    head = f"POST {path_of(body)} HTTP/1.1\r\nhost: localhost\r\nauthorization: {key}\r\n"
    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as link,
        link.makefile("rb") as lines,
    ):
        link.sendall(f"{head}content-length: {len(data)}\r\n\r\n{data}".encode())
        yield lines


def wait_until_idle(server):
    levels = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "table_size")

    def idle():
        metrics = server.metrics()
        return not any(metrics[name] for name in levels) and metrics

    return wait_until(idle)
