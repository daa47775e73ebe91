"""With the smallest retention, requests outlast the logs, and waiting costs background work nothing."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.e2e.storage.harness import Stream, command, kill, kill_everything, on_bus, restart
from tests.support.servers import UNHURRIED, Server, wait_until
from tokenbus.infra.bus import JOBS, REQUESTS
from tokenbus.infra.bus.archive import find_shelved
from tokenbus.infra.bus.reads import first_after, stream_info
from tokenbus.infra.bus.streams import CHECKPOINTS, CONTROL, LOGS, ONGOING, ORDERS, TEXT, TRANSCRIPTS
from tokenbus.schemas.codec import encode
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.outputs import BatchStrOutput

SAMPLED_TO_THE_END = {"temperature": 1, "seed": 7, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny):
    with Server(*tiny, "--retention-bytes", "256M", "--resume-grace", "600", env=UNHURRIED) as running:
        yield running


def turn_the_logs(server, times, *others):
    """Fill every log that many times over, under a key that no stage reads."""

    async def fill(bus, log):
        limit = (await stream_info(bus, log)).config.max_bytes
        filler, padding = BatchStrOutput(), "-" * 2**15
        filler.append("0" * 28, "filler", 0, 0, [], None, text=padding)
        payload = encode(StopReq(rids=[padding]) if log is CONTROL else filler)
        for _ in range(8 * times):
            for _ in range(limit // 8 // len(padding) + 1):
                await bus.link.js.publish(bus.streams.subject(log, "filler"), payload, timeout=30)
            await asyncio.sleep(0.2)

    async def work(bus):
        ends = {log: await bus.end_of(log) for log in (*LOGS, *others) if log is not ORDERS}
        await asyncio.gather(*(fill(bus, log) for log in ends))
        assert all([(await stream_info(bus, log)).state.first_seq > end for log, end in ends.items()])

    on_bus(server, work)


def pause(server):
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()


def go_on(server):
    server.http.post("/continue_generation").raise_for_status()


def holds_nothing_unfinished(server):
    async def work(bus):
        return not any([await first_after(bus, stream, 0) for stream in (ONGOING, CHECKPOINTS, JOBS)])

    return on_bus(server, work)


def test_streams_outlive_four_turns_of_every_log_and_are_taken_over_and_resumed(server):
    body = SAMPLED_TO_THE_END | {"prompt": "Once upon a time", "max_tokens": 30_000}
    resumable, plain = (
        Stream(server, body | {"resumable": True}),
        Stream(server, body | {"request_id": "mine"}),
    )
    resumable.has(20).leave()
    plain.has(20)
    statuses = []
    with ThreadPoolExecutor(1) as pool:
        turning = pool.submit(turn_the_logs, server, 4)
        while not wait([turning], timeout=0.25).done:
            statuses.append(
                server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2}).status_code
            )
        turning.result()
    assert set(statuses) == {200}

    kill(server, "executor")
    plain.has(taken_over_at := len(plain.token_ids) + 200)
    server.http.post("/abort_request", json={"rid": "mine"}).raise_for_status()
    assert plain.ended().finish == "abort"
    kill(server, "gateway")
    wait_until(lambda: server.http.get("/health").status_code == 200)
    resumed = Stream(server, resumes=resumable).has(taken_over_at)
    server.http.delete(f"/v1/streams/{resumed.id}").raise_for_status()
    assert (resumed.ended().finish, resumed.error) == ("abort", None)

    calm = Stream(
        server, body | {"max_tokens": max(len(plain.token_ids), len(resumed.token_ids)) + 8}
    ).ended()
    for stream in (plain, resumed):
        assert stream.token_ids == calm.token_ids[: len(stream.token_ids)]
        assert calm.text.startswith(stream.text.rstrip("\ufffd"))
    wait_until(lambda: holds_nothing_unfinished(server))


def test_background_results_outlast_the_logs_and_their_gateway(server):
    chat = SAMPLED_TO_THE_END | {"prompt": "Tell me", "max_tokens": 40, "logprobs": 2, "n": 2}
    asked = {"input": "Tell me " + "more " * 50, "max_output_tokens": 30, "seed": 3}
    calm_chat = server.http.post("/v1/completions", json=chat).json()["choices"]
    calm_answer = server.client.responses.retrieve(server.http.post("/v1/responses", json=asked).json()["id"])

    pause(server)
    chat_id = server.http.post("/v1/completions", json=chat | {"background": True}).json()["id"]
    response_id = server.http.post("/v1/responses", json=asked | {"background": True}).json()["id"]
    kill(server, "gateway")
    turn_the_logs(server, 2)  # while they wait
    go_on(server)
    wait_until(lambda: holds_nothing_unfinished(server))
    turn_the_logs(server, 2)  # and after they have ended, unseen by any gateway

    choices = server.http.get(f"/v1/streams/{chat_id}", params={"stream": "false"}).json()["choices"]
    assert [(one["text"], one["logprobs"]["tokens"]) for one in choices] == [
        (one["text"], one["logprobs"]["tokens"]) for one in calm_chat
    ]
    answer = server.client.responses.retrieve(response_id)
    assert (answer.status, answer.output_text) == (calm_answer.status, calm_answer.output_text)
    assert server.client.responses.input_items.list(response_id).data[0].content[0].text == asked["input"]
    traced = json.loads(command(server, "trace", chat_id, "--json").stdout)
    assert [sample["text"] for sample in traced["samples"]] == [one["text"] for one in calm_chat]
    assert traced["discarded"] == ["sampled", "tokens"]


def test_a_stream_that_ends_without_its_client_can_be_resumed_for_its_grace(server):
    def shelf_of(stream):
        return on_bus(server, lambda bus: find_shelved(bus, stream.id[-24:])).shelf

    body = SAMPLED_TO_THE_END | {"prompt": "Tell me", "max_tokens": 300, "resumable": True}
    left = Stream(server, body).has(1).leave()
    read = Stream(server, body).ended()
    wait_until(lambda: shelf_of(read) is TRANSCRIPTS)
    turn_the_logs(server, 2, TRANSCRIPTS)
    assert server.http.get(f"/v1/streams/{read.id}").status_code == 404
    resumed = Stream(server, resumes=left).ended()
    assert (resumed.error, resumed.token_ids, resumed.text) == (None, read.token_ids, read.text)
    command(server, "purge", left.id)


def test_what_the_broker_loses_is_run_again_or_ends_in_an_error(server):
    body = SAMPLED_TO_THE_END | {"prompt": "Tell me", "max_tokens": 20}
    calm = server.http.post("/v1/completions", json=body).json()["choices"]
    pause(server)
    again, lost = (
        server.http.post("/v1/completions", json=body | {"background": True}).json()["id"] for _ in "ab"
    )

    async def lose_the_latest_writes(bus):
        for queue in (REQUESTS, JOBS):
            await bus.link.js.purge_stream(bus.streams.stream(queue))
        request = bus.streams.subject(CHECKPOINTS, f"{lost[-24:]}-request")
        await bus.link.js.purge_stream(bus.streams.stream(CHECKPOINTS), subject=request)
        await bus.link.js.purge_stream(bus.streams.stream(TEXT))

    on_bus(server, lose_the_latest_writes)
    kill_everything(server)
    restart(server)
    go_on(server)
    assert server.http.get(f"/v1/streams/{again}", params={"stream": "false"}).json()["choices"] == calm
    failed = server.http.get(f"/v1/streams/{lost}", params={"stream": "false"})
    assert (failed.status_code, failed.json()["error"]["code"]) == (500, "request_lost")


def test_background_work_waits_past_the_timeout_and_the_retention(tiny):
    with Server(*tiny, "--request-timeout", "3", "--retention-seconds", "6", env=UNHURRIED) as server:
        body = SAMPLED_TO_THE_END | {"prompt": "Tell me", "max_tokens": 4, "background": True}
        pause(server)
        waiting = [
            server.http.post("/v1/completions", json=body | {"seed": seed}).json()["id"] for seed in range(30)
        ]
        timed_out = server.http.post("/v1/completions", json=body | {"background": False})
        assert timed_out.status_code == 504
        wait_until(lambda: on_bus(server, lambda bus: first_after(bus, TEXT, 0)) is None)
        go_on(server)
        for name in waiting:
            reply = server.http.get(f"/v1/streams/{name}", params={"stream": "false"})
            assert (reply.status_code, reply.json()["usage"]["completion_tokens"]) == (200, 4)

        endless = server.http.post("/v1/completions", json=body | {"max_tokens": 30_000}).json()["id"]
        assert server.http.get(f"/v1/streams/{endless}", params={"stream": "false"}).status_code == 504
