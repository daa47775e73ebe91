"""Models that run from their transformers definition, against transformers' own forward pass."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.stages.executor.harness import (
    DEVICE,
    SHAPE,
    make_engine,
    make_job,
    random_tokens,
    run,
    save_model,
    save_network,
    worst_error,
)
from tests.stages.executor.test_engine import MARKERS, logprobs_of, varied_jobs
from tokenbus.infra.settings import Settings
from tokenbus.kernels.attention.paged import attention
from tokenbus.kernels.attention.rope import rope_and_store
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.models.hf import model as paged
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab

EXACT = {"dtype": "float32", "max_num_batched_tokens": 32}
GEMMA = {"sliding_window": 21, "query_pre_attn_scalar": 7}
GEMMA_3 = GEMMA | {"layer_types": ["sliding_attention", "full_attention"], "final_logit_softcapping": 5.0}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 16,
    "v_head_dim": 8,
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHORT, LONG = [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], [2.0, 3.0, 4.0, 5.0, 6.0, 7.0]


def long_rope(short, original):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": short, "long_factor": LONG}
    return {
        "rope_parameters": rope | {"partial_rotary_factor": 0.75},
        "original_max_position_embeddings": original,
    }


MODELS = {
    "gemma 3: windows by layer, scaled embeddings, capped logits": ("Gemma3Text", GEMMA_3),
    "gemma 2: capped attention": ("Gemma2", GEMMA | {"attn_logit_softcapping": 1.5}),
    "phi-3: a window, heads of 20": ("Phi3", {"sliding_window": 21, "hidden_size": 80, "head_dim": 20}),
    "gpt-2: learned positions, scale by layer": ("GPT2", {"scale_attn_by_inverse_layer_idx": True}),
    "granite: multipliers": (
        "Granite",
        {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.4},
    ),
    "deepseek v3: values narrower than keys, experts": (
        "DeepseekV3",
        LATENT
        | EXPERTS
        | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    ),
    "a llama that our decoder is not": ("Llama", {"hidden_act": "gelu"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_logprobs_match_transformers(name, tmp_path):
    family, changes = MODELS[name]
    reference = save_model(tmp_path, family, **changes)
    impl = "transformers" if family == "DeepseekV3" else "auto"  # It stands for those that we do not define.
    assert worst_error(make_engine(tmp_path, model_impl=impl, **EXACT), reference) < 2e-4


@pytest.mark.skipif(DEVICE == "cuda", reason="every other test runs the kernels there")
def test_the_triton_kernels_pass_the_trial_with_padded_heads(tmp_path, monkeypatch):
    save_model(tmp_path, "Phi3", sliding_window=5, hidden_size=80, head_dim=20, num_hidden_layers=1)
    calls = []
    monkeypatch.setattr(paged, "rope_and_store", rope_and_store.kernel)
    monkeypatch.setattr(paged, "attention", lambda *given: calls.append(given) or attention.kernel(*given))
    make_engine(tmp_path, **EXACT)  # which refuses a model whose logits differ
    assert calls


def test_the_text_model_of_a_multimodal_one_is_served(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=SHAPE | GEMMA_3, vision_config=vision)
    network = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    reference = save_network(tmp_path, network.eval())
    assert worst_error(make_engine(tmp_path, **EXACT), reference) < 2e-4


def test_a_gemma_3_config_that_states_no_length_has_transformers_default(tmp_path):
    save_model(tmp_path, "Gemma3Text")
    config = {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    card = load_card(Settings(), tmp_path, Vocab.load(tmp_path))
    assert card.max_model_len == transformers.Gemma3TextConfig().max_position_embeddings


def test_long_rope_takes_its_factors_from_the_context_length_and_not_from_the_batch(tmp_path):
    served = save_model(tmp_path / "served", "Phi3", **long_rope(SHORT, 128))
    always_long = save_model(tmp_path / "long", "Phi3", **long_rope(LONG, 128))
    assert worst_error(make_engine(tmp_path / "served", max_model_len=128, **EXACT), served) < 2e-4
    engine = make_engine(tmp_path / "served", max_model_len=256, **EXACT)
    assert worst_error(engine, always_long) < 2e-4 < 0.1 < worst_error(engine, served)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_llama_is_the_same_by_either_definition(load_format, tmp_path):
    save_model(tmp_path, "Llama")
    ours, theirs = (
        run(
            make_engine(tmp_path, model_impl=impl, load_format=load_format, **EXACT),
            [make_job(random_tokens(50, seed=1), logprobs=LogprobParams(top=1))],
        )[0]
        for impl in ("vllm", "transformers")
    )
    assert ours.tokens == theirs.tokens
    assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=2e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_dummy_weights_need_no_checkpoint_and_heed_the_context(dtype, tmp_path):
    save_model(tmp_path, "GPT2")
    (tmp_path / "model.safetensors").unlink()
    jobs = [
        make_job([*random_tokens(9, seed), 7], 1, logprobs=LogprobParams(token_ids=[3])) for seed in (1, 2)
    ]
    first, second = run(make_engine(tmp_path, load_format="dummy", dtype=dtype), jobs)
    assert abs(first.logprobs[0].chosen[0].logprob - second.logprobs[0].chosen[0].logprob) > 0.05


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save_model(folder, "Gemma3Text", **GEMMA_3)


@pytest.mark.skipif(DEVICE == "cuda", reason="PyTorch's matmuls round differently in each batch")
def test_a_sample_is_the_same_with_chunks_cache_preemption_budgets_and_drafts(gemma):
    folder, _ = gemma
    plain = make_engine(folder, MARKERS, enable_prefix_caching=False)
    engine = make_engine(
        folder, MARKERS, speculative_ngram=3, num_gpu_blocks_override=16, max_num_batched_tokens=19
    )
    for result, job in zip(run(engine, varied_jobs()[:8]), varied_jobs(), strict=False):
        [alone] = run(plain, [job])
        assert result.tokens == alone.tokens
        assert logprobs_of(result) == pytest.approx(logprobs_of(alone), abs=1e-4)  # its norms are float32
    stats = engine.stats()
    assert min(stats.preemptions, stats.accepted_tokens, stats.prefix_cache_hits) > 0


def test_input_embeds_are_what_transformers_takes_for_them(gemma):
    folder, reference = gemma
    vectors = torch.randn(40, SHAPE["hidden_size"], generator=torch.Generator().manual_seed(0))
    job = make_job([0] * 40, 1, logprobs=LogprobParams(top=1), input_embeds=np.asarray(vectors).tobytes())
    [result] = run(make_engine(folder, **EXACT), [job])
    expected = reference(inputs_embeds=vectors[None]).logits[0, -1].log_softmax(0)
    [best] = result.logprobs[0].top
    assert (best.token_id, best.logprob) == (
        expected.argmax(),
        pytest.approx(expected.max().item(), abs=2e-4),
    )
