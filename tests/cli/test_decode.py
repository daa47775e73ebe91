"""`tokenbus decode`, alone and as the NATS CLI runs it.

`nats ... --translate CMD` splits CMD into words, and runs it without a shell for each message. The
payload is its input, and its output and errors are shown together.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import msgpack
import nats
import pytest

from tests.cli.debugging import HOSTILE, is_harmless
from tests.support.messages import job, new_rid, rows, tokenize_request
from tests.support.servers import TOKENBUS, environment, own_bus


def decode(payload):
    return subprocess.run([*TOKENBUS, "decode"], input=payload, capture_output=True)


def test_any_message_becomes_one_line_of_strict_json_and_nothing_else():
    text = "한\x1b[2J\x9b"
    done = decode(msgpack.packb({"text": text, "piece": b"a\xf0", 5: [float("-inf"), None, True]}))
    assert (done.returncode, done.stderr, done.stdout.count(b"\n")) == (0, b"", 1)
    assert json.loads(done.stdout) == {"text": text, "piece": "a\\xf0", "5": ["-inf", None, True]}
    assert done.stdout.decode().strip().isprintable()


@pytest.mark.parametrize("payload", [b"", b"\xc1", b"\x01\x02", b"\x91" * 5000])
def test_what_is_not_one_message_gets_one_line(payload):
    done = decode(payload)
    assert (done.returncode, done.stdout) == (1, b"")
    [line] = done.stderr.splitlines()
    assert b"not one msgpack message" in line


def test_it_starts_without_the_heavy_imports():
    command = [sys.executable, "-X", "importtime", "-m", "tokenbus", "decode"]
    done = subprocess.run(command, input=b"\x01", capture_output=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.decode().splitlines()}
    assert "msgpack" in imported
    assert not imported & {"typer", "rich", "nats", "msgspec", "asyncio"}


RECIPES = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()
MODEL = "Qwen/Qwen3-8B"


def translate(command, payload):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(
        shlex.split(command), input=payload, env=environment({"PATH": path}), check=True, **merged
    )
    assert is_harmless(done.stdout.decode())
    return json.loads(done.stdout)


@pytest.mark.anyio
async def test_the_recipes_name_real_streams_whose_messages_their_command_shows(broker):
    (command,) = set(re.findall(r'--translate "([^"]+)"', RECIPES))
    rid = new_rid()
    async with own_bus(broker, model=MODEL) as bus, await nats.connect(broker) as client:
        for message in (tokenize_request(HOSTILE), job(), rows([rid])):
            await bus.send(message)
        streams = client.jetstream()
        prefix = re.search(r"^BUS=(\S+)", RECIPES, re.MULTILINE)[1]
        for name in re.findall(r"tokenbus_\$\{BUS\}_([a-z-]+)", RECIPES):
            await streams.stream_info(f"tokenbus_{prefix}_{name}")
        for name, key in re.findall(r"tokenbus\.\$BUS\.([a-z-]+)\.(\w+)", RECIPES):
            assert await streams.find_stream_name_by_subject(f"tokenbus.{prefix}.{name}.{key}")
        shown = {
            name: translate(command, (await streams.get_msg(f"tokenbus_{prefix}_{name}", 1)).data)
            for name in ("requests", "jobs", "sampled")
        }
    assert shown["requests"]["prompt"]["text"] == HOSTILE
    assert (shown["jobs"]["type"], shown["jobs"]["input_ids"]) == ("TokenizedGenerateReqInput", [3, 4, 5])
    assert (shown["sampled"]["rids"], shown["sampled"]["token_ids"]) == ([rid], [[7]])
