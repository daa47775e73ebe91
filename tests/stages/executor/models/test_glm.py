"""GLM and DeepSeek against transformers, and in an engine however they are scheduled."""

import pytest

from tests.stages.executor.checkpoints import change_config, logprob_errors, round_blocks, tensors_of
from tests.stages.executor.harness import make_engine, run, same_bits
from tests.stages.executor.latents import LATENTS, save_latent
from tests.stages.executor.models.test_qwen3_5 import assert_matches
from tests.stages.executor.quantized.writers import Awq
from tests.stages.executor.test_engine import MARKERS, logprobs_of, varied_jobs
from tokenbus.infra.errors import StartupError


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("glm-4.7-flash", {"bfloat16": True}),
        ("glm-4.7-flash", {"fp8": True, "attention_bias": True, "n_shared_experts": 2}),
        ("glm-5.2", {"bfloat16": True, "stacked": True}),
        ("glm-5.2", {"fp8": True, "hidden_size": 160, "kv_lora_rank": 144}),
        ("deepseek-v3", {"fp8": True}),
        ("deepseek-v3", {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}),
        ("deepseek-v3.2", {}),
    ],
    ids=str,
)
def test_a_checkpoint_as_published_matches_transformers(kind, options, tmp_path):
    assert_matches(tmp_path, save_latent(tmp_path, kind, **options))


def test_a_checkpoint_in_four_bits_matches_its_dequantized_twin(tmp_path):
    sizes = {"q_lora_rank": 64, "v_head_dim": 32, "moe_intermediate_size": 32}
    assert_matches(tmp_path, save_latent(tmp_path, "glm-4.7-flash", writer=Awq(32), **sizes))


def test_a_model_that_transformers_saved_matches_it(tmp_path):
    reference = save_latent(tmp_path, "glm-5.2", indexer_types=None)
    reference.save_pretrained(tmp_path)
    assert_matches(tmp_path, reference)


def test_rounding_to_fp8_leaves_alone_what_is_multiplied_in_16_bits(tmp_path):
    reference = save_latent(tmp_path, "glm-5.2")
    for name, weight in tensors_of(reference).items():
        if name.split(".")[-2].endswith(("_proj", "_mqa", "wq_b")) and not name.endswith(
            ("kv_b_proj.weight", "weights_proj.weight")
        ):
            round_blocks(weight, uneven=False)
    assert logprob_errors(tmp_path, reference, quantization="fp8").max() < 2e-4


def test_the_cache_holds_latents_and_only_the_indexers_keys(tmp_path):
    save_latent(tmp_path, "glm-5.2")
    runner = make_engine(tmp_path, num_gpu_blocks_override=20, enforce_eager=True).worker.runner
    held = sum(cache.latents.numel() + cache.index_keys.numel() for cache in runner.caches)
    assert held // (20 * 16) == runner.groups.values_per_token == 4 * (32 + 16) + 2 * 32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_latent(folder, "glm-5.2")
    return folder


@pytest.fixture(scope="module")
def alone(folder):
    engine = make_engine(folder, MARKERS, enable_prefix_caching=False)
    return [run(engine, [job])[0] for job in varied_jobs()[:6]]


def test_a_sample_is_the_same_when_chunked_cached_preempted_and_drafted(folder, alone):
    engine = make_engine(
        folder, MARKERS, speculative_ngram=3, max_num_batched_tokens=19, num_gpu_blocks_override=16
    )
    for result, expected in zip(run(engine, varied_jobs()[:6]), alone, strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    stats = engine.stats()
    assert min(stats.prefix_cache_hits, stats.preemptions, stats.accepted_tokens) > 0


def test_an_fp8_cache_is_close_and_as_exact(tmp_path):
    save_latent(tmp_path, "glm-5.2", index_topk=56)
    plain, roomy, chunked = (
        run(make_engine(tmp_path, MARKERS, **settings), varied_jobs()[:2])
        for settings in (
            {},
            {"kv_cache_dtype": "fp8"},
            {"kv_cache_dtype": "fp8", "max_num_batched_tokens": 23},
        )
    )
    for result, expected, unrounded in zip(chunked, roomy, plain, strict=True):
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
        assert 0 < abs(logprobs_of(result)[0] - logprobs_of(unrounded)[0]) < 1


@pytest.mark.parametrize("kind", ["glm-4.7-flash", "glm-5.2"])
def test_adapters_match_peft(kind, tmp_path):
    pytest.importorskip("peft")
    from tests.stages.executor.lora.test_engine import Zoo

    configs = {
        "every": {"target_modules": r".*self_attn\..*(_proj|_mqa|wk|wq_b)"},
        "absorbed": {"target_modules": ["kv_b_proj"]},
    }
    family, sizes = LATENTS[kind]
    Zoo(tmp_path, family, configs, **sizes).check()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indexer_types": ["shared", "full", "full", "full"]}, "the first as full"),
        ({"n_group": 3, "topk_group": 2}, "from 2 of 3 groups"),
        ({"n_group": 4, "topk_group": 1}, "picks 3 of 8 experts from 1 of 4 groups"),
        ({"index_head_dim": 8}, "impossible sizes"),
        ({"index_topk": 0}, "impossible sizes"),
        ({"qk_rope_head_dim": 0}, "impossible sizes"),
    ],
)
def test_a_config_that_cannot_run_is_refused(changes, words, tmp_path):
    save_latent(tmp_path, "glm-5.2")
    change_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)
