"""lm-eval's `local-completions` against its `hf` back end, sample by sample. The tasks are model-written."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import MODEL

pytestmark = pytest.mark.timeout(1200)

TASKS = ("tokenbus_choose", "tokenbus_write", "tokenbus_read")
WINDOW = 64
"""Shorter than one passage, so that it is read in several windows."""


@pytest.fixture(scope="module")
def evaluate(offline, tmp_path_factory):
    def evaluate(backend, arguments, batch_size=1):
        """Each task's scores, and what the model gave for each of its requests."""
        output = tmp_path_factory.mktemp("lm-eval")
        command = [sys.executable, "-m", "lm_eval", "--model", backend, "--model_args", arguments]
        command += ["--tasks", ",".join(TASKS), "--include_path", ".", "--device", "cpu"]
        command += ["--log_samples", "--output_path", output, "--batch_size", str(batch_size)]
        subprocess.run(command, cwd=Path(__file__).with_name("tasks"), env=offline, check=True)
        results = json.loads(next(output.rglob("results_*.json")).read_text())["results"]
        return {task: (scores_in(results[task]), answers_in(output, task)) for task in TASKS}

    return evaluate


def scores_in(result):
    return {name: value for name, value in result.items() if name.endswith(",none") and "stderr" not in name}


def answers_in(output, task):
    lines = next(output.rglob(f"samples_{task}_*.jsonl")).read_text().splitlines()
    samples = sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])
    return [answer for sample in samples for answer in sample["filtered_resps"]]


def split(answers):
    return [float(logprob) for logprob, _ in answers], [is_greedy for _, is_greedy in answers]


@pytest.fixture(scope="module")
def reference(evaluate):
    return evaluate("hf", f"pretrained={MODEL},dtype=float32,max_length={WINDOW}")


def test_the_scores_are_those_of_transformers(smollm, evaluate, reference):
    length = WINDOW + 2  # For an API, it keeps two tokens in reserve.
    arguments = f"model={MODEL},base_url={smollm.url}/v1/completions,max_length={length},num_concurrent=4"
    served = evaluate("local-completions", arguments, batch_size=4)
    for task in TASKS:
        print(task, served[task][0], reference[task][0])
        assert served[task][0] and served[task][0] == pytest.approx(reference[task][0], rel=1e-4)
    (choices, texts, passages), expected = ([run[task][1] for task in TASKS] for run in (served, reference))
    assert texts == expected[1]
    assert split(choices)[1] == split(expected[0])[1]
    ours = [*split(choices)[0], *map(float, passages)]
    theirs = [*split(expected[0])[0], *map(float, expected[2])]
    print("the largest difference:", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    assert ours == pytest.approx(theirs, rel=1e-5, abs=1e-3)
