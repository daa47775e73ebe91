"""Qwen3-MoE against transformers, and, in FP8, against itself however it is scheduled."""

import os
import signal

import pytest
import torch

from tests.stages.executor.checkpoints import MOE, change_config, logprob_errors, save_checkpoint
from tests.stages.executor.fleet import fleet_of, new_engine
from tests.stages.executor.harness import DEVICE, Recorder, make_engine, make_job, random_tokens, run
from tests.stages.executor.io.test_pause import Halting
from tests.stages.executor.io.test_takeover import begin, job, thinker
from tests.stages.executor.test_engine import MARKERS, logprobs_of, varied_jobs
from tests.support.servers import eventually
from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.layers import moe, quantization

MIXED = MOE | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
MODELS = {
    "dense and sparse layers": MIXED,
    "stacked": MIXED | {"stacked": True},
    "every other layer, with shares as they are": MOE | {"decoder_sparse_step": 2, "norm_topk_prob": False},
    "one pick, a window and biases": MOE
    | {"num_experts_per_tok": 1, "use_sliding_window": True, "sliding_window": 21, "attention_bias": True},
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, tmp_path):
    assert logprob_errors(tmp_path, save_checkpoint(tmp_path, "Qwen3Moe", **MODELS[name])).max() < 2e-4


@pytest.mark.parametrize("original", [True, False])
def test_what_transformers_saves_is_read(original, tmp_path):
    reference = save_checkpoint(tmp_path, "Qwen3Moe", **MIXED)
    reference.save_pretrained(tmp_path, save_original_format=original)
    assert logprob_errors(tmp_path, reference).max() < 2e-4


def test_the_kernels_together_match_transformers_in_fp8(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: True)
    kernels = {
        quantization: ("widening_matmul", "grouped_matmul"),
        moe: ("matmul", "route", "group", "combine"),
    }
    for module, name in ((module, name) for module, names in kernels.items() for name in names):
        monkeypatch.setattr(module, name, getattr(module, name).kernel)
    reference = save_checkpoint(tmp_path, "Qwen3Moe", fp8=True, mlp_only_layers=[0], **MOE)
    assert logprob_errors(tmp_path, reference, 9, 2).max() < 2e-4


def test_random_weights_send_a_step_to_many_experts(tmp_path):
    save_checkpoint(tmp_path, "Qwen3Moe", **MOE)
    change_config(tmp_path, num_local_experts=64, num_experts_per_tok=4, num_hidden_layers=6)
    engine = make_engine(tmp_path, load_format="dummy", max_num_seqs=16)
    recorder = Recorder(engine, [make_job(random_tokens(12, seed), 8, [seed]) for seed in range(15)])
    for _ in range(3):
        recorder.step()
    counts = torch.stack([layer.mlp.counts for layer in engine.worker.runner.model.layers])
    assert (counts.sum(1) == 15 * 4).all()  # a row of padding counts for nothing
    assert (counts > 0).sum(1).float().mean() > 0.8 * 64 * (1 - (1 - 4 / 64) ** 15)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_experts_per_tok": 7}, "picks 7 of 6 experts"),
        ({"decoder_sparse_step": 0}, "one layer of every 0"),
        ({"moe_intermediate_size": 48}, "config.json implies"),
        ({"moe_intermediate_size": 2**34}, "Too little memory: the weights"),
    ],
)
def test_a_config_that_cannot_run_is_refused(changes, words, tmp_path):
    save_checkpoint(tmp_path, "Qwen3Moe", **MOE)
    change_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_checkpoint(folder, "Qwen3Moe", fp8=True, mlp_only_layers=[0], **MOE)
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    engine = make_engine(folder, MARKERS, enable_prefix_caching=False)
    return [run(engine, [one])[0] for one in varied_jobs()[:6]]


@pytest.mark.parametrize("paused", [False, True])
def test_a_sample_is_the_same_however_it_was_scheduled(paused, folder, alone):
    tight = {"speculative_ngram": 3, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 19}
    engine = make_engine(folder, MARKERS, **{} if paused else tight)
    results = run(Halting(engine, True, 9) if paused else engine, varied_jobs()[:6])
    for result, expected in zip(results, alone, strict=True):
        assert result.tokens == expected.tokens
        tolerance = 0 if DEVICE == "cuda" else 1e-9
        assert logprobs_of(result) == pytest.approx(logprobs_of(expected), rel=0, abs=tolerance)
    stats = engine.stats()
    assert paused or min(stats.preemptions, stats.prefix_cache_hits, stats.accepted_tokens) > 0


@pytest.mark.anyio
async def test_a_sample_survives_its_executor(broker, folder):
    jobs = [thinker(60), job(120)]
    async with fleet_of(broker, folder) as fleet:
        first, _ = await fleet.join(pace=0.02)
        await begin(fleet, jobs)
        os.kill(first.pid, signal.SIGKILL)
        await eventually(lambda: first.exitcode is not None)
        await fleet.join()
        replies = await fleet.finish(*jobs)
    assert len({claim.executor for claim in fleet.claims}) == 2
    assert [reply.tokens for reply in replies] == [one.tokens for one in run(new_engine(folder), jobs)]
