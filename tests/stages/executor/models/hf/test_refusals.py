"""Models that would run wrong do not start, and nothing that a repository brings runs unasked."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.stages.executor.harness import make_engine, save_model, worst_error
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.models.registry import choose_definition
from tokenbus.stages.model.vocab import Vocab

CODE = """
import pathlib
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP

pathlib.Path({proof!r}).touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnMLP(LlamaMLP):
    def forward(self, x):
        return super().forward({mixed})


class OwnForCausalLM(transformers.LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp.__class__ = OwnMLP
"""
AUTO_MAP = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_with_code(folder, mixed="x"):
    reference, proof = save_model(folder, "Llama"), folder / "it-ran"
    (folder / "own.py").write_text(CODE.format(proof=str(proof), mixed=mixed))
    edit_config(folder, architectures=["OwnForCausalLM"], model_type="own", auto_map=AUTO_MAP)
    return reference, proof


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.getbasetemp() / "modules"
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(cache))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("Mamba", {}, "not plain attention|state-space"),
        ("Qwen3Next", {}, "linear_attention"),
        ("Bloom", {}, "ALiBi"),
        ("Falcon", {"alibi": True}, "ALiBi"),
        ("GptOss", {"num_hidden_layers": 2}, "attention sinks"),
        ("GPT2", {"add_cross_attention": True}, "cross-attention"),
        ("GPTNeo", {}, "does not use transformers' attention interface"),
        ("Gemma3Text", {"use_bidirectional_attention": True}, "is not causal"),
        ("Gemma", {"rope_parameters": DYNAMIC, "max_position_embeddings": 128}, "--max-model-len 128"),
        ("Gemma", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ("T5", {}, "not a decoder"),
    ],
)
def test_a_config_alone_is_enough_to_refuse_by_name(family, changes, words, tmp_path):
    getattr(transformers, f"{family}Config")(**changes).save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=[f"{family}ForCausalLM"])
    with pytest.raises(StartupError, match=f"^{family}ForCausalLM cannot be served: .*({words})"):
        choose_definition(Settings(model_impl="transformers"), tmp_path, 256)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_counts_positions_its_own_way_is_refused(dtype, tmp_path):
    save_model(tmp_path, "Roberta", is_decoder=True, pad_token_id=1)
    with pytest.raises(StartupError, match="does not count them from 0"):
        make_engine(tmp_path, dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_mixes_tokens_outside_attention_is_refused(dtype, tmp_path):
    save_with_code(tmp_path, mixed="x.cumsum(1)")
    with pytest.raises(StartupError, match=r"OwnForCausalLM .* other logits when sequences are packed"):
        make_engine(tmp_path, dtype=dtype, trust_remote_code=True)


def test_a_repositorys_code_runs_only_with_the_flag(tmp_path):
    reference, proof = save_with_code(tmp_path)
    with pytest.raises(StartupError, match="pass --trust-remote-code"):
        make_engine(tmp_path)
    assert not proof.exists()
    assert worst_error(make_engine(tmp_path, dtype="float32", trust_remote_code=True), reference) < 2e-4
    assert proof.exists()


def test_a_tokenizers_code_neither_runs_nor_asks_to(tmp_path, monkeypatch):
    _, proof = save_with_code(tmp_path)
    (tmp_path / "tokenizer.json").unlink()
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(own))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    with pytest.raises(StartupError, match=r"tokenizer\.json"):
        Vocab.load(tmp_path)
    assert not proof.exists()


def test_weights_are_whole_and_never_come_from_a_pickle(tmp_path):
    save_model(tmp_path, "Gemma")
    path = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        torch.save(tensors, tmp_path / name)
    edit_config(tmp_path, transformers_weights="adapter_model.bin")
    save_file(tensors | {"model.norm.weight": torch.ones(3)}, path)
    with pytest.raises(StartupError, match=r"model\.norm\.weight has shape \[3\]"):
        make_engine(tmp_path)
    del tensors["model.norm.weight"]
    save_file(tensors, path)
    with pytest.raises(StartupError, match=r"lacks model\.norm\.weight"):
        make_engine(tmp_path)
    path.unlink()
    with pytest.raises(StartupError, match=r"model\.safetensors"):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"enable_lora": True}, "Leave out --enable-lora"), ({"model_impl": "vllm"}, "Leave out --model-impl")],
)
def test_flags_that_need_our_decoder_are_refused(settings, words, tmp_path):
    save_model(tmp_path, "Gemma")
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path, **settings)
