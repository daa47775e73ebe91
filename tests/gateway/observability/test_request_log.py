"""One line for each request, however it ends, and the name that leads to it."""

import asyncio
import json
import logging
import os
import subprocess
import sys

import psutil
import pytest

from tests.gateway.calls import CHAT, COMPLETIONS, chat, completion, connection, thinking, wait_until_idle
from tests.gateway.stand import STOP, arriving
from tests.support.servers import wait_until
from tokenbus.gateway.observability import request_log
from tokenbus.gateway.observability.calls import Exporters
from tokenbus.gateway.observability.request_log import Excerpt, RequestLogEntry
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.requests import ChatPrompt, TextPrompt, TokenPrompt

SECRET = "swordfish"
WRITER = """
import sys
from tests.gateway.observability.test_request_log import entry, request_log
log = request_log.RequestLog(None)
sys.stdin.read()
for _ in range(20):
    log.write(entry(sys.argv[1] * 200_000))
log.close(60)
"""


def entry(name):
    return RequestLogEntry(
        id=name, path="/", outcome="refused", received_time=1, finished_time=2, e2e_latency=1
    )


def test_a_line_agrees_with_the_reply_and_holds_none_of_its_text(skewed):
    response = skewed.http.post(CHAT, json=thinking(2, prefill=f"<think>{SECRET}", n=2, seed=7))
    reply, line = response.json(), skewed.lines.one(id=response.headers["x-request-id"])
    usage = reply["usage"]
    assert (
        line.items()
        >= {
            "id": reply["id"],
            "model": "tiny",
            "path": CHAT,
            "outcome": "completed",
            "seed": "7",
            "choices": 2,
            "prompt_tokens": usage["prompt_tokens"],
            "completion_tokens": usage["completion_tokens"],
            "reasoning_tokens": usage["completion_tokens_details"]["reasoning_tokens"],
            "finish_reasons": {"length": 2},
            "reasoning_ends": {"budget": 2},
        }.items()
    )
    assert sum(line["stages"].values()) == pytest.approx(line["e2e_latency"], abs=1e-5)
    assert SECRET not in json.dumps(line) and "apple" not in json.dumps(line)


@pytest.mark.parametrize(
    ("body", "status", "stages"),
    [
        (completion(temperature=SECRET), 400, []),
        (completion(model=SECRET), 404, []),
        (completion(prompt=" apple" * 9000), 400, ["tokenize"]),
    ],
    ids=["by the gateway", "for its model", "by the tokenizer"],
)
def test_a_refusal_has_one_line_under_the_name_in_its_response(skewed, body, status, stages):
    response = skewed.http.post(COMPLETIONS, json=body)
    skewed.lines.one(id=skewed.http.post(COMPLETIONS, json=completion()).json()["id"])
    line = skewed.lines.one(id=response.headers["x-request-id"])
    assert (line["outcome"], line["error"]["status"], [*line.get("stages", ())]) == (
        "refused",
        status,
        stages,
    )
    assert line["error"].get("param") == response.json()["error"]["param"]
    assert SECRET not in json.dumps(line)


def test_a_client_that_hangs_up_leaves_a_line(skewed):
    with connection(skewed, completion(max_tokens=8000, stream=True, seed=4242)) as received:
        next(line for line in received if line.startswith(b"data:"))
    line = skewed.lines.one(seed="4242")
    assert (line["outcome"], line["finish_reasons"]) == ("aborted", {"abort": 1})
    assert ([*line["stages"]][-1], line["completion_tokens"] > 0) == ("decode", True)
    wait_until_idle(skewed)


def test_a_background_request_is_logged_when_it_ends_and_not_when_it_is_read(skewed):
    name = skewed.http.post(COMPLETIONS, json=completion(background=True)).json()["id"]
    line = skewed.lines.one(id=name)
    assert (line["completion_tokens"], "response_sent_to_client_time" in line) == (20, False)
    skewed.http.get(f"/v1/streams/{name}").raise_for_status()
    skewed.lines.one(id=skewed.http.post(COMPLETIONS, json=completion()).json()["id"])
    assert skewed.lines.all(id=name) == [line]


@pytest.mark.parametrize(
    ("given", "echoed"), [(b"job 7/a", True), (b"x" * 257, False), ("é\x9b2J".encode(), False)], ids=range(3)
)
def test_a_callers_name_is_echoed_if_that_is_safe_and_logged_as_text(skewed, given, echoed):
    response = skewed.http.post(COMPLETIONS, json=completion(), headers={"x-request-id": given})
    name = response.json()["id"]
    assert response.headers.get_list("x-request-id") == [given.decode() if echoed else name]
    assert skewed.lines.one(id=name)["request_id"] == given.decode()[:256]
    assert skewed.lines.path.read_bytes().isascii()


@pytest.mark.anyio
async def test_prompts_are_logged_on_request_and_so_are_calls_turned_away(stand, lines):
    flags = {"log_prompts": True, "max_log_len": 30, "max_concurrent_requests": 1}
    gateway = await stand.gateway(request_log=lines.path, **flags)
    body = chat(messages=[{"role": "user", "content": SECRET * 9}], stream=True)
    request, _ = await stand.begin(gateway, body)
    busy = await gateway.http.post(CHAT, json=body)
    await stand.say(request, (0, 0, "a", STOP))

    error = (await lines.next(id=busy.headers["x-request-id"]))["error"]
    assert error == {"status": 429, "code": "overloaded", "message": busy.json()["error"]["message"][:30]}
    (prompt,) = (await lines.next(outcome="completed"))["prompts"]
    assert prompt == {"messages": [{"role": "user", "content": (SECRET * 2)[:15]}]}
    assert (await gateway.metrics(reason="overloaded"))["requests_refused_total"] == 1
    assert lines.path.stat().st_mode & 0o077 == 0


@pytest.mark.anyio
async def test_the_gateway_that_finishes_a_dead_ones_request_accounts_for_it_once(stand, lines):
    first, second = await asyncio.gather(*(stand.gateway(request_log=lines.path) for _ in range(2)))
    request, response = await stand.begin(first, completion(stream=True, resumable=True))
    await stand.say(request, (0, 0, "ab"))
    _, data = await anext(arriving(response))
    await first.kill()
    readers = asyncio.gather(*(second.resume(data["id"]) for _ in range(2)))
    await second.has("readers", 2)
    await stand.say(request, (0, 2, "c", STOP))
    assert {reply.headers["x-request-id"] for reply in await readers} == {data["id"]}
    line = await lines.next(id=data["id"])
    assert (line["adopted"], line["outcome"], line["completion_tokens"]) == (True, "completed", 3)
    assert (await second.metrics())["request_success_total"] == 1


@pytest.mark.parametrize(
    ("prompt", "kept"),
    [
        (TextPrompt(text="abcd"), [{"text": "abcd"}] * 5),
        (TokenPrompt(token_ids=[*range(99)]), [{"token_ids": [*range(20)]}]),
        (TextPrompt(text=""), [{"text": ""}] * 20),
        (ChatPrompt(messages=[{"k" * 99: 1}]), [{"messages": [{}]}]),
    ],
)
def test_an_excerpt_is_bounded_over_all_prompts(prompt, kept):
    assert Excerpt(20).of([prompt] * 99) == kept


def test_gateways_that_share_a_pipe_do_not_mix_their_lines():
    reading, writing = os.pipe()
    command = [sys.executable, "-c", WRITER]
    writers = [subprocess.Popen([*command, name], stdin=subprocess.PIPE, stdout=writing) for name in "ab"]
    os.close(writing)
    for writer in writers:
        writer.stdin.close()
    with os.fdopen(reading) as pipe:
        first = pipe.read(1)
        wait_until(lambda: all(map(_is_writing, writers)))
        names = [json.loads(line)["id"] for line in (first + pipe.read()).splitlines()]
    assert sorted(names) == ["a" * 200_000] * 20 + ["b" * 200_000] * 20
    assert [writer.wait() for writer in writers] == [0, 0]


def _is_writing(writer):
    process = psutil.Process(writer.pid)
    return process.num_threads() > 1 and process.status() == psutil.STATUS_SLEEPING


def test_a_log_that_nobody_reads_loses_lines_and_says_how_many(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(request_log, "MAX_WAITING_BYTES", 2**20)
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as pipe, caplog.at_level(logging.WARNING):
        log = request_log.RequestLog(path)
        for _ in range(50):
            log.write(entry("a" * 100_000))
        log.close(0)
        os.set_blocking(pipe.fileno(), True)
        assert len([*map(json.loads, pipe)]) == 10
    assert caplog.messages == ["the request log has lost 40 lines: it is read too slowly"]


def test_a_log_that_is_moved_away_is_begun_again(lines):
    log = request_log.RequestLog(lines.path)
    log.write(entry("before"))
    lines.one(id="before")
    lines.path.rename(lines.path.with_suffix(".1"))
    log.write(entry("after"))
    log.close(30)
    assert [line["id"] for line in lines.all()] == ["after"]


def test_flags_that_cannot_be_honoured_are_refused(tmp_path):
    with pytest.raises(StartupError, match=r"Cannot write to --request-log .*: Is a directory"):
        Exporters(Settings(request_log=tmp_path))
    with pytest.raises(StartupError, match="--log-prompts needs"):
        Exporters(Settings(log_prompts=True))
