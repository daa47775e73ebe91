"""A tiny Qwen3.5 with a trained MTP head, served with no flag."""

import os
import signal

import pytest

from tests.cli.debugging import json_of, tokenbus
from tests.gateway.calls import wait_until_idle
from tests.stages.executor.speculation.heads import TEXT, save_with_head
from tests.support.servers import Server

HOT = {"prompt": TEXT[:8], "max_tokens": 200, "temperature": 8, "seed": 1, "logprobs": 0}
"""The shared noise makes many drafts right, though not all."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    save_with_head(folder := tmp_path_factory.mktemp("mtp"), trained=True)
    with Server("--model", folder, "--dtype", "float64", env={"OMP_NUM_THREADS": "1"}) as running:
        yield running


def complete(server, **fields):
    return server.client.completions.create(
        model=server.model, extra_body={"return_token_ids": True}, **fields
    )


@pytest.mark.parametrize(("known", "cached"), [(40, 0), (45, 32)])
def test_drafts_of_the_learned_text_are_accepted_and_reported(server, known, cached):
    before = wait_until_idle(server)
    reply = complete(server, prompt=TEXT[:known], max_tokens=len(TEXT) - known, temperature=0)
    assert reply.choices[0].token_ids == TEXT[known:]
    added = {name: value - before.get(name, 0) for name, value in wait_until_idle(server).items()}
    accepted, tokens = added["spec_decode_num_accepted_tokens_total"], added["generation_tokens_total"]
    assert added["prefix_cache_hits_total"] == cached
    assert accepted > 0.9 * added["spec_decode_num_draft_tokens_total"]
    assert accepted > 2.7 * added["spec_decode_num_drafts_total"]

    trace = "trace", reply.id, "--data-dir", server.data_dir
    pace = json_of(*trace)[0]["samples"][0]["tokens_per_step"]
    assert pace == tokens / (tokens - accepted) > 3
    assert f"sample 0, {pace:.2f} tokens a step" in tokenbus(*trace).stdout


def test_a_kill_among_drafts_changes_no_token_or_logprob(server):
    [expected] = complete(server, **HOT).choices
    executor, tokens, logprobs = server.pids()["executor"], [], []
    for chunk in complete(server, **HOT, stream=True):
        [choice] = chunk.choices
        tokens += choice.token_ids or []
        logprobs += choice.logprobs.token_logprobs if choice.logprobs else []
        if executor and len(choice.token_ids or []) > 1:
            os.kill(executor, signal.SIGKILL)
            executor = None
    assert tokens == expected.token_ids
    assert logprobs == pytest.approx(expected.logprobs.token_logprobs, abs=1e-6)
    [trace] = json_of("trace", chunk.id, "--data-dir", server.data_dir)
    assert [entry["message"]["type"] for entry in trace["logs"]["sampled"]].count("Claim") == 2
