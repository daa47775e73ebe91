"""Each family's logits against transformers', and checkpoints that must be refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.stages.executor.harness import (
    VOCAB,
    make_engine,
    make_job,
    random_tokens,
    run,
    save_model,
    worst_error,
)
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.model.overrides import with_overrides


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **more}}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SHORTER = {"original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 21}
MODELS = {
    "llama": ("Llama", {}),
    "llama tied, with biases": (
        "Llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3 scaling": ("Llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORTER)),
    "linear scaling": ("Llama", rope("linear")),
    "dynamic scaling": ("Llama", rope("dynamic")),
    "odd heads": (
        "Llama",
        {"hidden_size": 72, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 24},
    ),
    "mistral window": ("Mistral", {"sliding_window": 21}),
    "mistral": ("Mistral", {"sliding_window": None, "head_dim": 32}),
    "qwen2 window": ("Qwen2", {**WINDOW, "max_window_layers": 1}),
    "qwen3": ("Qwen3", {"tie_word_embeddings": True, "head_dim": 32}),
    "qwen3 yarn": ("Qwen3", rope("yarn", **SHORTER)),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2}),
    "smollm3 window": ("SmolLM3", {"no_rope_layer_interval": 2, **WINDOW}),
}


@pytest.mark.parametrize("impl", ["tokenbus", "transformers"])
@pytest.mark.parametrize(("name", "blocks"), [("mistral window", 4), ("qwen2 window", 10)])
def test_a_sliding_window_holds_cache_for_the_window_only(name, blocks, impl, tmp_path):
    """The sequence has 16 blocks' worth of tokens, so this cache could not hold it whole."""
    reference, prompt = save_model(tmp_path, MODELS[name][0], **MODELS[name][1]), random_tokens(150, seed=1)
    sizes = {"num_gpu_blocks_override": blocks, "max_num_batched_tokens": 16}
    engine = make_engine(tmp_path, dtype="float32", model_impl=impl, **sizes)
    [result] = run(engine, [make_job(prompt, 100, logprobs=LogprobParams(prompt_from=0))])
    tokens = torch.tensor([prompt + result.tokens])
    with torch.no_grad():
        expected = reference(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens[0, 1:, None])[:, 0]
    ours = [at.token.logprob for at in result.prompt_logprobs[1:] + result.logprobs]
    assert ours == pytest.approx(expected.tolist(), abs=2e-4)
    assert engine.stats().preemptions == 0


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers_in_prefill_and_decode(name, tmp_path):
    family, changes = MODELS[name]
    reference = save_model(tmp_path, family, **changes)
    engine = make_engine(tmp_path, dtype="float32", max_num_batched_tokens=32, enforce_eager=True)
    prompt = random_tokens(70, seed=1)
    everything = LogprobParams(token_ids=list(range(VOCAB)), prompt_from=0)
    [result] = run(engine, [make_job(prompt, 12, logprobs=everything)])

    ours = [[entry.logprob for entry in at.chosen] for at in result.prompt_logprobs[1:] + result.logprobs]
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + result.tokens[:-1]])).logits[0]
    assert logits.std() > 1
    torch.testing.assert_close(torch.tensor(ours), logits.log_softmax(1), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "does not define GPT2LMHeadModel"),
        ({"quantization_config": {"quant_method": "hqq"}}, "Quantized"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"intermediate_size": 128}, "config.json implies"),
        (
            {"num_hidden_layers": 10**4, "hidden_size": 2**16, "layer_types": None},
            "Too little memory: the weights",
        ),
    ],
)
def test_a_model_that_cannot_run_is_refused_in_one_line(changes, words, tmp_path):
    save_model(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(StartupError, match=words) as refusal:
        make_engine(tmp_path, model_impl="tokenbus")
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("impl", ["tokenbus", "transformers"])
def test_mistral_s_layer_types_say_which_layers_have_the_window(impl, tmp_path):
    all_windowed = save_model(tmp_path, "Mistral", sliding_window=8, head_dim=16)
    edit_config(tmp_path, layer_types=["full_attention", "sliding_attention"])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    engine = make_engine(tmp_path, model_impl=impl, dtype="float32", enforce_eager=True)
    assert worst_error(engine, reference) < 2e-4 < 0.1 < worst_error(engine, all_windowed)


@pytest.mark.parametrize("impl", ["tokenbus", "transformers"])
def test_scaling_that_is_given_as_an_override_keeps_the_models_theta(impl, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    unscaled = save_model(tmp_path / "plain", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    reference = save_model(tmp_path / "scaled", **rope("yarn", **SHORTER))
    folder = with_overrides(tmp_path / "plain", {"rope_scaling": {"type": "yarn", "factor": 4.0, **SHORTER}})
    engine = make_engine(folder, model_impl=impl, dtype="float32", enforce_eager=True)
    assert worst_error(engine, reference) < 2e-4 < 0.1 < worst_error(engine, unscaled)


def test_the_model_type_outweighs_the_architecture(tmp_path):
    save_model(tmp_path, "Mistral", sliding_window=8)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert worst_error(make_engine(tmp_path, dtype="float32", enforce_eager=True), reference) < 2e-4


def test_attention_that_is_not_causal_is_refused(tmp_path):
    save_model(tmp_path, "Llama")
    edit_config(tmp_path, is_causal=False)
    with pytest.raises(StartupError, match="causal"):
        make_engine(tmp_path)


@pytest.mark.parametrize("impl", ["tokenbus", "transformers"])
def test_byte_order_marks_change_nothing(impl, tmp_path):
    reference = save_model(tmp_path, "Llama")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    engine = make_engine(tmp_path, model_impl=impl, dtype="float32", enforce_eager=True)
    assert worst_error(engine, reference) < 2e-4


def test_a_damaged_checkpoint_is_refused(tmp_path):
    save_model(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = {
        name: tensor.clone() for name, tensor in load_file(path).items() if name != "model.norm.weight"
    }
    save_file(tensors, path)
    with pytest.raises(StartupError, match=r"lacks model\.norm\.weight"):
        make_engine(tmp_path)
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(StartupError, match="Download the model again"):
        make_engine(tmp_path)


@pytest.mark.parametrize("stored", ["the head alone", "both", "both, and they differ"])
def test_tied_embeddings_are_read_as_transformers_reads_them(stored, tmp_path):
    save_model(tmp_path, tie_word_embeddings=True)
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    table = (tensors.pop if "alone" in stored else tensors.get)("model.embed_tokens.weight")
    save_file(tensors | {"lm_head.weight": table.flip(0) if "differ" in stored else table.clone()}, path)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert worst_error(make_engine(tmp_path, dtype="float32"), reference) < 2e-4


def test_what_training_left_beside_the_weights_is_not_read(tmp_path, caplog):
    caplog.set_level("WARNING", "tokenbus.stages")  # A replay in this process would have silenced it.
    reference = save_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, tmp_path / "model_ema.safetensors")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert worst_error(make_engine(tmp_path, dtype="float32"), reference) < 2e-4
    assert "not part of the model" in caplog.text
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "deleted"}}')
    assert worst_error(make_engine(tmp_path, dtype="float32"), reference) < 2e-4


def test_a_cache_too_small_for_one_sequence_is_refused(tmp_path):
    save_model(tmp_path)
    with pytest.raises(StartupError, match="needs 16 blocks"):
        make_engine(tmp_path, num_gpu_blocks_override=15)
