"""gpt-oss and Gemma 4: their logprobs against transformers', and their bits however they are scheduled."""

import itertools

import pytest
import transformers

from tests.stages.executor.checkpoints import change_config, logprob_errors, round_blocks
from tests.stages.executor.harness import make_engine, run
from tests.stages.executor.models.test_qwen3_5 import assert_matches
from tests.stages.executor.test_engine import MARKERS, logprobs_of, varied_jobs
from tests.stages.executor.test_hybrid import same_bits
from tests.stages.executor.windowed import WINDOWED, publish_gemma, save_windowed
from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.kv_cache.specs import CacheGroups, CacheSpec
from tokenbus.stages.executor.models.registry import define_decoder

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
    assert define_decoder(tmp_path, 256)
    assert_matches(tmp_path, reference)


@pytest.mark.parametrize("kind", ["gemma with experts", "small gemma"])
def test_gemma_as_published_matches_transformers(kind, tmp_path):
    reference = save_windowed(tmp_path, kind)
    publish_gemma(tmp_path)
    assert define_decoder(tmp_path, 256)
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
