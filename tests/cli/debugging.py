"""What the tests of the debugging commands share: a small server, load on it, and the commands."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.stages.tokenizer.models import write_model
from tests.support.servers import TOKENBUS, Server, environment, wait_until

SHAPE = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 1}
SHAPE |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
SHAPE |= {"max_position_embeddings": 32768}
HOSTILE = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e[bold red]x[/]:smile:"


def tiny_server(folder, *flags, **options):
    model = write_model(folder / "model", config=SHAPE)
    flags = ("--model", model, "--load-format", "dummy", "--served-model-name", "tiny", *flags)
    return Server(*flags, env={"OMP_NUM_THREADS": "1"}, **options)


def tokenbus(*words, env=None, **options):
    options = {"stdin": subprocess.DEVNULL} | options
    command = [*TOKENBUS, *map(str, words)]
    return subprocess.run(
        command, env=environment(env), capture_output=True, text=True, timeout=120, **options
    )


def json_of(*words, **options):
    """The lines of a command that succeeds."""
    done = tokenbus(*words, "--json", **options)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def refusal_of(*words, **options):
    done = tokenbus(*words, **options)
    assert done.returncode != 0 and not done.stdout
    (line,) = done.stderr.splitlines()
    return line


def complete(server, prompt="Hello", max_tokens=8, **fields):
    body = {"model": "tiny", "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return server.http.post("/v1/completions", json=body | fields)


@contextmanager
def under_load(server, clients, max_tokens):
    """Each client sends one request after another, and all of them must succeed."""
    over, served = threading.Event(), []

    def client():
        while not over.is_set():
            reply = complete(server, max_tokens=max_tokens)
            assert reply.status_code == 200, reply.text
            assert reply.json()["usage"]["completion_tokens"] == max_tokens
            served.append(reply.json()["id"])

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            wait_until(lambda: served or any(one.done() for one in running))
            yield served
        finally:
            over.set()
        for one in running:
            one.result()


def is_harmless(output):
    return all(line.isprintable() for line in output.split("\n"))
