"""A server with two API keys and an admin key: what each can reach of another's, and what is counted."""

import json
import secrets
from contextlib import ExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.cli.replay.commands import answer, run
from tests.support.servers import (
    APPLE,
    PLAIN_HTTP,
    THINKING_FLAGS,
    TINY,
    Server,
    gateway,
    model_with,
    own_bus,
    wait_until,
)
from tokenbus.gateway.api.sglang.session_store import Sessions
from tokenbus.infra.bus.reads import find_prompts, stream_info
from tokenbus.infra.bus.streams import TURNS
from tokenbus.schemas.conversations import TurnRecord

KEYS = ("key,of-alice", "key-of-bob", "key-of-the-admin")
ENDLESS = {"max_tokens": 8000, "logit_bias": {APPLE: 100}}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
ONE_TOKEN = {"sampling_params": {"max_new_tokens": 1}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = *model_with(tmp_path_factory.mktemp("model") / "tiny", **TINY), "--served-model-name", "tiny"
    flags = ("--api-key", *KEYS[:2], "--admin-key", KEYS[2], "--max-sessions", 4, "--enable-log-requests")
    with Server(*model, *THINKING_FLAGS, *flags) as server:
        server.http.headers["x-api-key"] = KEYS[2]
        server.model = "tiny"
        yield server


def client_of(url, key):
    return httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=60, **PLAIN_HTTP)


@pytest.fixture
def clients(server):
    with ExitStack() as stack:
        yield [stack.enter_context(client_of(server.url, key)) for key in KEYS]
    post(server.http, "/abort_request", abort_all=True)


def post(http, path, **body):
    reply = http.post(path, json=body).raise_for_status()
    return reply.json() if reply.content else None


def start(http, name=None):
    """The id of a request that runs until it is aborted."""
    body = {"prompt": "a", "background": True, **ENDLESS}
    reply = http.post("/v1/completions", json=body, headers={"x-request-id": name} if name else {})
    return reply.raise_for_status().json()["id"]


def is_aborted(server, name):
    return server.http.get("/ui/api/request", params={"id": name}).json()["state"] == "aborted"


def running(server):
    return server.metrics()["num_requests_running"]


def test_each_key_has_its_own_prefix_cache(clients):
    def cached(http, **body):
        replies = post(http, "/generate", input_ids=[[APPLE + 1] * 200] * 2, **ONE_TOKEN, **body)
        return min(reply["meta_info"]["cached_tokens"] for reply in replies)

    def cached_in_chat(http):
        usage = post(http, "/v1/chat/completions", **HELLO | {"messages": HELLO["messages"] * 30})["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    for ask in (cached, lambda http: cached(http, cache_salt=["x", "y"]), cached_in_chat):
        assert [ask(http) > 0 for http in clients * 2] == [False] * 3 + [True] * 3


@pytest.mark.anyio
async def test_jobs_carry_their_tenant_and_routing_keys_are_not_shared(server, clients):
    body = {"text": "a", "routing_key": "same", **ONE_TOKEN}
    ids = [post(http, "/generate", **body)["meta_info"]["id"][-24:] for http in (*clients[:2], clients[0])]
    post(clients[0], "/generate", **body)  # By its end, the others' prompts are stored.
    async with own_bus(server.nats_url, model="tiny") as bus:
        first, other, again = [(await find_prompts(bus, rid)).jobs[0] for rid in ids]
    assert first.routing_key == again.routing_key != other.routing_key
    assert [first.tenant, other.tenant] == server.http.get("/server_info").json()["tenants"]


@pytest.mark.anyio
async def test_a_prompt_cache_key_and_a_session_are_routing_keys(server, clients):
    http, name = clients[0], "a hint"
    http.post("/open_session", json={"session_id": name, "capacity_of_str_len": 0}).raise_for_status()
    ids = [
        post(http, "/generate", text="a", routing_key=name, **ONE_TOKEN)["meta_info"]["id"],
        post(http, "/generate", text="a", session_params={"id": name}, **ONE_TOKEN)["meta_info"]["id"],
        post(http, "/v1/chat/completions", **HELLO, prompt_cache_key=name)["id"],
        post(http, "/v1/responses", input="a", max_output_tokens=1, prompt_cache_key=name)["id"],
        post(http, "/v1/chat/completions", **HELLO, prompt_cache_key=7)["id"],
    ]
    post(http, "/v1/chat/completions", **HELLO)  # By its end, the others' prompts are stored.
    http.post("/close_session", json={"session_id": name}).raise_for_status()
    async with own_bus(server.nats_url, model="tiny") as bus:
        *keys, ignored = [(await find_prompts(bus, rid[-24:])).jobs[0].routing_key for rid in ids]
    assert keys[0] and keys == keys[:1] * 4 and ignored is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", HELLO | {"resumable": True}),
        ("/v1/completions", {"prompt": "a", "max_tokens": 2, "resumable": True}),
        ("/v1/messages", HELLO | {"resumable": True}),
        ("/generate", {"text": "a", "resumable": True, **ONE_TOKEN}),
        ("/v1/responses", {"input": "Hello", "max_output_tokens": 2, "background": True}),
    ],
)
def test_another_keys_stream_looks_like_one_that_never_was(clients, path, body):
    alice, bob, admin = clients
    reply = post(alice, path, **body)
    name = reply.get("id") or reply["meta_info"]["id"]
    for method, route in (("GET", "{}"), ("DELETE", "{}"), ("POST", "{}/end_thinking")):
        hers, unknown = (
            bob.request(method, "/v1/streams/" + route.format(one)) for one in (name, name[:-24] + "0" * 24)
        )
        assert (hers.status_code, hers.text) == (404, unknown.text)
    assert [http.get(f"/v1/streams/{name}").status_code for http in (alice, admin)] == [200, 200]


def test_another_keys_stored_response_looks_like_one_that_never_was(clients):
    alice, bob, admin = clients
    made = post(alice, "/v1/responses", input="Hello", max_output_tokens=2)
    rid, item = made["id"][-24:], made["output"][0]["id"]

    def calls(http, asked):
        name, short = made["id"].replace(rid, asked), {"max_output_tokens": 1}
        reference = [{"type": "item_reference", "id": item.replace(rid, asked)}]
        replies = [
            *(http.get(f"/v1/responses/{name}{rest}") for rest in ("", "?stream=true", "/input_items")),
            http.post(f"/v1/responses/{name}/cancel"),
            http.post("/v1/responses", json={"input": "More", "previous_response_id": name} | short),
            http.post("/v1/responses/input_tokens", json={"input": "More", "previous_response_id": name}),
            http.post("/v1/responses", json={"input": reference} | short),
        ]
        if http is not admin:
            replies.append(http.delete(f"/v1/responses/{name}"))
        return [(reply.status_code, reply.text.replace(asked, "ID")) for reply in replies]

    assert (refused := calls(bob, rid)) == calls(bob, "0" * 24)
    assert {status for status, _ in refused} == {404}
    assert {status for http in (admin, alice) for status, _ in calls(http, rid)} == {200}


def test_an_abort_by_id_or_name_reaches_only_the_keys_own_and_the_admins_all(server, clients):
    alice, bob, admin = clients
    hers, his = start(alice, "shared"), start(bob, "shared")
    for name in (hers, f"{hers}_0", "shared"):
        post(bob, "/abort_request", rid=name)
    wait_until(lambda: is_aborted(server, his))
    again = start(bob, "shared")
    wait_until(lambda: running(server) == 2)
    post(admin, "/abort_request", rid="shared")
    wait_until(lambda: is_aborted(server, hers) and is_aborted(server, again))


def test_an_early_abort_waits_for_the_keys_own_request_whoever_else_uses_the_name(server, clients):
    alice, bob, admin = clients
    start(alice, "early")
    post(bob, "/abort_request", rid="early")
    start(alice, "early")
    his = start(bob, "early")
    post(admin, "/abort_request", rid="anyone's")
    hers = start(alice, "anyone's")
    wait_until(lambda: is_aborted(server, his) and is_aborted(server, hers))
    wait_until(lambda: running(server) == 2)


def test_trace_finds_a_keys_request_by_its_name_and_a_recording_has_no_tenant(server, clients, tmp_path):
    reply = clients[1].post("/v1/chat/completions", json=HELLO, headers={"x-request-id": "traced"}).json()
    assert reply["id"] in json.dumps(answer("trace", "traced", "--data-dir", server.data_dir))
    run("replay", "traced", "--export", tmp_path / "kept", "--data-dir", server.data_dir, check=True)
    assert server.http.get("/server_info").json()["tenants"][1] not in (tmp_path / "kept").read_text()


def test_each_key_has_its_own_sessions_and_its_share_of_them(clients):
    alice, bob, admin = clients

    def call(http, path, name):
        return http.post(path, json={"session_id": name, "capacity_of_str_len": 0})

    def turn(http, after=None):
        params = {"id": "diary", "rid": after}
        return http.post("/generate", json={"text": "a", "session_params": params, **ONE_TOKEN})

    unknown = turn(bob).text, call(bob, "/close_session", "diary").text
    assert [call(alice, "/open_session", name).status_code for name in ("diary", "b", "c")] == [200, 200, 429]
    first = turn(alice).json()["meta_info"]["id"]
    assert (turn(bob).text, call(bob, "/close_session", "diary").text) == unknown
    assert turn(admin, first).json()["meta_info"]["prompt_tokens"] == 3
    assert [call(bob, "/open_session", name).status_code for name in ("diary", "b")] == [200, 200]
    assert "has no turn" in turn(bob, first).text
    assert "2 API keys have" in call(admin, "/close_session", "diary").text
    call(bob, "/close_session", "diary").raise_for_status()
    assert turn(alice, first).json()["meta_info"]["prompt_tokens"] == 3


@pytest.mark.anyio
async def test_a_key_that_fills_the_table_of_turns_loses_its_own_older_ones(bus):
    config = (await stream_info(bus, TURNS)).config
    await bus.link.js.update_stream(config.evolve(max_bytes=200_000))
    turn = TurnRecord(rid="rid", route="route", parent=None, input_ids=[APPLE] * 2000)
    kept = {}
    for tenant, turns in (("light", 3), ("heavy", 100), ("light", 3)):
        sessions = Sessions(bus, tenant, ["light", "heavy"])
        await sessions.open(name := secrets.token_hex(4), 0, None)
        session = await sessions.find(name)
        for number in range(turns):
            await sessions.keep_to_share()
            await sessions.renew(session, turns=1, longest=2000)
            await sessions.turns_of(session).put(str(number), turn)
        kept[sessions.turns_of(session)] = turns
    light, heavy, late = [[int(one.key) async for one in table] for table in kept]
    assert light == late == [0, 1, 2] and heavy[-1] == 99


def usage_seen_by(http):
    return {
        (sample.labels["tenant"], sample.name.removeprefix("tokenbus_tenant_")): sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
        if "tenant" in sample.labels
    }


def test_usage_is_counted_for_each_key_and_shown_to_it_and_the_admin(server, clients):
    _, bob, admin = clients
    hers, his = admin.get("/server_info").json()["tenants"]
    assert f"{hers}, {his}" in server.log
    wait_until(lambda: server.metrics(table="requests")["table_size"] == 0)
    before = usage_seen_by(admin)
    replies = [post(bob, "/v1/completions", prompt=[APPLE] * 90, max_tokens=3, n=n) for n in (1, 2)]
    refused = bob.post("/v1/completions", json={}).headers["x-request-id"]
    usages, after = [reply["usage"] for reply in replies], usage_seen_by(admin)
    assert {key: gain for key in after if (gain := after[key] - before[key])} == {
        (his, "requests_total"): 2,
        (his, "prompt_tokens_total"): 180,
        (his, "cached_tokens_total"): sum(one["prompt_tokens_details"]["cached_tokens"] for one in usages),
        (his, "generation_tokens_total"): sum(one["completion_tokens"] for one in usages),
    }
    assert usage_seen_by(bob) == {key: count for key, count in after.items() if key[0] == his}
    for name in (replies[1]["id"], refused):
        wait_until(lambda name=name: name in server.log)
        assert json.loads(next(line for line in server.log.splitlines() if name in line))["tenant"] == his
    assert not any(key in server.log for key in KEYS)


def test_a_key_keeps_its_own_on_any_gateway_and_a_sole_key_hands_them_to_its_successor(server, clients):
    hers, his = (
        post(http, "/v1/responses", input="Hello", max_output_tokens=1)["id"] for http in clients[:2]
    )
    for key in (KEYS[1], "the-next-key-of-bob"):
        with gateway(server, api_key=key) as url, client_of(url, key) as http:
            assert [http.get(f"/v1/responses/{name}").status_code for name in (hers, his)] == [404, 200]
