"""Planted words and token ids are looked for in the bytes of the data folder."""

import json
import re

import msgpack
import pytest

from tests.e2e.storage.harness import Stream, command, kill, kill_everything, on_bus, on_disk, packed, restart
from tests.support.archive import planted
from tests.support.servers import UNHURRIED, Server, wait_until
from tokenbus.infra.bus.snapshots import INPUTS, has_handled
from tokenbus.infra.bus.streams import PAUSE

SAMPLED_TO_THE_END = {"temperature": 1, "ignore_eos": True, "return_token_ids": True}
MINUTE = 60


@pytest.fixture(scope="module")
def server(tiny):
    with Server(*tiny, env=UNHURRIED) as running:
        yield running


def traces_of(server, words, prompt_ids, output_ids):
    """What of a request is on disk. Replies are stored a token a row, so each id is looked for in its row."""
    found = {word: on_disk(server, word) for word in words}
    found["prompt ids"] = on_disk(server, packed(prompt_ids))
    rows = re.compile(b"|".join(re.escape(msgpack.packb([token])) for token in output_ids))

    def has_row(content):
        """Four bytes alone would turn up by chance in what has been overwritten or encrypted."""
        before = (content[max(row.start() - 2009, 0) : row.start()] for row in rows.finditer(content))
        return any(b"token_ids" in text or b"rows" in text for text in before)

    found["output ids"] = on_disk(server, has_row)
    return {what: files for what, files in found.items() if files}


class Marked:
    """A request whose prompt and stop string are planted words, and whose reply has tokens of its own."""

    unused_tokens = iter(range(17_000, 17_400))

    def __init__(self, server):
        self._server = server
        self.words = planted(), planted()
        self.prompt = f"My secret is {self.words[0]}."
        self.prompt_ids = server.http.post("/tokenize", json={"prompt": self.words[0]}).json()["tokens"][1:]
        self.tokens = [next(self.unused_tokens) for _ in range(3)]
        self.options = SAMPLED_TO_THE_END | {
            "stop": self.words[1],
            "logit_bias": dict.fromkeys(self.tokens, 100),
        }

    def complete(self, **more):
        body = self.options | {"prompt": self.prompt, "max_tokens": 30} | more
        return self._server.http.post("/v1/completions", json=body).raise_for_status().json()

    def respond(self, **more):
        body = self.options | {"input": self.prompt, "max_output_tokens": 30} | more
        return self._server.http.post("/v1/responses", json=body).raise_for_status().json()

    def traces(self):
        return traces_of(self._server, self.words, self.prompt_ids, self.tokens)

    def is_all_on_disk(self):
        return len(self.traces()) == 4


def neighbour_body(**more):
    """Its reply has none of the marked requests' tokens."""
    bias = dict.fromkeys(range(300, 400), 100)
    return (
        SAMPLED_TO_THE_END
        | {"prompt": "Next door", "seed": 5, "max_tokens": 30_000, "logit_bias": bias}
        | more
    )


async def has_stages_caught_up(bus):
    return all([await has_handled(bus, log, await bus.end_of(log)) for log in INPUTS.values()])


def key_of(server, response_id):
    async def read(bus):
        subject = f"$KV.{bus.streams.state}.keys.requests.{response_id[-23:-12]}"
        stored = await bus.link.last_of(bus.streams.stream(PAUSE), subject)
        return stored and stored.data

    return on_bus(server, read)


def test_a_private_request_survives_crashes_and_leaves_only_its_times_and_counts(server):
    ordinary, private, response, chat = (Marked(server) for _ in range(4))
    ordinary.complete()
    wait_until(ordinary.is_all_on_disk)

    body = private.options | {"prompt": private.prompt, "max_tokens": 300, "seed": 1, "store": False}
    calm = Stream(server, body).ended()
    orphan = Stream(server, body | {"max_tokens": 400}).has(1)
    cut = Stream(server, body | {"resumable": True}).has(10)
    kill_everything(server)
    assert len(cut.ended().token_ids) < 300
    restart(server)
    assert Stream(server, resumes=cut).ended().token_ids == calm.token_ids

    names = [calm.id, cut.id, response.respond(store=False)["id"]]
    asked = chat.options | {
        "messages": [{"role": "user", "content": chat.prompt}],
        "max_tokens": 9,
        "store": False,
    }
    names += [
        server.http.post(path, json=asked).json()["id"] for path in ("/v1/chat/completions", "/v1/messages")
    ]
    keys = [key_of(server, name) for name in names[1:]]
    assert all(on_disk(server, key) for key in keys)
    wait_until(lambda: not any(on_disk(server, key) for key in keys), timeout=MINUTE)
    assert not any(key_of(server, name) for name in names)
    assert [one.traces() for one in (private, response, chat)] == [{}, {}, {}]

    traced = json.loads(command(server, "trace", calm.id, "--json").stdout)
    record = traced["record"]
    assert (traced["status"], record["erased"], record["outcome"]["completion_tokens"]) == (
        "completed",
        True,
        300,
    )
    assert record["prompt_tokens"] > 5 and traced["timeline"]["e2e_latency"] > 0
    assert "output of 300 tokens have been erased" in command(server, "trace", calm.id).stdout

    wait_until(lambda: not key_of(server, orphan.id))
    traced = json.loads(command(server, "trace", orphan.id, "--json").stdout)
    assert traced["record"]["erased"] and traced["status"] != "unfinished"
    assert 0 < traced["timeline"]["time_to_first_token"] < traced["timeline"]["e2e_latency"]


def test_deleting_and_purging_erase_a_request_and_cost_its_neighbours_no_token(server):
    # Eight of them, so that some share each partition's messages with the requests that are erased.
    neighbours = [Stream(server, neighbour_body(resumable=bool(number % 2))) for number in range(8)]
    for neighbour in neighbours:
        neighbour.has(5)
    deleted, purged, running, kept = (Marked(server) for _ in range(4))
    ended = Stream(server, neighbour_body(max_tokens=400, resumable=True)).has(1)
    deleted_id, purged_id = deleted.respond()["id"], purged.complete(resumable=True)["id"]
    running_id = running.respond(background=True, max_output_tokens=30_000)["id"]
    kept_response = kept.respond()
    ended.ended()
    for one in (deleted, purged, running, kept):
        wait_until(one.is_all_on_disk)

    for name in (deleted_id, running_id):
        server.client.responses.delete(name)
    assert command(server, "purge", purged_id).returncode == 0
    assert purged.traces() == {}
    wait_until(lambda: not deleted.traces() and not running.traces(), timeout=MINUTE)
    assert server.http.get(f"/v1/responses/{deleted_id}").status_code == 404
    assert server.http.get(f"/v1/streams/{purged_id}").status_code == 410

    assert kept.is_all_on_disk()
    assert server.http.get(f"/v1/responses/{kept_response['id']}").json()["output"] == kept_response["output"]
    whole = server.http.get(f"/v1/streams/{ended.id}", params={"stream": "false"}).json()
    assert whole["choices"][0]["text"] == ended.text
    # The running ones are taken over, although the sampled log has lost some of their tokens.
    kill(server, "executor")
    for neighbour in neighbours:
        neighbour.has(len(neighbour.token_ids) + 50)
    server.http.post("/abort_request", json={"abort_all": True}).raise_for_status()
    calm = Stream(
        server, neighbour_body(max_tokens=max(len(one.ended().token_ids) for one in neighbours))
    ).ended()
    for neighbour in neighbours:
        assert neighbour.token_ids == calm.token_ids[: len(neighbour.token_ids)]
    traced = json.loads(command(server, "trace", neighbours[0].id, "--json").stdout)
    assert traced["samples"][0]["text"] == neighbours[0].text


def test_a_large_or_queued_request_is_erased_too(server):
    large, queued = Marked(server), Marked(server)
    large_id = large.respond(chat_template_kwargs={"unused": "." * 2**21})["id"]
    wait_until(large.is_all_on_disk)
    assert any("objects" in path for path in large.traces()[large.words[0]])
    server.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
    queued_id = queued.respond(background=True, chat_template_kwargs={"unused": "." * 2**21})["id"]
    waiting = server.http.post("/v1/completions", json=neighbour_body(max_tokens=3, background=True)).json()[
        "id"
    ]
    assert any("jobs" in path for path in queued.traces()["prompt ids"])
    for name in (large_id, queued_id):
        server.client.responses.delete(name)
    wait_until(lambda: not large.traces() and not queued.traces(), timeout=MINUTE)
    server.http.post("/continue_generation").raise_for_status()
    assert server.http.get(f"/v1/streams/{waiting}", params={"stream": "false"}).status_code == 200
    assert queued.traces() == {}


def test_a_server_without_retention_keeps_nothing_and_a_stopped_one_can_be_purged(tiny, tmp_path):
    with Server(*tiny, data_dir=tmp_path / "data") as server:
        purged, kept = Marked(server), Marked(server)
        purged_id = purged.respond()["id"]
        wait_until(lambda: on_bus(server, has_stages_caught_up))
        kept_id = kept.respond()["id"]
        for _ in range(12):  # Every partition then has messages that are not in its snapshot.
            server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1})
        kill_everything(server)
    assert purged.is_all_on_disk()
    assert command(server, "purge", purged_id).returncode == 0
    assert purged.traces() == {} and kept.is_all_on_disk()

    with Server(*tiny, "--retention-seconds", "0", data_dir=tmp_path / "data") as server:
        assert server.client.responses.retrieve(kept_id).status == "incomplete"
        marked = Marked(server)
        response = marked.respond()
        assert response["store"] is False
        assert server.http.get(f"/v1/responses/{response['id']}").status_code == 404
        assert server.http.post("/open_session", json={"capacity_of_str_len": 9}).status_code == 400
        key = key_of(server, marked.complete()["id"])
        assert on_disk(server, key)
    assert marked.traces() == {} and not on_disk(server, key)
