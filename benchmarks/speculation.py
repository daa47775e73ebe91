"""What drafts from an MTP head cost: in one step, and over a workload if they are useless.

    python benchmarks/speculation.py models/qwen3.5-27b-fp8

The weights are random, so this says nothing of acceptance. One engine serves every case, and runs without
its drafter for the plain ones.
"""

import argparse
import copy
import gc
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

from engine_direct import drive, job_of

from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.infra.settings import Settings, SpeculativeConfig
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab

DRAFTS, STEPS = 3, 48
LOADS = {"solo": replace(WORKLOADS["solo"], requests=1), "think": WORKLOADS["think"]}


@contextmanager
def without_drafter(engine):
    with (
        mock.patch.object(engine.worker, "speculation", None),
        mock.patch.object(engine.scheduler, "drafts", None),
    ):
        yield


def always(engine, drafts):
    return mock.patch.object(engine.scheduler.drafts, "choose", lambda *_: drafts)


def step_time(engine, workload):
    """Milliseconds from step to step, in the middle of the workload's output."""
    middle = workload.prompt_tokens + workload.output_tokens // 2
    jobs = [job_of(body) for body in replace(workload, prompt_tokens=middle).bodies([], {})]
    for job in jobs:
        engine.add(job, attempt=0)
    while len(engine.step()) < workload.streams:
        pass
    ends = []
    for _ in range(4 + STEPS):
        engine.step()
        ends.append(time.perf_counter())
    for job in jobs:
        engine.stop(job.rid)
    while engine.busy:
        engine.step()
    return 1e3 * (ends[-1] - ends[3]) / STEPS


def report_steps(engine, name, workload):
    with without_drafter(engine):
        plain = step_time(engine, workload)
    line = f"{name}: a plain step takes {plain:.2f} ms"
    for drafts in (DRAFTS, 0):
        with always(engine, drafts):
            took = step_time(engine, workload)
        line += f", and with {drafts} drafts {took:.2f} ({took / plain:.3f} times)"
    print(line, flush=True)


def report_loss(engine, card, name, workload):
    before, (seconds, _), after = engine.stats(), drive(engine, card, workload), engine.stats()
    with without_drafter(engine):
        plain, _ = drive(engine, card, workload)
    tokens = after.generation_tokens - before.generation_tokens
    print(
        f"{name}: {tokens / seconds:.1f} tokens a second with the head, and {tokens / plain:.1f} without "
        f"({plain / seconds - 1:+.1%}). {after.accepted_tokens - before.accepted_tokens} of "
        f"{after.draft_tokens - before.draft_tokens} drafts were accepted",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a model folder; its weights are not read")
    parser.add_argument("--num-gpu-blocks-override", type=int)
    arguments = parser.parse_args()
    folder = arguments.folder
    settings = Settings(
        model=str(folder),
        load_format="dummy",
        speculative_config=SpeculativeConfig(method="mtp", num_speculative_tokens=DRAFTS),
        max_model_len=2048,
        max_num_seqs=64,
        max_num_batched_tokens=512,
        num_gpu_blocks_override=arguments.num_gpu_blocks_override,
    )
    vocab = Vocab.load(folder)
    card = load_card(settings, folder, vocab)
    engine = load_engine(settings, card, folder, vocab, name="direct", progress=lambda _: None)
    new_policy = copy.copy(engine.scheduler.drafts)
    gc.freeze()  # as the server does
    for name, workload in LOADS.items():
        report_steps(engine, name, workload)
    for name, workload in LOADS.items():
        engine.scheduler.drafts = copy.copy(new_policy)
        report_loss(engine, card, name, workload)


if __name__ == "__main__":
    main()
