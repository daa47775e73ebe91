"""The README's demonstration, taken from its text and run on the model that it is written for."""

import re
import subprocess
import sys

from tests.docs.pages import DEMONSTRATION, ROOT, commands_in
from tests.support.servers import TOKENBUS, Server, environment, wait_until

PROGRAMS = {"python": [sys.executable], "tokenbus": TOKENBUS}


def test_a_stream_outlives_its_executor_and_the_trace_shows_the_takeover():
    # In float32 the README's text does not depend on the processor.
    with Server("--dtype", "float32", "--standby") as server:
        wait_until(lambda: "the standby of the executor is ready" in server.log, 240)
        executor, outputs, response_id = server.pids()["executor"], [], None
        env = environment({"TOKENBUS_DATA_DIR": str(server.data_dir)})
        for command in commands_in(DEMONSTRATION):
            program, *words = command.words
            given = {"http://127.0.0.1:8000": server.url, "ID": response_id}
            words = [*PROGRAMS[program], *(given.get(word, word) for word in words)]
            assert all(word == server.url for word in words if "://" in word), (
                f"{command} names another server"
            )
            done = subprocess.run(words, env=env, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}: {done.stderr}"
            outputs.append(done.stdout)
            response_id = response_id or re.search(r"cmpl-\w+", done.stdout)[0]
        assert server.pids()["executor"] != executor
        assert "the executor was killed by signal 9; its standby takes over" in server.log

    streamed, trace, replay = outputs
    reply = streamed.partition("\n\nThe longest pause")[0]
    assert "[kill -9 executor]" in reply
    assert words_of(reply) in words_of(DEMONSTRATION.text)
    first, second = re.findall(r"claim +by (executor-\w+)(, resuming)?", trace)
    assert first[0] != second[0] and second[1]
    assert words_of(replay.partition("\n")[2]) in words_of(DEMONSTRATION.text)


def words_of(text):
    """Without the place of the kill, which depends on how tokens fell into chunks."""
    return " ".join(text.replace(" [kill -9 executor]", "").split())
