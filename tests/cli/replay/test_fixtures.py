"""Stored formats are promises: a recording and a data folder that were written earlier still open, whole."""

import codecs
import json
import shutil
from contextlib import aclosing

import msgspec
import pytest
from msgspec.structs import replace

from tests.cli.replay.commands import answer, complaint, run
from tests.fixtures.make import FOLDER, RECORDED, RECORDING, REPLIES
from tests.fixtures.server import unpack
from tests.support.servers import MODEL
from tokenbus.cli import recording
from tokenbus.cli.trace import show_trace
from tokenbus.infra.bus.catalog import attach
from tokenbus.infra.bus.reads import message_at, stream_info
from tokenbus.infra.bus.streams import LOGS
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.offline_broker import reading
from tokenbus.infra.settings import Settings
from tokenbus.schemas.pooling import InputGroup, TextPair
from tokenbus.schemas.requests import TextPrompt

SENT = json.loads(REPLIES.read_bytes())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unpack(FOLDER, tmp_path_factory.mktemp("data"))


@pytest.fixture
def url(folder):
    with reading(folder) as url:
        yield url


def within(old, new):
    """Whether `new` has all that `old` has. It may have gained fields."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return old == new


def assert_is_what_the_client_got(trace, reply):
    assert (trace["id"], trace["status"], trace["discarded"]) == (reply["id"], "completed", [])
    for sample, choice in zip(trace["samples"], reply["choices"], strict=True):
        message = choice.get("message", {"content": choice.get("text")})
        assert [token["id"] for token in sample["tokens"]] == choice["token_ids"]
        assert (sample["text"], sample["reasoning"]) == (
            message["content"] or "",
            message.get("reasoning") or "",
        )
        assert sample["finish"]["reason"] == choice["finish_reason"]


def test_the_recording_opens_whole_and_replays_with_no_broker():
    read = json.loads(msgspec.json.encode(recording.read(RECORDING)))
    assert within(json.loads(RECORDING.read_bytes())["history"], read)
    usage = SENT[RECORDED]["usage"]
    assert [stage["tokens"] for stage in answer("replay", RECORDING)["stages"]] == [
        usage["completion_tokens"]
    ] * 2
    trace = answer("trace", RECORDING)
    assert_is_what_the_client_got(trace, SENT[RECORDED])
    tokens = trace["samples"][0]["tokens"]
    assert "".join(token["text"] for token in tokens if token["kind"] == "forced") == " Time is up.\n"
    thoughts = usage["completion_tokens_details"]["reasoning_tokens"]
    assert [token["kind"] == "answer" for token in tokens].index(True) == thoughts


@pytest.mark.parametrize("label", SENT)
def test_each_request_in_the_data_folder_is_as_its_client_got_it(folder, label):
    assert_is_what_the_client_got(answer("trace", label, "--data-dir", folder), SENT[label])
    assert answer("replay", SENT[label]["id"], "--data-dir", folder)["same"]


@pytest.mark.anyio
async def test_every_message_in_the_data_folder_can_be_read(url):
    count = 0
    async with aclosing(await attach(Settings(nats_url=url), MODEL)) as bus:
        streams = {info.config.name for info in await bus.link.js.streams_info()}
        for log in (log for log in LOGS if bus.streams.stream(log) in streams):
            for position in range(1, (await stream_info(bus, log)).state.last_seq + 1):
                stored = await bus.link.js.get_msg(bus.streams.stream(log), position)
                read = msgspec.msgpack.encode(await message_at(bus, log, position))
                assert within(msgspec.msgpack.decode(stored.data), msgspec.msgpack.decode(read))
                count += 1
    assert count > 3 * SENT[RECORDED]["usage"]["completion_tokens"] / 2


def test_a_stopped_server_cannot_regenerate(folder):
    assert "needs a running server" in complaint("replay", RECORDED, "--data-dir", folder, "--regenerate")


@pytest.mark.parametrize("log", ["sampled", "tokens", "text"])
def test_a_log_that_has_lost_its_end_is_not_blamed_on_a_stage(folder, tmp_path, log):
    copy = shutil.copytree(folder, tmp_path / "data")
    [block] = copy.glob(f"jetstream/*/streams/*_{log}/msgs/*.blk")
    block.write_bytes(block.read_bytes()[:1500])
    assert answer("trace", RECORDED, "--data-dir", copy)["discarded"] == [log]
    assert f"the {log} log has discarded" in complaint("replay", RECORDED, "--data-dir", copy)


def test_a_file_does_not_hide_a_request_of_its_name_unless_it_is_a_recording(folder, tmp_path):
    def found():
        return run("trace", "batch", "--data-dir", folder, cwd=tmp_path).stdout.split()[0]

    (tmp_path / "batch").write_text("notes")
    assert found() == SENT["batch"]["id"]
    (tmp_path / "batch").write_bytes(codecs.BOM_UTF8 + RECORDING.read_bytes())
    assert found() == SENT[RECORDED]["id"]
    assert "Cannot read absent.json" in complaint("trace", "absent.json", "--data-dir", folder)
    assert "is a folder" in complaint("trace", folder, "--data-dir", folder)


@pytest.mark.parametrize("words", [("trace",), ("tail", "--request")])
def test_an_unknown_id_says_where_it_was_sought_and_where_else_to_look(folder, words):
    line = complaint(*words, "req-" + "0" * 24, "--data-dir", folder, "--model", MODEL)
    assert MODEL in line and "expired" in line and "--request-log" in line


def test_a_missing_row_is_told_in_words(tmp_path):
    history = recording.read(RECORDING)
    kept = [entry for entry in history.logs["text"] if getattr(entry.message, "offsets", None) != [3]]
    recording.write(replace(history, logs=history.logs | {"text": kept}), path := tmp_path / "gap.json")
    shown = run("replay", path).stdout
    assert "recorded  no token until offset 4" in shown and "replayed  a token" in shown


@pytest.mark.parametrize(
    ("prompt", "shown"),
    [
        (TextPrompt(text="more", history=[5, 6]), ', 2 of them from earlier turns: "more"\n'),
        (InputGroup(inputs=["a\nb", [1, 2]], param=""), ', 2 inputs:\n  "a\\nb"\n  "1 2"\n'),
        (InputGroup(inputs=[TextPair(query="q", document="d")], param=""), 'query "q", document "d"'),
        (InputGroup(inputs=["a"] * 20, param=""), '  "a"\n  and 12 more\n'),
    ],
)
def test_a_trace_shows_what_a_prompt_is_made_of(capsys, prompt, shown):
    history = recording.read(RECORDING)
    prompts = replace(history.prompts, request=replace(history.prompts.request, prompts=[prompt]))
    show_trace(replace(history, prompts=prompts), every_row=False, as_json=False)
    assert shown in capsys.readouterr().out


def unsigned(content):
    return json.dumps(json.loads(content) | {"sha256": None}, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda content: b"", "is not a recording"),
        (lambda content: b'{"messages": []}', "is not a recording"),
        (lambda content: content[: len(content) // 2], "is damaged"),
        (lambda content: content.replace(b"K\xc3\xb6ln", b"K\xff\xb6ln"), "is damaged"),
        (lambda content: content.replace(b'"offsets":[3]', b'"offsets":[4]'), "checksum"),
        (lambda content: content.replace(b'"version":1', b'"version":2', 1), "Upgrade tokenbus"),
        (lambda content: unsigned(content).replace(b'"offsets":[3]', b'"offsets":[]'), "differ in length"),
        (lambda content: unsigned(content).replace(b'"sampled":[', b'"other":['), "lacks the sampled log"),
        (lambda content: unsigned(content).replace(b'"n":1', b'"n":99999999'), "`n` is 99999999"),
    ],
)
def test_a_damaged_or_newer_recording_gets_a_clear_error(tmp_path, spoil, problem):
    (path := tmp_path / "spoilt.json").write_bytes(spoil(RECORDING.read_bytes()))
    with pytest.raises(StartupError, match=problem):
        recording.read(path)


def test_a_recording_may_be_reformatted_and_exported_again(tmp_path):
    (pretty := tmp_path / "pretty.json").write_bytes(msgspec.json.format(RECORDING.read_bytes()))
    recording.write(history := recording.read(pretty), pretty)
    assert recording.read(pretty) == history == recording.read(RECORDING)
    for path, problem in ((tmp_path, "something else"), (tmp_path / "no" / "file", "Cannot write")):
        with pytest.raises(StartupError, match=problem):
            recording.write(history, path)
    assert "Cannot read" in complaint("trace", tmp_path / "absent.json")
    assert "name of a file" in run("replay", RECORDING, "--export", "-", cwd=tmp_path).stderr
