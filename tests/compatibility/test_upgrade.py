"""This code starts on the data folder that each release left, and carries on for that release's clients."""

import json
from collections import defaultdict
from contextlib import chdir

import httpx
import pytest

from tests.cli.replay.commands import answer
from tests.fixtures.formats import losses
from tests.fixtures.make import ARCHIVE, HERE
from tests.fixtures.server import FLAGS, events_of, report, unpack
from tests.support.servers import Server, gateway, wait_until


@pytest.fixture(
    scope="module", params=sorted({ARCHIVE, *HERE.glob("server-*.tar.xz")}), ids=lambda path: path.name
)
def known(request, tmp_path_factory):
    """What its clients knew. The tests run in the unpacked archive."""
    assert request.param.exists(), "Each release leaves an archive. Run: python -m tests.fixtures.make"
    folder = unpack(request.param, tmp_path_factory.mktemp("release"))
    with chdir(folder):
        known = json.loads((folder / "known.json").read_bytes())
        yield known | {"reports_now": {command: report(command) for command in known["reports"]}}


@pytest.fixture(scope="module")
def upgraded(known):
    with Server(*FLAGS, data_dir="data") as server:
        yield server


def by_choice(chunks):
    """What OpenAI's chunks add up to, since they may be divided differently on each read."""
    sums = defaultdict(list)
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        logprobs = (choice.get("logprobs") or {}).get("content")
        parts = choice.get("delta", {}) | {"text": choice.get("text"), "logprobs": logprobs}
        for name, part in (parts | {"finish": choice["finish_reason"]}).items():
            if part:
                sums[f"{choice['index']} {name}"] += part
    return dict(sums)


def untimed(event):
    """Some of its times are those of the reading."""
    kept = {name: value for name, value in event["meta_info"].items() if not isinstance(value, float)}
    return event | {"meta_info": kept}


def test_the_commands_report_the_same(known):
    assert losses(known["reports"], known["reports_now"]) == []


def test_the_recording_replays(known):
    assert losses(known["reports"]["replay chat"][0], answer("replay", "recording.json")) == []


def test_each_stream_resumes_from_an_old_event_id(known, upgraded):
    for path, stream in known["streams"].items():
        reply = upgraded.http.get(stream["location"], headers={"last-event-id": stream["last_event_id"]})
        before, now = stream["rest"], [data for _, data in events_of(reply)]
        if path.endswith("completions"):
            before, now = by_choice(before), by_choice(now)
            assert before.keys() == now.keys()
        elif path == "/generate":  # each event holds all so far
            before, now = untimed(before[-1]), now[-1]
        assert before and losses(before, now, path) == []


def test_stored_responses_are_as_they_were(known, upgraded):
    for path, reply in known["responses"].items():
        assert losses(reply, upgraded.http.get(path).json(), path) == []
    assert "has been deleted" in upgraded.http.get(f"/v1/responses/{known['deleted_response']}").text


def test_the_pause_holds_and_then_all_work_goes_on(known, upgraded):
    def post(path, **body):
        return upgraded.http.post(path, json=body).raise_for_status().json()

    wait_until(lambda: upgraded.metrics()["generation_paused"], timeout=10)
    assert upgraded.metrics()["generation_tokens_total"] == 0
    post("/continue_generation")

    tokens = 0
    for response_id, text in known["unfinished"].items():
        reply = upgraded.http.get(f"/v1/streams/{response_id}?stream=false").raise_for_status().json()
        assert reply["choices"][0]["message"]["content"] == text
        tokens += reply["usage"]["completion_tokens"]
    assert upgraded.metrics()["generation_tokens_total"] < tokens, "it began again"

    turn = known["turn"]
    params = {"session_params": {"id": "diary", "rid": turn["id"]}, "sampling_params": {"max_new_tokens": 1}}
    length = turn["prompt_tokens"] + turn["completion_tokens"]
    assert post("/generate", text="!", **params)["meta_info"]["prompt_tokens"] == length + 1

    chained = post(
        "/v1/responses", input="More.", previous_response_id=known["latest_response"], max_output_tokens=1
    )
    earlier = known["responses"][f"/v1/responses/{known['latest_response']}"]
    assert chained["usage"]["input_tokens"] > earlier["usage"]["input_tokens"]

    assert post("/v1/completions", model="pirate", prompt="a", max_tokens=1)["model"] == "pirate"
    assert upgraded.metrics(event="garbage")["bus_messages_total"] == 0
    assert "Traceback" not in upgraded.log


def test_what_was_stored_before_keys_were_told_apart_is_open_to_each_key(known, upgraded):
    turn = {"id": "diary", "rid": known["turn"]["id"]}
    body = {"text": "!", "session_params": turn, "sampling_params": {"max_new_tokens": 1}}
    upgraded.http.post("/continue_generation").raise_for_status()
    with gateway(upgraded, api_key="first\nsecond") as url:
        for key in ("first", "second"):
            with httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=60) as http:
                for path, reply in known["responses"].items():
                    assert losses(reply, http.get(path).json(), path) == []
                info = http.post("/generate", json=body).raise_for_status().json()["meta_info"]
                assert info["prompt_tokens"] > known["turn"]["prompt_tokens"]
