"""A model that is split among ranks, against transformers and against one rank.

On a GPU the second comparison is of bits, for 2, 4 and 8 ranks.
"""

import os
import sys
import threading
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.e2e.recovery.network import Network
from tests.stages.executor.checkpoints import MOE, change_config, save_checkpoint
from tests.stages.executor.harness import (
    DEVICE,
    VOCAB,
    Recorder,
    make_engine,
    make_job,
    random_tokens,
    run,
    save_model,
    worst_error,
)
from tests.stages.executor.hybrids import save_published
from tests.stages.executor.latents import save_latent
from tests.stages.executor.parallel.threads import connect, split_engine
from tests.stages.executor.quantized.writers import Awq, Fp8, Gptq, Packed, shared_order
from tests.stages.executor.windowed import save_windowed
from tests.support.servers import at_once
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import SpeculativeConfig
from tokenbus.kernels.backend import triton
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.layers import quantization
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.parallel.workers import follow
from tokenbus.stages.executor.sharing.sharing import Exporter, Importer
from tokenbus.stages.executor.weights import CheckpointWeights
from tokenbus.stages.executor.worker.device import choose_device

ON_GPU = DEVICE == "cuda"
MODELS = {
    "dense": partial(save_checkpoint, family="Qwen2"),
    "experts": partial(save_checkpoint, family="Qwen3Moe", **MOE),
    "hybrid": partial(save_published, kind="sparse"),
    "latent": partial(save_latent, kind="glm-5.2"),
}
BLOCKS = 8 if ON_GPU else 2
"""Of 128 rows in a projection, so that FP8 can be split among as many ranks."""
WIDE = {
    "hidden_size": 128 * BLOCKS,
    "intermediate_size": 128 * (BLOCKS + 1),
    "head_dim": 128,
    "num_attention_heads": 2 * BLOCKS,
    "num_key_value_heads": BLOCKS,
    "attention_bias": True,
    "mlp_only_layers": [0],
    "num_experts": BLOCKS + 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
}
wide = partial(save_checkpoint, family="Qwen3Moe", **WIDE)


def save_mxfp4(folder):
    save_windowed(folder, "gpt-oss")
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 124, (count, rows, inputs // 32), dtype=torch.uint8)
    save_file({name: one.clone() for name, one in tensors.items()}, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "mxfp4"})


CASES = {
    "unquantized": (wide, {}),
    "tied": (partial(save_model, family="Llama", tie_word_embeddings=True, mlp_bias=True), {}),
    "gpt-oss": (partial(save_windowed, kind="gpt-oss"), {}),
    "gemma with experts": (partial(save_windowed, kind="gemma with experts"), {}),
    "small gemma": (partial(save_windowed, kind="small gemma"), {}),
    "latent": (MODELS["latent"], {}),
    "hybrid with drafts": (
        MODELS["hybrid"],
        {"load_format": "dummy", "speculative_config": SpeculativeConfig(method="mtp")},
    ),
    "fp8": (partial(wide, fp8=True), {}),
    "fp8 with stacked experts": (partial(wide, fp8=True, stacked=True), {}),
    "fp8 at load": (wide, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    "fp8 by channel": (partial(wide, writer=Fp8("channel")), {}),
    "fp8 by tensor": (partial(wide, writer=Fp8("tensor")), {}),
    "awq": (partial(wide, writer=Awq(128), also=["lm_head"]), {}),
    "gptq": (partial(wide, writer=Gptq(64, symmetric=False, order=shared_order)), {}),
    "compressed-tensors": (partial(wide, writer=Packed(symmetric=False, order=shared_order)), {}),
    "mxfp4": (save_mxfp4, {}),
}


@pytest.fixture(autouse=True)
def launches_in_turn(monkeypatch):
    """Or every rank's thread would compile each kernel."""
    lock, launch = threading.Lock(), triton.JITFunction.run

    def in_turn(*arguments, **options):
        with lock:
            return launch(*arguments, **options)

    monkeypatch.setattr(triton.JITFunction, "run", in_turn)


@pytest.fixture(scope="module")
def network():
    with Network() as network:
        for rank in range(4):
            network.add(str(rank))
        yield network


@pytest.mark.parametrize("kind", MODELS)
def test_ranks_in_separate_namespaces_match_transformers(kind, network, tmp_path):
    reference = MODELS[kind](tmp_path)
    for size in (2, 4):
        with split_engine(partial(make_engine, tmp_path), size, network, dtype="float32") as engine:
            assert worst_error(engine, reference) < 5e-4


def outcome(engine):
    """The tokens of two sequences, and every logprob at each of their positions."""
    everything = LogprobParams(token_ids=list(range(VOCAB)), prompt_from=0)
    results = run(engine, [make_job(random_tokens(size, size), 4, logprobs=everything) for size in (30, 9)])
    positions = [at for result in results for at in result.prompt_logprobs[1:] + result.logprobs]
    logprobs = torch.tensor([[entry.logprob for entry in at.chosen] for at in positions])
    return [result.tokens for result in results], logprobs


def check_against_one_rank(case, tmp_path):
    save, settings = CASES[case]
    save(tmp_path)
    settings = settings | {"enforce_eager": True, "block_size": 64 if ON_GPU else 16}
    tokens, logprobs = outcome(make_engine(tmp_path, **settings))
    for size in (2, 4, 8) if ON_GPU else (2,):
        with split_engine(partial(make_engine, tmp_path), size, **settings) as engine:
            split_tokens, split_logprobs = outcome(engine)
        assert split_tokens == tokens
        torch.testing.assert_close(split_logprobs, logprobs, rtol=0, atol=0 if ON_GPU else 1e-6)


@pytest.mark.parametrize("case", CASES)
def test_ranks_give_what_one_gives(case, tmp_path):
    check_against_one_rank(case, tmp_path)


@pytest.mark.skipif(ON_GPU, reason="a GPU has these forms anyway")
@pytest.mark.parametrize("case", ["fp8", "fp8 by channel", "gptq", "mxfp4"])
def test_so_they_do_in_the_forms_that_a_gpu_keeps(case, rounded_activations, monkeypatch, tmp_path):
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: True)
    check_against_one_rank(case, tmp_path)


@pytest.mark.parametrize("case", ["unquantized", "fp8 with stacked experts", "gptq"])
def test_a_rank_reads_and_caches_only_its_share(case, tmp_path, monkeypatch):
    CASES[case][0](tmp_path)
    sizes = []

    def counted(read):
        def count(self, name, *shape, **part):
            tensor = read(self, name, *shape, **part)
            if "_proj" in name and not name.endswith("g_idx"):
                sizes.append(tensor.numel())
            return tensor

        return count

    for method in ("get", "stored"):
        monkeypatch.setattr(CheckpointWeights, method, counted(getattr(CheckpointWeights, method)))
    whole = make_engine(tmp_path, enforce_eager=True).worker.runner.caches[0].keys
    by_one = sum(sizes)
    with split_engine(partial(make_engine, tmp_path), 2) as engine:
        assert 2 * engine.worker.runner.caches[0].keys.numel() == whole.numel()
    assert sum(sizes) - by_one == by_one


def test_ranks_stay_in_step_through_grammars_preemption_and_pauses(tmp_path):
    save_model(tmp_path)
    options = [
        {"temperature": 1, "grammar": "start: /[a-f]{60}/"},
        {"temperature": 1, "grammar": "start: ("},
        {"temperature": 0.8, "top_p": 0.9, "presence_penalty": 1, "logit_bias": [(3, 2)]},
    ]
    settings = {"max_model_len": 64, "num_gpu_blocks_override": 7, "speculative_ngram": 2, "eos": (255,)}

    def tokens_of(engine):
        jobs = [make_job(random_tokens(20, 1), 24, (1, 2), sampling) for sampling in options]
        recorder = Recorder(engine, jobs)
        for _ in range(5):
            recorder.step()
        with engine.emptied():
            pass
        results = recorder.finish()
        assert engine.stats().preemptions and len(results[jobs[0].rid].tokens) == 24
        return [results[sample.rid].tokens for job in jobs for sample in job.samples]

    with split_engine(partial(make_engine, tmp_path), 2, **settings) as engine:
        assert tokens_of(engine) == tokens_of(make_engine(tmp_path, **settings))


def test_ranks_that_differ_are_refused_by_name():
    def refused(ranks, dtype):
        with pytest.raises(StartupError, match=r"Ranks 0 and 1 differ in their --dtype\."):
            ranks.agree("flags", {"--nnodes": 2, "--dtype": dtype})

    first, second = connect(2)
    at_once(partial(refused, first, "float16"), partial(refused, second, "bfloat16"))


def test_a_definition_from_transformers_is_refused(tmp_path):
    save_model(tmp_path)
    with pytest.raises(StartupError, match="Leave out --tensor-parallel-size"):
        make_engine(tmp_path, ranks=Ranks(0, 2, sys.exit), tensor_parallel_size=2, model_impl="transformers")


@pytest.mark.parametrize("kind", MODELS)
def test_a_standby_has_each_ranks_share_and_gives_the_same_bits(kind, tmp_path):
    MODELS[kind](tmp_path)
    device, files, importers = choose_device(DEVICE), {}, []

    def first(ranks, **settings):
        engine = make_engine(tmp_path, ranks=ranks, sharing=(exporter := Exporter(device, ranks)), **settings)
        files[ranks.rank] = [*map(os.dup, exporter.files())]
        return engine

    def standby(ranks, **settings):
        importers.append(importer := Importer(files[ranks.rank], device, ranks))
        engine = make_engine(tmp_path, ranks=ranks, sharing=importer, **settings)
        if ranks.rank:
            follow(engine.worker, ranks)
        importer.take_over()
        return engine

    results = []
    for build in (first, standby):
        with split_engine(build, 2) as engine:
            [result] = run(engine, [make_job(random_tokens(40, seed=1), 6, logprobs=LogprobParams())])
        results.append((result.tokens, result.logprobs))
    assert results[0] == results[1]
    assert not any(importer.reads_checkpoint for importer in importers)
