"""gpt-oss and Gemma 4: their logprobs against transformers', and their bits however they are scheduled."""

import itertools

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.stages.executor.checkpoints import (
    change_config,
    logprob_errors,
    projections_of,
    round_blocks,
    tensors_of,
)
from tests.stages.executor.harness import DEVICE, make_engine, make_job, random_tokens, run, same_bits
from tests.stages.executor.models.test_qwen3_5 import assert_matches
from tests.stages.executor.quantized.writers import Packed
from tests.stages.executor.test_engine import MARKERS, logprobs_of, varied_jobs
from tests.stages.executor.windowed import WINDOWED, publish_gemma, save_windowed
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import SpeculativeConfig
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.kv_cache.specs import CacheGroups, CacheSpec
from tokenbus.stages.executor.models.registry import define_decoder
from tokenbus.stages.executor.worker.memory import weight_bytes

SPARSE = ["gpt-oss", "gemma with experts"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        *((kind, {}) for kind in WINDOWED),
        ("gemma", {"attention_k_eq_v": False, "attention_bias": True, "final_logit_softcapping": None}),
        ("gemma", {"num_attention_heads": 6, "num_key_value_heads": 3, "tie_word_embeddings": False}),
    ],
    ids=[*WINDOWED, "full layers with more KV", "KV that does not divide"],
)
def test_a_model_that_transformers_saved_matches_it(kind, changes, tmp_path):
    reference = save_windowed(tmp_path, kind, **changes)
    counted = weight_bytes(define_decoder(tmp_path, 256), torch.float32, torch.device("cuda"))
    assert 0.95 < counted / (4 * reference.num_parameters()) < 1
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("kind", ["gemma with experts", "small gemma"])
def test_gemma_as_published_matches_transformers(kind, tmp_path):
    reference = save_windowed(tmp_path, kind)
    publish_gemma(tmp_path)
    assert define_decoder(tmp_path, 256)
    assert_matches(tmp_path, reference)


def rewrite(folder, tensors, scheme):
    save_file({name: one.clone().contiguous() for name, one in tensors.items()}, folder / "model.safetensors")
    change_config(folder, quantization_config=scheme)


def test_so_does_gpt_oss_with_its_experts_in_mxfp4(tmp_path):
    reference = save_windowed(tmp_path, "gpt-oss")
    tensors = load_file(tmp_path / "model.safetensors")
    for name, stack in reference.state_dict().items():
        if name.endswith("_proj"):
            count, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    rewrite(tmp_path, tensors, {"quant_method": "mxfp4", "modules_to_not_convert": skipped})
    assert_matches(tmp_path, reference)


def test_so_does_gemma_in_four_bits_with_a_tensor_for_each_expert(tmp_path):
    reference, writer = save_windowed(tmp_path, "gemma with experts", moe_intermediate_size=32), Packed(32)
    tensors = tensors_of(reference) | dict(reference.named_buffers())
    for name in projections_of(tensors):
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.{suffix}": one for suffix, one in writer(module, tensors.pop(name)).items()}
    rewrite(tmp_path, tensors, writer.config)
    publish_gemma(tmp_path)
    assert_matches(tmp_path, reference)


def test_so_does_the_gemma_without_a_vision_tower(tmp_path):
    save_windowed(tmp_path, "gemma")
    publish_gemma(tmp_path, "Gemma4Unified", "gemma4_unified")
    config = transformers.AutoConfig.from_pretrained(tmp_path).text_config
    reference = transformers.Gemma4UnifiedForCausalLM.from_pretrained(
        tmp_path, config=config, key_mapping={"model.language_model": "model"}, attn_implementation="eager"
    )
    assert define_decoder(tmp_path, 256)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gpt-oss", {"swiglu_limit": 5.0}, r"swiglu_limit 7\.0, not 5\.0"),
        ("gpt-oss", {"num_experts_per_tok": 7}, "picks 7 of 6 experts"),
        ("gemma", {"use_bidirectional_attention": "all"}, "not causal"),
        ("small gemma", {"num_kv_shared_layers": 4}, "shares the KV of layers that have none"),
    ],
)
def test_a_config_that_cannot_run_is_refused(kind, changes, words, tmp_path):
    save_windowed(tmp_path, kind)
    change_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)


@pytest.mark.parametrize(("windowed", "full", "kv_heads", "groups"), [(25, 5, 8, 10), (50, 10, 16, 11)])
def test_gemma_s_narrow_full_layers_take_little_more_cache_than_they_need(windowed, full, kv_heads, groups):
    narrow = CacheSpec(kv_heads // 4, 512)
    made = CacheGroups([CacheSpec(kv_heads, 256, 1024)] * windowed + [narrow] * full)
    assert (len(made), made.windows.count(0), len(set(made.places))) == (groups, 1, windowed + full)
    assert made.values_per_token <= 1.2 * full * narrow.values_per_token


@pytest.mark.parametrize(
    ("kind", "cache"), [*itertools.product(SPARSE, ["auto", "fp8"]), ("small gemma", "auto")]
)
def test_a_sample_is_the_same_however_it_was_scheduled(kind, cache, tmp_path):
    """The small cache is refused unless windows free their blocks."""
    save_windowed(tmp_path, kind)
    roomy = make_engine(tmp_path, MARKERS, enable_prefix_caching=False, kv_cache_dtype=cache)
    settings = {"speculative_ngram": 3, "max_num_batched_tokens": 19, "num_gpu_blocks_override": 12}
    tight = make_engine(tmp_path, MARKERS, kv_cache_dtype=cache, **settings)
    jobs = varied_jobs()[:8]
    for result, expected in zip(run(tight, jobs), run(roomy, jobs), strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    stats = tight.stats()
    assert min(stats.preemptions, stats.prefix_cache_hits, stats.draft_tokens) > 0


def test_a_small_gemma_drafts_for_a_large_one(tmp_path):
    save_windowed(tmp_path / "large", "gemma with experts")
    save_windowed(tmp_path / "small", "small gemma", num_attention_heads=2, num_key_value_heads=1)
    drafts = SpeculativeConfig(method="draft_model", model=str(tmp_path / "small"))
    plain, drafted = (
        make_engine(tmp_path / "large"),
        make_engine(tmp_path / "large", speculative_config=drafts),
    )
    drafted.scheduler.drafts.choose = lambda *_: 3
    jobs = [make_job(random_tokens(40 + seed, seed), 20, [seed]) for seed in range(2)]
    assert [one.tokens for one in run(drafted, jobs)] == [one.tokens for one in run(plain, jobs)]
    assert drafted.stats().draft_tokens > 0


@pytest.mark.parametrize("kind", SPARSE)
def test_rounding_to_fp8_leaves_the_router_and_the_biases_alone(kind, tmp_path):
    reference = save_windowed(tmp_path, kind)
    for name, weight in reference.named_parameters():
        if name.endswith("gate_up_proj") and kind != "gpt-oss":
            weight = weight.view(2 * len(weight), -1, weight.shape[2])  # gate and up are rounded apart
        if name.endswith(("_proj", "_proj.weight")):
            for matrix in weight.data.view(-1, *weight.shape[-2:]):
                round_blocks(matrix, uneven=False)
    assert logprob_errors(tmp_path, reference, quantization="fp8").max() < 2e-4


@pytest.mark.parametrize("kind", WINDOWED)
def test_adapters_match_peft(kind, tmp_path):
    pytest.importorskip("peft")
    from tests.stages.executor.lora.adapters import EVERY
    from tests.stages.executor.lora.test_engine import Zoo

    every = rf".*(attn|mlp)\.({'|'.join(EVERY)})"
    configs = {"every": {"target_modules": every}, "values": {"target_modules": ["v_proj"]}}
    family, sizes = WINDOWED[kind]
    Zoo(tmp_path, family, configs, **sizes).check()


GEMMA_HEADS = {"hidden_size": 512, "head_dim": 256, "global_head_dim": 512, "sliding_window": 1024}
PUBLISHED_HEADS = {
    "gpt-oss": {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128}
    | {"hidden_size": 320, "intermediate_size": 320},
    "gemma with experts": GEMMA_HEADS
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2},
    "small gemma": GEMMA_HEADS | {"num_attention_heads": 8, "num_key_value_heads": 1, "sliding_window": 512},
}


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("kind", PUBLISHED_HEADS)
def test_the_published_heads_are_accurate_and_exact_under_graphs(kind, tmp_path):
    reference = save_windowed(tmp_path, kind, **PUBLISHED_HEADS[kind], max_position_embeddings=4096).to(
        DEVICE
    )
    sizes = {"max_model_len": 2304, "block_size": 64, "num_gpu_blocks_override": 300, "max_num_seqs": 16}
    engine = make_engine(tmp_path, **sizes, max_num_batched_tokens=250, enable_prefix_caching=False)
    lengths, wanted = [2100, 1000, 5, 130, 500, 1100], LogprobParams(prompt_from=1)
    jobs = [make_job(random_tokens(length, length), 60, logprobs=wanted) for length in lengths]
    crowd = run(engine, jobs)
    for job, result in zip(jobs, crowd, strict=True):
        assert run(engine, [job])[0].logprobs == result.logprobs
        [scored] = run(engine, [make_job(job.input_ids + result.tokens, 0, logprobs=wanted)])
        assert [at.token for at in scored.prompt_logprobs[-60:]] == [at.token for at in result.logprobs]

    tokens = torch.tensor([jobs[-1].input_ids + crowd[-1].tokens], device=DEVICE)
    rounded = type(reference).from_pretrained(tmp_path, dtype=torch.bfloat16, attn_implementation="eager")
    with torch.no_grad():
        exact, theirs = (
            model(tokens).logits[0, :-1].float().log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0].cpu()
            for model in (reference, rounded.to(DEVICE))
        )
    ours = torch.tensor([at.token.logprob for at in crowd[-1].prompt_logprobs + crowd[-1].logprobs])
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(f"mean logprob error: ours {our_error:.4f}, transformers' {their_error:.4f}")
    assert our_error < 1.2 * their_error < 0.25 * exact.std()
