"""Files, batches and `run-batch` through the openai SDK, and polling and repeating a background request.

A pause holds work for as long as a test needs it unfinished.
"""

import json
import os
import signal
import subprocess
from contextlib import contextmanager
from functools import partial

import httpx
import openai
import pytest

from tests.support.servers import (
    PLAIN_HTTP,
    TINY,
    TOKENBUS,
    Server,
    at_once,
    environment,
    gateway,
    model_with,
    own_bus,
    wait_until,
)
from tokenbus.infra.bus.reads import stream_info
from tokenbus.infra.bus.streams import FILES
from tokenbus.schemas.ids import key_name_of

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
KEY, OTHER_KEY, ADMIN = "first-key", "second-key", {"authorization": "Bearer admin-key"}
SEEDED = {"seed": 3, "temperature": 1}
BODIES = {
    CHAT: {"messages": [{"role": "user", "content": "Grüß dich"}], "max_tokens": 3, **SEEDED},
    COMPLETE: {"prompt": "Grüß dich", "max_tokens": 3, **SEEDED},
    "/v1/responses": {"input": "Grüß dich", "max_output_tokens": 3, **SEEDED},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return *model_with(tmp_path_factory.mktemp("batches") / "model", **TINY), "--served-model-name", "tiny"


@pytest.fixture(scope="module")
def server(model):
    keys = "--api-key", KEY, OTHER_KEY, "--admin-key", "admin-key"
    with Server(*model, *keys, "--dtype", "float64", "--retention-bytes", "300M") as running:
        running.http.headers["x-api-key"], running.client = KEY, running.client.with_options(api_key=KEY)
        yield running


@pytest.fixture(scope="module")
def second(server):
    """Another gateway's client."""
    keys = {"api_key": f"{KEY}\n{OTHER_KEY}", "admin_key": "admin-key"}
    with gateway(server, **keys) as url, httpx.Client(base_url=url, timeout=120, **PLAIN_HTTP) as http:
        http.headers["x-api-key"] = KEY
        yield http


@contextmanager
def paused(server):
    server.http.post("/pause_generation", json={"mode": "in_place"}, headers=ADMIN).raise_for_status()
    try:
        yield
    finally:
        server.http.post("/continue_generation", json={}, headers=ADMIN).raise_for_status()


def line(name, url=CHAT, **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": BODIES[url] | body})


def upload(server, lines, **options):
    data = lines if isinstance(lines, bytes) else "\n".join(lines).encode()
    return server.client.files.create(file=("ünï.jsonl", data), purpose="batch", **options)


def begin(server, lines, endpoint=CHAT, **options):
    options = {"endpoint": endpoint, "completion_window": "24h"} | options
    return server.client.batches.create(input_file_id=upload(server, lines).id, **options)


def until(server, batch, *statuses):
    return wait_until(
        lambda: (now := server.client.batches.retrieve(batch.id)).status in statuses and now, 120
    )


def ended(server, batch):
    return until(server, batch, "completed", "failed", "expired", "cancelled")


def results(server, name):
    return sorted(
        map(json.loads, server.client.files.content(name).content.splitlines()), key=lambda one: one["line"]
    )


def said(body):
    if "output" in body:
        return body["output"][0]["content"][0]["text"]
    return body["choices"][0].get("text") or body["choices"][0]["message"]["content"]


def test_a_line_gets_the_reply_of_its_route(server):
    batches = {url: begin(server, [line("a", url)], url, metadata={"for": url}) for url in BODIES}
    for url, batch in batches.items():
        done, direct = ended(server, batch), server.http.post(url, json=BODIES[url]).json()
        openai.types.Batch.model_validate(done.to_dict())
        (result,) = results(server, done.output_file_id)
        assert said(result["response"]["body"]) == said(direct)
        assert (result["custom_id"], result["response"]["status_code"], result["error"]) == ("a", 200, None)
        assert (done.status, done.error_file_id, done.metadata) == ("completed", None, {"for": url})
        assert (done.usage.output_tokens, done.usage.total_tokens) == (3, direct["usage"]["total_tokens"])
        assert done.created_at <= done.in_progress_at <= done.finalizing_at <= done.completed_at


def test_a_bad_line_fails_alone_with_its_number(server):
    bad = {
        '{"custom_id": "cut': "invalid_line",
        "[1]": "invalid_line",
        '{"body": {}}': "missing_required_parameter",
        '{"custom_id": "text", "body": "hi"}': "invalid_value",
        line("good", max_tokens=1): "duplicate_custom_id",
        line("elsewhere", COMPLETE): "invalid_value",
        line("streamed", stream=True): "unsupported_parameter",
        line("private", store=False): "unsupported_parameter",
        line("unknown", model="other"): "model_not_found",
        line("hot", temperature=-1): "invalid_value",
    }
    lone = line("lone", messages=[{"role": "user", "content": "\ud83d"}])
    saved = "\r\n".join([line("good"), "", *bad, lone, ""]).encode("utf-8-sig")
    done = ended(server, begin(server, saved))
    assert [one["custom_id"] for one in results(server, done.output_file_id)] == ["good", "lone"]
    errors = results(server, done.error_file_id)
    assert [(one["line"], one["error"]["code"]) for one in errors] == [*enumerate(bad.values(), 3)]
    assert all(one["error"]["message"].startswith(f"Line {one['line']}: ") for one in errors)
    assert (errors[-1]["custom_id"], errors[-1]["response"]["status_code"]) == ("hot", 400)
    assert done.request_counts.to_dict() == {"total": 12, "completed": 2, "failed": 10}


def test_a_batch_that_is_cancelled_or_expires_still_has_a_result_for_each_line(server):
    lines, client = [line(str(number)) for number in range(200)], server.client
    with paused(server):
        late, empty = begin(server, lines, completion_window="1s"), begin(server, b"\n\n")
        unwanted = until(server, begin(server, lines), "in_progress")
        with pytest.raises(openai.ConflictError, match="Cancel it"):
            client.files.delete(unwanted.input_file_id)
        assert client.batches.cancel(unwanted.id).status == "cancelling"
        for batch, status in ((unwanted, "cancelled"), (late, "expired")):
            done = ended(server, batch)
            errors = [(one["line"], one["error"]["code"]) for one in results(server, done.error_file_id)]
            assert (done.status, errors) == (
                status,
                [(number, f"batch_{status}") for number in range(1, 201)],
            )
    assert ended(server, empty).errors.data[0].code == "empty_file"
    with pytest.raises(openai.ConflictError, match="expired"):
        client.batches.cancel(late.id)
    assert [one.id for one in client.batches.list(limit=2)][:3] == [unwanted.id, empty.id, late.id]


def test_files_and_batches_are_their_keys_alone_and_a_list_can_be_deleted_as_it_is_read(server):
    batch, other = begin(server, [line("a")]), server.client.with_options(api_key=OTHER_KEY)
    file, data = batch.input_file_id, os.urandom(300_000)
    for call in (
        *(partial(one, file) for one in (other.files.retrieve, other.files.content, other.files.delete)),
        *(partial(one, batch.id) for one in (other.batches.retrieve, other.batches.cancel)),
        partial(other.batches.create, input_file_id=file, endpoint=CHAT, completion_window="24h"),
    ):
        with pytest.raises(openai.NotFoundError):
            call()
    expiry = {"anchor": "created_at", "seconds": 3600}
    own = [other.files.create(file=("ünï", data), purpose="batch", expires_after=expiry) for _ in range(3)]
    assert (own[0].bytes, own[0].filename, own[0].expires_at - own[0].created_at) == (len(data), "ünï", 3600)
    assert other.files.content(own[0].id).content == data
    assert [other.files.delete(one.id).id for one in other.files.list(limit=2, order="asc")] == [
        one.id for one in own
    ]
    assert not [*other.files.list(), *other.batches.list()]


def test_no_text_of_a_batch_is_on_the_disk_in_the_clear_and_deleting_erases_the_key_and_the_name(server):
    def on_disk():
        return b"".join(path.read_bytes() for path in server.data_dir.rglob("*.blk"))

    done = ended(
        server, begin(server, [line("id-marker", COMPLETE, prompt="prompt-marker", echo=True)], COMPLETE)
    )
    assert "prompt-marker" in said(results(server, done.output_file_id)[0]["response"]["body"])
    file = server.client.files.create(file=("name-marker", b"{}"), purpose="batch")
    keys, stored = on_disk().count(b"FileKey"), on_disk()
    assert b"name-marker" in stored and b"prompt-marker" not in stored and b"id-marker" not in stored
    server.client.files.delete(file.id)
    assert b"name-marker" not in on_disk() and on_disk().count(b"FileKey") == keys - 1


def test_no_private_request_waits_for_a_batch_or_another_api_key_to_be_erased(server):
    def private_id(key):
        body = {"prompt": "a", "max_tokens": 1, "store": False}
        return server.http.post(COMPLETE, json=body, headers={"x-api-key": key}).json()["id"]

    def key_names(ids):
        return {key_name_of(one.removeprefix("cmpl-")) for one in ids}

    batch, own, others = (
        begin(server, [line(str(n), COMPLETE, prompt="a") for n in range(3)], COMPLETE),
        [],
        [],
    )
    while not own or server.client.batches.retrieve(batch.id).status != "completed":
        own.append(private_id(KEY))
        others.append(private_id(OTHER_KEY))
    lines = [one["response"]["body"]["id"] for one in results(server, ended(server, batch).output_file_id)]
    groups = [*map(key_names, (own, others, lines))]
    assert all(groups) and len(set().union(*groups)) == sum(map(len, groups))


def test_what_cannot_be_stored_is_refused_clearly(server):
    before = len([*server.client.files.list()])
    with pytest.raises(openai.APIStatusError, match="no room for more files"):
        upload(server, bytes(30 * 2**20))
    with pytest.raises(openai.BadRequestError, match="`purpose`: expected one of `batch`"):
        server.client.files.create(file=b"{}", purpose="fine-tune")
    form = {"content-type": "multipart/form-data; boundary=b"}
    cut = b'--b\r\ncontent-disposition: form-data; name="file"; filename="f"\r\n\r\ndata'
    assert server.http.post("/v1/files", content=cut, headers=form).status_code == 400
    assert "multipart form" in server.http.post("/v1/files", json={}).text
    with gateway(server, retention_seconds=0, api_key=f"{KEY}\n{OTHER_KEY}") as url:
        client = server.client.with_options(base_url=f"{url}/v1")
        with pytest.raises(openai.BadRequestError, match="keeps nothing"):
            client.files.create(file=b"{}", purpose="batch")
    assert len([*server.client.files.list()]) == before


@pytest.mark.anyio
async def test_a_batch_that_fills_the_store_fails_clearly_and_keeps_what_it_had(server):
    async with own_bus(server.nats_url, model="tiny") as bus:
        with paused(server):
            batch = begin(server, ["{}", line("a")])
            wait_until(lambda: server.client.batches.retrieve(batch.id).request_counts.failed)
            files = await stream_info(bus, FILES)
            await bus.link.js.update_stream(files.config.evolve(max_bytes=files.state.bytes + 1))
        done = ended(server, batch)
        await bus.link.js.update_stream(files.config)
    assert (done.status, done.errors.data[0].code, done.output_file_id) == ("failed", "storage_full", None)
    assert [one["line"] for one in results(server, done.error_file_id)] == [1]


def test_a_batch_outlives_its_gateway(server):
    with paused(server):
        batch = begin(server, ["{}", *(line(str(number)) for number in range(20))])
        wait_until(lambda: server.client.batches.retrieve(batch.id).request_counts.failed)
        os.kill(dead := server.pids()["gateway"], signal.SIGKILL)
        wait_until(lambda: server.pids().get("gateway", dead) != dead)
    done = ended(server, batch)
    assert [one["custom_id"] for one in results(server, done.output_file_id)] == [*map(str, range(20))]
    assert [one["line"] for one in results(server, done.error_file_id)] == [1]


def run_batch(folder, *flags):
    command = [*TOKENBUS, "run-batch", "-i", folder / "in", "-o", folder / "out", *flags]
    with (folder / "log").open("w") as log:
        return subprocess.Popen(
            list(map(str, command)), env=environment({"TOKENBUS_API_KEY": KEY}), stderr=log
        )


def written(folder):
    return [*map(json.loads, (folder / "out").read_bytes().splitlines())]


def test_run_batch_picks_up_where_it_stopped_and_writes_in_the_order_of_the_input(server, tmp_path):
    (tmp_path / "in").write_text("\n".join([line("a", max_tokens=9), "oops", line("c", COMPLETE)]), "utf-16")
    before = len([*server.client.batches.list()])
    with paused(server), run_batch(tmp_path, "--base-url", server.url) as first:
        wait_until(lambda: "of 3 lines" in (tmp_path / "log").read_text())
        first.kill()
    assert run_batch(tmp_path, "--base-url", server.url).wait(120) == 0
    assert [(one["custom_id"], bool(one["error"])) for one in written(tmp_path)] == [
        ("a", False),
        (None, True),
        ("c", False),
    ]
    assert "Line 2: It is not valid JSON" in (tmp_path / "log").read_text()
    latest, *earlier = server.client.batches.list()
    assert len(earlier) == before and latest.input_file_id not in {
        one.id for one in server.client.files.list()
    }


@pytest.mark.parametrize(("key", "hint"), [(KEY, "The batch is failed"), ("wrong", "with --api-key")])
def test_run_batch_leaves_the_output_alone_when_it_has_no_result(key, hint, server, tmp_path):
    (tmp_path / "in").write_text("")
    (tmp_path / "out").write_text("earlier")
    assert run_batch(tmp_path, "--base-url", server.url, "--api-key", key).wait(120) == 1
    assert hint in (tmp_path / "log").read_text()
    assert (tmp_path / "out").read_text() == "earlier"


def test_run_batch_with_its_files_swapped_keeps_the_requests(server, tmp_path):
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "response": {}, "error": None}))
    (tmp_path / "out").write_text(line("a"))
    assert run_batch(tmp_path, "--base-url", server.url).wait(120) == 1
    assert (tmp_path / "out").read_text() == line("a")
    assert json.loads((tmp_path / "out.errors").read_text())["error"]["message"].startswith("Line 1")


def test_run_batch_does_not_pick_up_under_flags_that_change_results(model, tmp_path):
    (tmp_path / "in").write_text(line("a", COMPLETE, max_tokens=8000, ignore_eos=True))
    with run_batch(tmp_path, *model) as first:
        wait_until(lambda: "of 1 lines" in (tmp_path / "log").read_text(), 240)
        first.terminate()
    others = {"--logprobs-mode": "raw_logits", "--kv-cache-dtype": "fp8", "--served-model-name": "new"}
    for flag, value in others.items():
        assert run_batch(tmp_path, *model, flag, value).wait(120) == 1
        assert f"{flag} ({value}, not " in (tmp_path / "log").read_text()
    with run_batch(tmp_path, *model, "--max-num-seqs", 3) as third:
        wait_until(lambda: "Picking up" in (tmp_path / "log").read_text(), 240)
        third.terminate()


def test_run_batch_starts_a_server_of_its_own_which_may_embed(model, tmp_path):
    calls = [{"custom_id": text, "url": "/v1/embeddings", "body": {"input": [text, "b"]}} for text in "ab"]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, calls)))
    assert run_batch(tmp_path, *model, "--convert", "embed").wait(240) == 0, (tmp_path / "log").read_text()
    (a, b), (c, d) = (
        [one["embedding"] for one in result["response"]["body"]["data"]] for result in written(tmp_path)
    )
    assert b == pytest.approx(c, abs=1e-5) == d != pytest.approx(a, abs=1e-5)
    assert {path.name for path in tmp_path.iterdir()} == {"in", "out", "log"}


BACKGROUND = {path: body | {"background": True} for path, body in BODIES.items()} | {
    "/v1/messages": BODIES[CHAT] | {"background": True},
    "/generate": {"text": "Hi", "sampling_params": {"max_new_tokens": 3}, "background": True},
}


@pytest.mark.parametrize("path", BACKGROUND)
def test_calls_that_race_with_one_key_make_one_job_which_can_be_polled(server, second, path):
    def post(http, **changes):
        return http.post(path, json=BACKGROUND[path] | changes, headers=headers)

    headers = {"idempotency-key": f"once {path}", "prefer": "respond-async"}
    assert post(second, n=0, sampling_params={"n": 0}).status_code == 400
    with paused(server):
        (name,) = {
            one.json()["id"] for one in at_once(*(partial(post, http) for http in [server.http, second] * 2))
        }
        poll = partial(second.get, f"/v1/streams/{name}?wait=false")
        assert (poll().status_code, poll().json()) == (202, {"id": name, "status": "in_progress"})
        assert post(second, priority=1).status_code == 422
    wait_until(lambda: poll().status_code == 200)
    assert poll().json() == server.http.get(f"/v1/streams/{name}?stream=false").json()
    assert post(second).json()["id"] == name
    headers["x-api-key"] = OTHER_KEY
    assert post(second).json()["id"] != name


def test_a_repeated_key_gives_the_same_stream_and_the_same_batch(server, second):
    def both(path, body):
        headers = {"idempotency-key": f"twice {path}"}
        return at_once(
            *(partial(http.post, path, json=body, headers=headers) for http in (server.http, second))
        )

    def spoken(stream):
        events = [json.loads(one[6:]) for one in stream.text.splitlines() if one.startswith("data: {")]
        return events[0]["id"], "".join(choice["text"] for one in events for choice in one["choices"])

    assert len({*map(spoken, both(COMPLETE, {"prompt": "Hi", "stream": True, "resumable": True}))}) == 1
    body = {"input_file_id": upload(server, [line("a")]).id, "endpoint": CHAT}
    assert len({one.json()["id"] for one in both("/v1/batches", body)}) == 1
    assert sum(one.input_file_id == body["input_file_id"] for one in server.client.batches.list()) == 1
