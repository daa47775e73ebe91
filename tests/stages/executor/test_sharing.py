"""A standby's engine over the first one's memory, in one process: on the GPU where there is one."""

import gc
import os
import shutil
from functools import partial

import numpy as np
import pytest
import torch

from tests.stages.executor.checkpoints import MOE, save_checkpoint
from tests.stages.executor.harness import (
    DEVICE,
    Recorder,
    make_engine,
    make_job,
    random_tokens,
    run,
    save_model,
)
from tests.stages.executor.hybrids import save_published
from tests.stages.executor.latents import save_latent
from tests.stages.executor.lora.adapters import save_adapter
from tests.stages.executor.pooling import tiny
from tests.stages.executor.quantized.writers import Gptq, shared_order
from tests.stages.executor.speculation.heads import save_with_head
from tests.stages.executor.windowed import save_windowed
from tests.stages.tokenizer.models import Served
from tests.support.images import chat_of, picture, save_tiny
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings, SpeculativeConfig
from tokenbus.kernels.gemm import cpu
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.layers import quantization
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.sharing import placement, segments, sharing
from tokenbus.stages.executor.sharing.sharing import Exporter, Importer
from tokenbus.stages.executor.worker import memory
from tokenbus.stages.executor.worker.device import choose_device

GIB = 2**30
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "moe_intermediate_size": 128}


def new_exporter():
    return Exporter(choose_device(DEVICE))


def importer_of(exporter):
    files = [*map(os.dup, exporter.files())]
    assert not exporter.problem
    return Importer(files, choose_device(DEVICE))


def job(engine):
    adapter = engine.worker.adapters and engine.worker.adapters.named[0]
    return make_job(random_tokens(40, seed=1), 6, logprobs=LogprobParams(), adapter=adapter)


def check_takeover(build, job_for=job, before_standby=lambda: None):
    """The standby is made in mid-sequence, and takes over a cache that is full of NaN."""
    gc.collect()  # Unmapping an earlier test's segments would spoil a graph's capture.
    [expected] = run(plain := build(), [job_for(plain)])
    first = build(sharing=(exporter := new_exporter()))
    running = Recorder(first, [job_for(first)])
    for _ in range(2):
        running.step()
    before_standby()
    standby = build(sharing=(importer := importer_of(exporter)))
    [undisturbed] = running.finish().values()
    exporter._segments["cache", 0].data.fill_(255)
    del first, running, exporter
    importer.take_over()
    assert not importer._segments["cache", 0].data.any()
    [taken_over] = run(standby, [job_for(standby)])
    for result in (undisturbed, taken_over):
        assert (result.tokens, result.logprobs) == (expected.tokens, expected.logprobs)
    return standby


def four_bits(folder):
    save_checkpoint(folder, "Qwen3Moe", writer=Gptq(64, symmetric=False, order=shared_order), **MOE | WIDE)


def drafts(method, **more):
    return {"speculative_config": SpeculativeConfig(method=method, **more)}


MODELS = {
    "tied": (partial(save_model, tie_word_embeddings=True), {"dtype": "bfloat16"}),
    "4-bit experts": (four_bits, {"dtype": "bfloat16"}),
    "hybrid in FP8": (partial(save_published, kind="sparse", fp8=True), {"dtype": "bfloat16"}),
    "hybrid with a head": (save_with_head, drafts("mtp")),
    "hybrid without graphs": (partial(save_published, kind="dense"), {"enforce_eager": True}),
    "latent": (partial(save_latent, kind="glm-5.2"), {}),
    "gemma": (partial(save_windowed, kind="small gemma"), {}),
    "gpt-oss": (partial(save_windowed, kind="gpt-oss"), {}),
    "transformers": (partial(save_model, tie_word_embeddings=True), {"model_impl": "transformers"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_standby_gives_the_same_bits_and_disturbs_nothing(name, tmp_path):
    save, settings = MODELS[name]
    save(tmp_path)
    check_takeover(partial(make_engine, tmp_path, **settings))


@pytest.mark.parametrize("name", ["4-bit experts", "hybrid in FP8"])
def test_so_it_does_with_weights_in_a_gpu_s_form(name, tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: True)
    MODELS[name][0](tmp_path)
    check_takeover(partial(make_engine, tmp_path, dtype="bfloat16"))


@pytest.mark.usefixtures("rounded_activations")
def test_so_it_does_with_fp8_activations(tmp_path):
    save_checkpoint(tmp_path, "Qwen3Moe", fp8=True, **MOE | WIDE)
    check_takeover(partial(make_engine, tmp_path, dtype="bfloat16"))


def test_a_standby_has_adapters_and_a_draft_model_and_reads_no_weights(tmp_path):
    save_adapter(save_model(base := tmp_path / "base"), tmp_path / "adapter")
    shutil.copytree(base, tmp_path / "draft")
    settings = drafts("draft_model", model=str(tmp_path / "draft"))
    settings |= {"enable_lora": True, "lora_modules": {"one": str(tmp_path / "adapter")}}

    def delete_weights():
        for folder in (base, tmp_path / "draft"):
            (folder / "model.safetensors").unlink()

    standby = check_takeover(partial(make_engine, base, **settings), before_standby=delete_weights)
    assert standby.worker.speculation


def test_a_standby_sees_images(tmp_path):
    served = Served(save_tiny(tmp_path))
    settings, asked = Settings(device=DEVICE, num_gpu_blocks_override=256), served.job(chat_of(picture(0)))
    check_takeover(
        partial(load_engine, settings, served.card, served.folder, served.vocab, name="", progress=print),
        lambda _: make_job(asked.input_ids, 6, tiles=asked.tiles, logprobs=LogprobParams()),
    )


def test_a_standby_pools(tmp_path):
    tiny.save(tmp_path, "BertModel")
    expected = tiny.Served(tmp_path, exporter := new_exporter())(["A river."])
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert np.array_equal(tiny.Served(tmp_path, importer_of(exporter))(["A river."]), expected)


def test_a_head_that_gave_way_is_freed_and_the_standby_does_without_it(tmp_path, monkeypatch):
    save_with_head(tmp_path)
    cache_blocks = memory.cache_blocks

    def only_without_a_head(runner, settings):
        if runner.footprint.cache_specs:
            raise StartupError("Too little memory")
        return cache_blocks(runner, settings)

    monkeypatch.setattr(memory, "cache_blocks", only_without_a_head)
    make_engine(tmp_path, sharing=(exporter := new_exporter()))
    assert {part for part, _ in exporter._segments} == {"model", "cache"}
    assert make_engine(tmp_path, sharing=importer_of(exporter)).worker.speculation is None


def test_weights_that_have_changed_are_refused(tmp_path):
    save_model(tmp_path)
    first = make_engine(tmp_path, sharing=(exporter := new_exporter()))
    importer = importer_of(exporter)
    first.worker.runner.model.layers[1]._mlp_norm[3] *= 2
    for step in (importer.take_over, partial(importer_of, exporter)):
        with pytest.raises(StartupError, match="not as they were loaded"):
            step()


@pytest.mark.parametrize("allowed", range(3 if DEVICE == "cuda" else 4))  # A CPU also has an arena.
def test_where_sharing_fails_midway_the_executor_is_whole_and_says_why(allowed, tmp_path, monkeypatch):
    save_model(tmp_path)
    [expected] = run(plain := make_engine(tmp_path), [job(plain)])
    made = []

    def scarce(*arguments):
        if len(made) == allowed:
            raise OSError("no more")
        made.append(None)
        return segments.Segment(*arguments)

    monkeypatch.setattr(sharing, "Segment", scarce)
    monkeypatch.setattr(placement, "Segment", scarce)
    monkeypatch.setattr(placement, "LEAST_SEGMENT", 1)
    monkeypatch.setattr(placement, "SEGMENTS_PER_PART", 2)
    engine = make_engine(tmp_path, sharing=(exporter := new_exporter()))
    gc.collect()
    assert not exporter.files()
    assert exporter.problem == "its memory cannot be shared (no more)"
    assert run(engine, [job(engine)])[0].logprobs == expected.logprobs


@pytest.mark.skipif(DEVICE != "cpu" or torch.backends.quantized.engine != "x86", reason="needs FBGEMM")
def test_weights_that_a_library_holds_are_loaded_again_only_if_they_are_small(tmp_path, monkeypatch):
    save_model(tmp_path)
    monkeypatch.setattr(cpu, "_fits_float16", lambda _: True)
    check_takeover(partial(make_engine, tmp_path, dtype="float32"))
    monkeypatch.setattr(sharing, "MOST_UNSHARED", 1000)
    make_engine(tmp_path, dtype="float32", sharing=(exporter := new_exporter()))
    assert "FBGEMM holds the weights" in exporter.problem


@pytest.mark.parametrize(
    ("standby", "utilization", "share"), [(1, 0.92, 0.98), (5, 0.92, 0.955), (9, 0.92, None), (5, 0.8, None)]
)
def test_a_standby_takes_at_most_a_twentieth_of_the_cache(standby, utilization, share, tmp_path, monkeypatch):
    """There are 50 GiB for the cache, and 6 more beyond --gpu-memory-utilization."""
    save_model(tmp_path)
    runner = make_engine(tmp_path).worker.runner
    monkeypatch.setattr(memory, "available_bytes", lambda _, asked: (56 if asked == 1 else 50) * GIB)
    monkeypatch.setattr(memory, "_step_bytes", lambda *_: 0)
    monkeypatch.setattr(memory, "_PROCESS_BYTES", standby * GIB)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    blocks = 50 * GIB // memory._block_bytes(runner)
    left = memory.blocks_beside_standby(blocks, runner, Settings(gpu_memory_utilization=utilization))
    assert (left and left / blocks) == pytest.approx(share, abs=1e-4)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_a_gpu_s_segment_lasts_for_as_long_as_its_file_and_no_longer():
    gc.collect()
    device, mapped = choose_device(DEVICE), segments.mapped_gpu_bytes()
    first = segments.Segment(GIB, device)
    first.data.fill_(7)
    fd = os.dup(first.fd)
    del first
    assert segments.mapped_gpu_bytes() == mapped
    second, free = segments.Segment(GIB, device, fd, writable=False), torch.cuda.mem_get_info()[0]
    assert second.data.aminmax() == (7, 7)
    del second
    assert torch.cuda.mem_get_info()[0] > free + GIB // 2
