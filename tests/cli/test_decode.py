import json
import subprocess
import sys

import msgpack
import pytest

from tests.support.servers import TOKENBUS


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
