"""Sessions. The reference is given the ids that a turn should have been joined from."""

import os
import signal
import time

import pytest

from tests.gateway.api.sglang.native import (
    BLOCK,
    GREEDY,
    MAX_SESSIONS,
    STORY,
    body_of,
    generate,
    last_of,
    refused,
    stream,
    streaming,
)
from tests.gateway.calls import wait_until_idle
from tests.support.servers import own_bus, wait_until
from tokenbus.gateway.api.sglang import session_store as store
from tokenbus.infra.bus.reads import stream_info
from tokenbus.infra.bus.streams import TABLES
from tokenbus.schemas.conversations import TurnRecord


class Session:
    def __init__(self, server, **fields):
        self.server = server
        self.id = (
            server.http.post("/open_session", json={"capacity_of_str_len": 1000} | fields)
            .raise_for_status()
            .json()
        )

    def params(self, rid=None, **params):
        return {"session_params": {"id": self.id, "rid": rid} | params}

    def turn(self, prompt, after=None, on=None, name=None, **params):
        return generate(on or self.server, prompt, rid=name, **self.params(after, **params))

    def refusal(self, after=None, **params):
        return refused(self.server, body_of("x", **self.params(after, **params)))["message"]

    def close(self):
        return self.server.http.post("/close_session", json={"session_id": self.id})


@pytest.fixture
def opened(tiny):
    """Opens sessions, and closes them after the test."""
    sessions = []

    def open_one(**fields):
        sessions.append(Session(tiny, **fields))
        return sessions[-1]

    yield open_one
    for session in sessions:
        session.close()
    wait_until_idle(tiny)


@pytest.fixture
def session(opened):
    return opened()


def follows(tiny, reply, ids):
    return (reply["meta_info"]["prompt_tokens"], reply["output_ids"]) == (len(ids), tiny.greedy(ids))


def test_turns_are_joined_as_ids_and_reuse_the_cache_on_any_gateway(tiny, incremental, session):
    ids, name, computed = [], None, 0
    for number, text in enumerate([session.id + STORY, " And then?", " Why?", "", " So?"]):
        new = tiny.ids(text, bos=not ids)
        reply = session.turn(
            tiny.ids(text) if number == 2 else text, name, on=(tiny, incremental)[number % 2]
        )
        assert follows(tiny, reply, ids + new)
        assert reply["meta_info"]["cached_tokens"] == computed // BLOCK * BLOCK
        ids, name = ids + new + reply["output_ids"], reply["meta_info"]["id"]
        computed = len(ids) - 1
    assert tiny.ids(tiny.tokenizer.decode(ids)) != ids, "joining text would have passed too"


def test_a_turn_may_branch_from_any_earlier_one_or_a_part_of_it(tiny, session):
    prompt, more = tiny.ids("Root of it"), tiny.ids("+", bos=False)
    root = prompt + session.turn(prompt, name="root")["output_ids"]
    session.turn("first child", "root")
    for params, kept in (
        ({}, root),
        ({"offset": 0}, root),
        ({"offset": 4}, root[:4]),
        ({"offset": -2}, root[:-2]),
        ({"offset": 999}, root),
        ({"drop_previous_output": True}, prompt),
        ({"drop_previous_output": True, "offset": -1}, prompt[:-1]),
    ):
        assert follows(tiny, session.turn("+", "root", **params), kept + more), params
    assert follows(tiny, session.turn("Alone"), tiny.ids("Alone"))


def test_each_sample_of_a_batch_is_a_turn_of_its_prompts_session(tiny, opened):
    one, two = opened(), opened()
    params = [{"id": one.id}, None, {"id": two.id}]
    replies = generate(
        tiny, ["a", "b", "c"], GREEDY | {"temperature": 1, "n": 2}, rid="r", session_params=params
    )
    assert follows(tiny, two.turn("", "r_5"), tiny.ids("c") + replies[5]["output_ids"])
    assert follows(tiny, one.turn("", "r_0"), tiny.ids("a") + replies[0]["output_ids"])
    assert "no turn `r_5`" in one.refusal("r_5")


def test_a_streamed_turn_can_be_continued_at_once(tiny, incremental, session):
    last = stream(tiny, "One", **session.params())[-1]
    reply = session.turn("", last["meta_info"]["id"], on=incremental)
    assert follows(tiny, reply, tiny.ids("One") + last["output_ids"])


def test_replace_erases_what_came_after_and_stops_it(tiny, session):
    for name, after in (("root", None), ("child", "root"), ("grandchild", "child"), ("other", None)):
        session.turn("x", after, name=name)
    with streaming(tiny, "y", rid="running", **session.params("grandchild")) as events:
        next(events)
        session.turn("z", "root", name="new", replace=True)
        assert last_of(events)["meta_info"]["finish_reason"]["type"] == "abort"
    for name in ("child", "grandchild", "running"):
        assert "no turn" in session.refusal(name)
    for name in ("root", "other", "new"):
        session.turn("x", name)
    session.turn("x", name="last", replace=True)
    assert all("no turn" in session.refusal(name) for name in ("root", "other", "new"))
    session.turn("x", "last")


def test_a_running_turn_is_continued_only_by_replace_which_cuts_it_short(tiny, session):
    with streaming(tiny, "Go", rid="running", **session.params()) as events:
        next(events)
        assert "has not finished" in session.refusal("running")
        reply = session.turn("", "running", replace=True, offset=40)
        cut = last_of(events)
    assert cut["meta_info"]["finish_reason"]["type"] == "abort"
    assert follows(tiny, reply, (tiny.ids("Go") + cut["output_ids"])[:40])


def test_a_refused_turn_changes_nothing(tiny, session):
    first = session.turn("One", name="first")
    refused(tiny, body_of("x", {"regex": "("}, rid="first", **session.params(replace=True)))
    assert follows(tiny, session.turn("", "first"), tiny.ids("One") + first["output_ids"])


def test_a_session_survives_its_gateway_even_in_mid_turn(tiny, session):
    sampling = GREEDY | {"max_new_tokens": 200}
    with tiny.gateway() as doomed:
        first = session.turn("One", name="first", on=doomed)
        with streaming(
            doomed, "Two", sampling, rid="second", background=True, **session.params("first")
        ) as events:
            next(events)
            doomed.process.kill()
    ids = tiny.ids("One") + first["output_ids"] + tiny.ids("Two", bos=False)
    ids += generate(tiny, ids, sampling)["output_ids"]
    body = body_of("", **session.params("second"))
    assert follows(
        tiny,
        wait_until(lambda: (got := tiny.http.post("/generate", json=body)).is_success and got.json()),
        ids,
    )


def test_a_session_survives_its_executor(tiny, session):
    first = session.turn(STORY, name="first")
    os.kill(tiny.pids()["executor"], signal.SIGKILL)
    reply = session.turn("", "first")
    assert follows(tiny, reply, tiny.ids(STORY) + first["output_ids"])
    assert reply["meta_info"]["cached_tokens"] == 0
    wait_until(lambda: tiny.http.get("/health").is_success)


def test_an_id_is_open_once_and_starts_empty_again(tiny, incremental, opened):
    session = opened(session_id="any text. * >")
    session.turn("One", name="first")
    duplicate = {"capacity_of_str_len": 1, "session_id": session.id}
    assert "already open" in refused(incremental, duplicate, "/open_session")["message"]
    assert (session.close().status_code, session.close().status_code) == (200, 400)
    assert "does not exist" in session.refusal("first")
    assert "no turn" in opened(session_id=session.id).refusal("first")


def test_a_history_must_fit_the_capacity(opened):
    session = opened(capacity_of_str_len=10)
    session.turn("One", name="first")
    assert "has 16 tokens, and `capacity_of_str_len` is 10" in session.refusal("first")
    session.turn("Two", "first", offset=10)


def test_a_session_times_out_but_not_while_its_turn_runs(tiny, opened):
    session = opened(timeout=1)
    duplicate = {"capacity_of_str_len": 1, "session_id": session.id}
    with streaming(tiny, "Go", **session.params()) as events:
        deadline = time.monotonic() + 1.2
        next(event for event in events if time.monotonic() > deadline)
        assert "already open" in refused(tiny, duplicate, "/open_session")["message"]
    wait_until(lambda: "timed out" in session.refusal("none"))
    assert "retention" in refused(tiny, duplicate | {"timeout": 10**6}, "/open_session")["message"]


def test_the_cap_counts_every_gateway_and_frees_what_has_timed_out(tiny, incremental, opened):
    sessions = [opened() for _ in range(MAX_SESSIONS)]
    body = {"capacity_of_str_len": 1, "timeout": 0.01}
    assert "--max-sessions" in refused(incremental, body, "/open_session", 429)["message"]
    sessions[0].close()
    Session(incremental, **body)
    assert wait_until(
        lambda: incremental.http.post("/open_session", json=body | {"session_id": "last"}).is_success
    )
    tiny.http.post("/close_session", json={"session_id": "last"})


@pytest.mark.anyio
async def test_a_session_keeps_its_latest_turns_and_leaves_nothing_behind(broker, monkeypatch):
    monkeypatch.setattr(store, "MAX_TURNS", 3)
    async with own_bus(broker) as bus:
        sessions = store.Sessions(bus)
        await sessions.open("name", 0, None)
        session = await sessions.find("name")
        for key in "abcde":
            await sessions.renew(session, turns=1)
            await sessions.turns_of(session).put(key, TurnRecord(rid=key, route="route", parent=None))
        assert [turn.key async for turn in sessions.turns_of(session)] == ["c", "d", "e"]
        await sessions.close(session)
        assert not await sessions.renew(session)
        assert [(await stream_info(bus, table)).state.messages for table in TABLES] == [0, 0]
