"""Streams of /generate: cumulative and incremental, unbroken and resumed."""

from itertools import pairwise

import pytest

from tests.gateway.api.sglang.native import GREEDY, STORY, body_of, generate, stream, streaming
from tests.gateway.calls import wait_until_idle
from tests.gateway.stand import events_of

SAMPLING = GREEDY | {"temperature": 1, "sampling_seed": 3, "max_new_tokens": 40}
LOGPROBS = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1, "token_ids_logprob": [9]}


def content(reply):
    """Its text, ids and logprobs."""
    lists = {name: value for name, value in reply["meta_info"].items() if name.endswith("_logprobs")}
    return {"text": reply["text"], "output_ids": reply["output_ids"], **lists}


def rounded(value):
    if isinstance(value, dict | list):
        return [rounded(item) for item in (value.values() if isinstance(value, dict) else value)]
    return round(value, 3) if isinstance(value, float) else value


def check(events, replies, incremental):
    """Each sample's events grow into its whole reply, and only the last has the finish."""
    for index, reply in enumerate(replies):
        own, so_far = [event for event in events if event["index"] == index], None
        for event in own:
            new = content(event)
            added = [name for name in new if incremental and so_far and not name.startswith("input_")]
            so_far = new | {name: so_far[name] + new[name] for name in added}
            assert reply["text"].startswith(so_far["text"])
            assert so_far["output_ids"] == reply["output_ids"][: event["meta_info"]["completion_tokens"]]
            assert event["meta_info"]["output_token_logprobs_length"] == len(so_far["output_token_logprobs"])
        assert rounded(so_far) == rounded(content(reply))
        assert all(
            one["meta_info"]["completion_tokens"] < two["meta_info"]["completion_tokens"]
            for one, two in pairwise(own[:-1])
        )
        reasons = [event["meta_info"]["finish_reason"] for event in own]
        assert reasons == [None] * (len(own) - 1) + [reply["meta_info"]["finish_reason"]]


@pytest.fixture(params=[False, True], ids=["cumulative", "incremental"])
def gateways(request, tiny, incremental):
    """One that streams in that way, one that does not, and whether the way is incremental."""
    return (incremental, tiny, True) if request.param else (tiny, incremental, False)


def test_a_stream_adds_up_to_the_whole_reply(gateways):
    gateway, _, is_incremental = gateways
    request = ["One", "Two"], SAMPLING | {"n": 2}
    check(stream(gateway, *request, **LOGPROBS), generate(gateway, *request, **LOGPROBS), is_incremental)
    assert "index" not in stream(gateway, "One")[0]


def test_no_event_but_the_last_has_fewer_tokens_than_the_interval(incremental):
    *events, last = stream(incremental, "One", GREEDY | {"max_new_tokens": 60, "stream_interval": 7})
    assert min(len(event["output_ids"]) for event in events) >= 7
    assert sum(len(event["output_ids"]) for event in (*events, last)) == 60


def test_it_resumes_after_any_event_on_a_gateway_that_streams_in_the_other_way(gateways):
    first, other, is_incremental = gateways
    request = ["One", "Two"], [SAMPLING | {"stream_interval": 9}, SAMPLING | {"max_new_tokens": 5}]
    replies = generate(first, *request, **LOGPROBS)
    response = first.http.post("/generate", json=body_of(*request, stream=True, resumable=True, **LOGPROBS))
    events, location = events_of(response.text), response.headers["location"]
    for count in range(len(events)):
        headers = {"last-event-id": events[count - 1][0]} if count else {}
        *joined, done = (
            data for _, data in events[:count] + events_of(other.http.get(location, headers=headers).text)
        )
        assert done == "[DONE]"
        check(joined, replies, is_incremental)
    again = other.http.get(location, params={"stream": "false"}).json()
    assert [rounded(content(reply)) for reply in again] == [rounded(content(reply)) for reply in replies]


def test_a_running_stream_resumes_with_all_of_its_text(tiny, incremental):
    sampling = GREEDY | {"max_new_tokens": 150}
    with streaming(tiny, STORY, sampling, resumable=True, rid="mine") as events:
        last_id, seen = next(events)
    url = f"/v1/streams/{seen['meta_info']['stream_id']}"
    *rest, _ = (
        data for _, data in events_of(incremental.http.get(url, headers={"last-event-id": last_id}).text)
    )
    assert len(rest[0]["output_ids"]) > len(seen["output_ids"])
    assert content(rest[-1]) == content(generate(tiny, STORY, sampling))
    assert (rest[-1]["meta_info"]["id"], rest[-1]["meta_info"]["e2e_latency"] > 0) == ("mine", True)
    wait_until_idle(tiny)


def test_a_background_request_is_answered_whole_unless_its_client_prefers_a_receipt(tiny, incremental):
    reply = generate(tiny, "One", background=True)
    body, prefer = body_of("One", background=True), {"prefer": "respond-async"}
    receipt = tiny.http.post("/generate", json=body, headers=prefer)
    assert receipt.status_code == 202
    later = incremental.http.get(receipt.headers["location"], params={"stream": "false"}).json()
    assert later["output_ids"] == reply["output_ids"] == tiny.greedy(tiny.ids("One"))
    assert later["meta_info"]["id"] == receipt.json()["id"]
