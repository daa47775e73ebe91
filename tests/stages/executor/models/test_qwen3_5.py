"""Qwen3.5's logprobs against transformers', in prefill, in decode and from the cache."""

import pytest
import torch

from tests.stages.executor.checkpoints import change_config, logprob_errors, round_blocks
from tests.stages.executor.harness import VOCAB, make_engine, make_job, random_tokens, run, save_model
from tests.stages.executor.hybrids import DENSE, HYBRIDS, save_published
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.params import LogprobParams


def assert_matches(folder, reference):
    engine = make_engine(folder, dtype="float32", max_num_batched_tokens=27, enforce_eager=True)
    for prompt_from, cached in [(0, 0), (None, 64)]:
        prompt = random_tokens(70, seed=1) + random_tokens(cached, seed=2)
        everything = LogprobParams(token_ids=list(range(VOCAB)), prompt_from=prompt_from)
        [result] = run(engine, [make_job(prompt, 20, logprobs=everything)])
        ours = [[entry.logprob for entry in at.chosen] for at in result.prompt_logprobs[1:] + result.logprobs]
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + result.tokens[:-1]]), use_cache=False).logits[0]
        assert logits.std() > 1
        assert result.extras[0].stats.cached_tokens == cached
        torch.testing.assert_close(torch.tensor(ours), logits[-len(ours) :].log_softmax(1), atol=2e-4, rtol=0)


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("dense", {}),
        ("sparse", {}),
        ("dense", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}, "attention_bias": True}),
        ("dense", {"head_dim": 16, "linear_key_head_dim": 64, "linear_conv_kernel_dim": 2}),
    ],
    ids=["dense", "sparse", "yarn and biases", "a head's state larger than a block's KV"],
)
def test_a_model_that_transformers_saved_matches_it(kind, changes, tmp_path):
    family, sizes = HYBRIDS[kind]
    assert_matches(tmp_path, save_model(tmp_path, family, **sizes | changes))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {"tie_word_embeddings": True}),
        ("dense", {"fp8": True, "hidden_size": 160}),
        ("sparse", {"stacked": True}),
        ("sparse", {"fp8": True}),
        ("sparse", {"fp8": True, "stacked": True}),
    ],
    ids=str,
)
def test_a_checkpoint_as_published_matches_transformers(kind, options, tmp_path):
    assert_matches(tmp_path, save_published(tmp_path, kind, **options))


def test_rounding_to_fp8_leaves_the_gates_of_the_delta_rule_alone(tmp_path):
    reference = save_published(tmp_path, "dense")
    for name, parameter in reference.named_parameters():
        if "_proj" in name and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            round_blocks(parameter.data, uneven=False)
    assert logprob_errors(tmp_path, reference, quantization="fp8").max() < 2e-4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"linear_num_value_heads": 3}, "impossible sizes"),
        ({"layer_types": ["linear_attention"] * 4}, "no full_attention"),
        ({"linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
    ],
)
def test_a_config_that_cannot_run_is_refused(changes, words, tmp_path):
    save_model(tmp_path, "Qwen3_5Text", **DENSE)
    change_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)
