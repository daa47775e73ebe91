"""Runs the debugging commands as a person does."""

import json
import subprocess

from tests.support.servers import TOKENBUS, environment


def run(*words, **how):
    return subprocess.run(
        [*TOKENBUS, *map(str, words)], env=environment(), capture_output=True, text=True, timeout=120, **how
    )


def answer(*words, status=0):
    done = run(*words, "--json")
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def complaint(*words):
    """The one line of a command that fails."""
    done = run(*words)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and line.startswith("error: ")
    return line
