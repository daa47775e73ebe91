"""`trace` and `replay` on a running server, whose output stages have faults that a request can call up."""

import json
import os
import signal
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing, contextmanager
from pathlib import Path

import pytest
import uvloop

from tests.cli.replay.commands import answer, complaint, run
from tests.stages.tokenizer.models import write_model
from tests.support.reciter import train_reciter
from tests.support.servers import TOKENBUS, Server, environment, planting, wait_until
from tokenbus.cli.replay import rerun
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.catalog import attach
from tokenbus.infra.bus.streams import LOGS, QUEUES, SAMPLED
from tokenbus.infra.diagnostics.history import find, gather
from tokenbus.infra.settings import Settings

CALL = '<tool_call>\n{"name": "time", "arguments": {"utc": true}}\n</tool_call>'
NASTY = "\x1b[2J\x1b]0;x\x07\x9b[red]\u202e"
REPLIES = {
    "say": "Hello, Köln. Bye.",
    "think": "<think>Let me see.</think>Four.",
    "call": f"<think>Ask.</think>{CALL}",
    "nasty": NASTY,
}
FORCE = "Enough.</think>"
TOOLS = [{"type": "function", "function": {"name": "time", "parameters": {"type": "object"}}}]
RANDOM = {"temperature": 2, "ignore_eos": True}


class Scene:
    def __init__(self, server, folder, slow):
        self.server, self.folder, self._slow = server, folder, slow
        self.at = ("--data-dir", server.data_dir)

    def body(self, question, **fields):
        messages = [{"role": "user", "content": question}]
        return {"messages": messages, "temperature": 0, "max_tokens": 100, "return_token_ids": True} | fields

    def chat(self, question, headers=None, **fields):
        reply = self.server.http.post(
            "/v1/chat/completions", json=self.body(question, **fields), headers=headers
        )
        return reply.raise_for_status().json()

    @contextmanager
    def streaming(self, question, path="/v1/chat/completions", **fields):
        """The id of a response that has begun, and the rest of its lines."""
        body = self.body(question, stream=True, **fields)
        with self.server.http.stream("POST", path, json=body) as reply:
            lines = reply.iter_lines()
            first = next(line for line in lines if line.startswith("data: "))
            yield json.loads(first.removeprefix("data: "))["id"], lines

    @contextmanager
    def slowly(self):
        self._slow.touch()
        try:
            yield
        finally:
            self._slow.unlink()

    def on_bus(self, work):
        async def connected():
            async with aclosing(await attach(Settings(nats_url=self.server.nats_url), "tiny")) as bus:
                return await work(bus)

        return uvloop.run(connected())

    def history(self, name):
        async def work(bus):
            [found] = await find([bus], name)
            return await gather(*found)

        return self.on_bus(work)

    def ended(self, name):
        def history():
            found = self.history(name)
            return found.record.outcome and found.prompts and found

        return wait_until(history)


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = train_reciter(tmp_path_factory.mktemp("reciter"), REPLIES)
    slow = tmp_path_factory.mktemp("flags") / "slow"
    env = planting(Path(__file__).with_name("planted")) | {"SLOW_WHILE": str(slow)}
    markers = ("--reasoning-start", "<think>", "--reasoning-end", "</think>", "--reasoning-force", FORCE)
    flags = ("--served-model-name", "tiny", "--dtype", "float64", "--tool-call-start", "<tool_call>")
    with Server("--model", folder, *flags, *markers, env=env) as server:
        yield Scene(server, folder, slow)


def assert_healthy(history, tokens=None):
    checks = rerun(history, None)
    assert [(check.differences, check.skipped, check.notes) for check in checks] == [([], None, [])] * 2
    assert checks[0].tokens == checks[1].tokens == (tokens or checks[0].tokens) > 0


def test_a_fault_in_the_output_processor_is_named_with_its_offset(scene):
    reply = scene.chat("say", max_tokens=41)
    sent = reply["choices"][0]["token_ids"][5]
    found = answer("replay", reply["id"], *scene.at, status=3)
    assert found["first_difference"] == {
        "stage": "output-processor",
        "sample": 0,
        "offset": 5,
        "field": "token_ids",
        "recorded": sent,
        "replayed": sent - 1,
    }
    assert [len(stage["differences"]) for stage in found["stages"]] == [1, 0]


def test_a_fault_in_the_detokenizer_is_named_and_its_recording_shows_it_with_no_broker(scene, tmp_path):
    reply = scene.chat("say", min_tokens=2)
    assert reply["choices"][0]["message"]["content"] == "Hello, öln. Bye."
    live = run("replay", reply["id"], *scene.at, "--export", tmp_path / "bug.json")
    assert live.returncode == 3
    assert "The first difference is in the detokenizer, at offset 7 of sample 0, in text." in live.stdout
    assert 'replayed  "Köln. Bye."' in live.stdout
    offline = run("replay", tmp_path / "bug.json", "--data-dir", tmp_path / "nothing")
    assert (offline.returncode, offline.stdout) == (3, live.stdout)


def test_rows_that_a_stage_swallowed_are_a_difference_once_it_has_been_past_them(scene):
    with scene.streaming("say", max_tokens=43) as (name, _):
        [difference] = wait_until(lambda: rerun(scene.history(name), None)[0].differences)
    assert (difference.offset, difference.recorded) == (3, None)


def test_healthy_traffic_of_every_kind_has_no_difference(scene):
    kinds = [
        ("say", {"stop": ["n. B", "Hex"]}),
        ("say", {"logprobs": True, "top_logprobs": 3, "n": 3, **RANDOM}),
        ("think", {"thinking_token_budget": 4}),
        ("think", {"max_tokens": 6}),
        ("call", {"tools": TOOLS, "stop": ["utc"]}),
    ]
    with ThreadPoolExecutor(len(kinds)) as pool:
        replies = list(pool.map(lambda kind: scene.chat(kind[0], **kind[1]), kinds))
    assert replies[-1]["choices"][0]["finish_reason"] == "tool_calls"
    batch = {"prompt": ["say:", "think:"], "n": 2, "echo": True, "logprobs": 2, "max_tokens": 9}
    replies.append(scene.server.http.post("/v1/completions", json=batch).json())
    for reply in replies:
        assert_healthy(scene.ended(reply["id"]), reply["usage"]["completion_tokens"])
    assert answer("replay", replies[0]["id"], "--nats-url", scene.server.nats_url)["same"]


def test_a_trace_tells_reasoning_forced_and_answer_apart(scene):
    reply = scene.chat("think", thinking_token_budget=4, min_answer_tokens=0, max_tokens=16, ignore_eos=True)
    scene.ended(reply["id"])
    trace = answer("trace", reply["id"], *scene.at)
    [sample], [choice] = trace["samples"], reply["choices"]
    assert [token["id"] for token in sample["tokens"]] == choice["token_ids"]
    assert [token["kind"] for token in sample["tokens"]][:13] == ["reasoning"] * 5 + ["forced"] * 8
    assert [token["text"] for token in sample["tokens"]][:13] == ["", *"Let Enough.", ""]
    thoughts = [token for token in sample["tokens"] if token["kind"] != "answer"]
    assert len(thoughts) == reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert (sample["reasoning"], sample["finish"]["reasoning_end"]) == (
        choice["message"]["reasoning"],
        "budget",
    )
    assert len(trace["timeline"]["slices"]) == 8
    shown = run("trace", reply["id"].removeprefix("chatcmpl-"), *scene.at).stdout
    for part in ("prefill", "claim", "[start marker]", '"Enough." [end marker]', "finish: length"):
        assert part in shown, shown


def test_escapes_stay_text_in_both_commands(scene):
    reply = scene.chat("nasty", min_tokens=2, headers={"x-request-id": "nasty"})
    asked = scene.chat(NASTY, max_tokens=2)
    scene.ended(asked["id"])
    assert "\x1b[2J" in reply["choices"][0]["message"]["content"]
    for words in (
        ("trace", "nasty"),
        ("trace", asked["id"]),
        ("trace", "nasty", "--json"),
        ("replay", "nasty"),
        ("trace", NASTY),
    ):
        done = run(*words, *scene.at)
        shown = done.stdout + done.stderr
        assert shown.replace("\n", "").isprintable() and "red]" in shown and "202e" in shown, shown


def test_names_that_lead_to_several_requests_or_to_none(scene):
    ids = [scene.chat("say", headers={"x-request-id": "twice"})["id"] for _ in range(2)]
    done = run("trace", "twice", *scene.at)
    assert done.returncode == 1 and "2 requests have this name" in done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ids[::-1]
    assert [one["id"] for one in answer("trace", *scene.at)["requests"][:2]] == ids[::-1]
    assert "There is no request" in (line := complaint("replay", "chatcmpl-" + "0" * 24, *scene.at))
    assert "Records go back to 20" in line and "expired" in line


def test_a_refused_request_has_a_trace_that_says_why(scene):
    refusal = scene.server.http.post(
        "/v1/chat/completions", json=scene.body("x" * 2000), headers={"x-request-id": "long"}
    )
    shown = wait_until(lambda: run("trace", "long", *scene.at).stdout)
    assert "refused" in shown and refusal.json()["error"]["message"] in shown
    assert answer("replay", "long", *scene.at)["status"] == "refused"


def test_a_recording_is_private_and_holds_one_request(scene, tmp_path):
    with scene.slowly(), ExitStack() as streams:
        names = [
            streams.enter_context(
                scene.streaming("say", resumable=True, cache_salt="s", max_tokens=999, **RANDOM)
            )[0]
            for _ in range(5)  # two of them share a partition, and all share a route
        ]
        wait_until(lambda: len(scene.history(names[-1]).logs["text"]) > 3)
        assert "so far" in run("trace", names[0], *scene.at).stdout
        found = answer("replay", names[0], *scene.at, "--export", (path := tmp_path / "one.json"))
        assert found["same"] and found["status"] == "unfinished"
        for name in names:
            scene.server.http.delete(f"/v1/streams/{name}").raise_for_status()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and [*tmp_path.iterdir()] == [path]
    assert [name for name in names if name[-24:] in path.read_text()] == names[:1]
    history = json.loads(path.read_text())["history"]
    assert scene.on_bus(lambda bus: find_record(bus, names[0][-24:])).secret
    assert history["record"]["secret"] == "" and history["prompts"]["jobs"][0]["cache_salt"] is None
    for name in names:
        wait_until(lambda name=name: not rerun(scene.history(name), None)[1].notes)
        assert_healthy(scene.history(name))
    other = write_model(tmp_path / "other")
    assert "is not the one that served" in complaint("replay", path, "--tokenizer", other)
    assert "--tokenizer" in complaint("replay", path, "--tokenizer", tmp_path / "absent")


def test_replay_stores_nothing_on_the_bus(scene):
    async def ends(bus):
        return [await bus.end_of(stream) for stream in (*QUEUES, *LOGS)], len(
            await bus.link.js.streams_info()
        )

    name = scene.chat("say")["id"]
    scene.ended(name)
    wait_until(lambda: scene.server.metrics()["num_requests_running"] == 0)

    def stores_nothing():
        before = scene.on_bus(ends)
        assert answer("replay", name, *scene.at)["same"]
        return scene.on_bus(ends) == before

    assert any(stores_nothing() for _ in range(3))  # The server itself may store a record late.


def test_regenerating_gives_the_same_tokens_and_ends_thinking_where_it_ended(scene):
    steer = {"n": 2, "max_tokens": 60, **RANDOM}
    steer["logit_bias"] = {str(token): -100 for token in range(256, 300)}
    with ExitStack() as stack:
        with scene.slowly():
            name, lines = stack.enter_context(
                scene.streaming("", "/v1/completions", prompt="x<think>", **steer)
            )
            scene.server.http.post(f"/v1/streams/{name}/end_thinking").raise_for_status()
        assert any('"reasoning_end":"requested"' in line for line in list(lines))
    assert_healthy(scene.ended(name), 120)
    found = answer("replay", name, *scene.at, "--regenerate")
    assert (found["stages"][0]["stage"], found["stages"][0]["tokens"]) == ("executor", 120)
    again = scene.history(found["stages"][0]["notes"][0].split()[-1].rstrip("."))
    assert again.record.outcome.kind == "completed" and all(job.priority < 0 for job in again.prompts.jobs)


def test_regenerating_with_another_seed_names_the_executor(scene, tmp_path):
    name, path = scene.chat("say", max_tokens=60, **RANDOM)["id"], tmp_path / "seed.json"
    scene.ended(name)
    answer("replay", name, *scene.at, "--export", path)
    recording = json.loads(path.read_text())
    del recording["sha256"]
    [job] = recording["history"]["prompts"]["jobs"]
    job["samples"][0]["seed"] += 1
    path.write_text(json.dumps(recording))
    assert (
        answer("replay", path, *scene.at, "--regenerate", status=3)["first_difference"]["stage"] == "executor"
    )
    job["input_ids"][0] = 300
    path.write_text(json.dumps(recording))
    assert "does not fit" in complaint("replay", path, *scene.at, "--regenerate")


def test_an_interrupted_regeneration_is_aborted(scene):
    name = scene.chat("say", max_tokens=300, **RANDOM)["id"]
    scene.ended(name)
    words = [*TOKENBUS, "replay", name, *map(str, scene.at), "--regenerate"]
    with scene.slowly(), subprocess.Popen(words, env=environment()) as command:
        latest = wait_until(lambda: (one := answer("trace", *scene.at)["requests"][0]["id"]) != name and one)
        command.send_signal(signal.SIGINT)
        assert command.wait() == 130
        wait_until(lambda: "finish: abort" in run("trace", latest, *scene.at).stdout)


@pytest.mark.parametrize("victims", [("executor",), ("output-processor", "detokenizer")], ids="+".join)
def test_there_is_no_difference_across_a_failover(scene, victims):
    kinds = [
        ("think", {"thinking_token_budget": 6, "logprobs": True, "n": 2, "stop": ["zzzz"]}),
        ("call", {"tools": TOOLS}),
    ]
    with ExitStack() as streams:
        with scene.slowly():
            begun = [
                streams.enter_context(scene.streaming(question, max_tokens=150, ignore_eos=True, **fields))
                for question, fields in kinds
            ]
            wait_until(lambda: len(scene.history(begun[-1][0]).logs["text"]) > 10)
            for victim in victims:
                os.kill(scene.server.pids()[victim], signal.SIGKILL)
        assert all("data: [DONE]" in list(lines) for _, lines in begun)
    for name, _ in begun:
        assert_healthy(scene.ended(name))
    shown = run("trace", begun[-1][0], *scene.at).stdout
    assert ("resuming" in shown) == ("executor" in victims), shown


def test_a_request_that_a_log_has_partly_discarded_is_not_called_healthy(scene):
    async def trim(bus):
        [found] = await find([bus], name)
        middle = (await gather(*found)).logs["sampled"][5].position
        await bus.link.js.purge_stream(bus.streams.stream(SAMPLED), middle)

    name = scene.chat("say")["id"]
    scene.ended(name)
    scene.on_bus(trim)
    assert "The sampled log has discarded" in run("trace", name, *scene.at).stdout
    done = run("replay", name, *scene.at)
    assert done.returncode == 1 and "Cannot replay the output-processor" in done.stderr
    assert "detokenizer       the same" in done.stdout


def test_a_request_whose_gateway_died_has_a_trace(scene):
    with scene.slowly(), scene.streaming("say", background=True, max_tokens=200, **RANDOM) as (name, _):
        os.kill(scene.server.pids()["gateway"], signal.SIGKILL)
    trace = wait_until(lambda: (one := answer("trace", name, *scene.at))["samples"][0]["finish"] and one)
    assert trace["record"]["outcome"] is None and len(trace["samples"][0]["tokens"]) == 200
    assert trace["timeline"]["finished_time"] is not None
    assert_healthy(scene.history(name), 200)
