"""Checkpoints that the formats' own libraries calibrate and write, against the weights that they read back.

The libraries are heavy, so this file runs only when it is named. See docs/contributing.md.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.stages.executor.checkpoints import MOE, save_checkpoint
from tests.stages.executor.harness import VOCAB, make_engine, make_job, random_tokens, run, worst_error
from tokenbus.infra.settings import DEMO_MODEL, Settings
from tokenbus.stages.model.checkpoint import fetch

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
FAMILIES = {"Qwen3": SIZES, "Qwen3Moe": SIZES | MOE | {"num_experts": 4, "moe_intermediate_size": 128}}


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """GPTQModel writes its logs to the working directory."""
    monkeypatch.chdir(tmp_path)


def dequantized(folder, marker, widen):
    """The checkpoint's tensors, with `widen(module, its tensors)` for each module that has a `marker`."""
    tensors = load_file(folder / "model.safetensors")
    for module in [name.removesuffix(f".{marker}") for name in tensors if name.endswith(f".{marker}")]:
        own = {
            name.rpartition(".")[2]: tensors.pop(name)
            for name in list(tensors)
            if name.rpartition(".")[0] == module
        }
        tensors[f"{module}.weight"] = widen(module, own).contiguous()
    return tensors


def with_autoawq(source, folder, samples, group=32):
    awq = pytest.importorskip("awq")
    from awq.utils.packing_utils import dequantize_gemm

    model = awq.AutoAWQForCausalLM.from_pretrained(str(source), device_map="cpu")
    config = {"w_bit": 4, "q_group_size": group, "zero_point": True, "version": "GEMM"}
    model.quantize(None, config, calib_data=samples, max_calib_seq_len=len(samples[0]))
    model.save_quantized(str(folder))
    return dequantized(folder, "qweight", lambda _, own: dequantize_gemm(**own, bits=4, group_size=group).T)


def with_gptqmodel(source, folder, samples, **config):
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # On two cores it takes one, and then fails.
    library = pytest.importorskip("gptqmodel")
    settings = library.QuantizeConfig(**{"bits": 4, "group_size": 32, "offload_to_disk": False} | config)
    model = library.GPTQModel.load(str(source), settings, dtype=torch.float16)
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples])
    model.save(str(folder))
    loaded = library.GPTQModel.load(str(folder), backend=library.BACKEND.TORCH, dtype=torch.float16).model
    return dequantized(
        folder, "qweight", lambda module, _: loaded.get_submodule(module).dequantize_weight().T
    )


def with_llmcompressor(source, folder, samples, scheme):
    library = pytest.importorskip("llmcompressor")
    from compressed_tensors import BaseCompressor, QuantizationConfig
    from datasets import Dataset
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*mlp.gate$"])
    data = Dataset.from_dict({"input_ids": samples, "attention_mask": [[1] * len(ids) for ids in samples]})
    library.oneshot(model=str(source), recipe=recipe, dataset=data, output_dir=str(folder))
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    [group] = QuantizationConfig.model_validate(written).config_groups.values()
    reader = BaseCompressor.get_value_from_registry(written["format"])
    return dequantized(folder, "weight_scale", lambda _, own: reader.decompress(own, group)["weight"])


ACT_ORDER = {"desc_act": True, "act_group_aware": False, "sym": False}
DYNAMIC = {
    r"-:.*\.0\.mlp.*": {},
    "+:.*k_proj": {"group_size": 64},
    "+:.*down_proj": {"group_size": 128, "sym": False},
}
CASES = {
    "awq": ("Qwen3", with_autoawq, {}),
    "gptq": ("Qwen3", with_gptqmodel, {}),
    "gptq with act-order and zero points": ("Qwen3", with_gptqmodel, ACT_ORDER),
    "gptq v2": ("Qwen3", with_gptqmodel, {"format": "gptq_v2", "sym": False}),
    "gptq with dynamic rules": ("Qwen3", with_gptqmodel, {"dynamic": DYNAMIC}),
    "gptq experts": ("Qwen3Moe", with_gptqmodel, ACT_ORDER),
    "W4A16 experts": ("Qwen3Moe", with_llmcompressor, {"scheme": "W4A16"}),
} | {
    scheme: ("Qwen3", with_llmcompressor, {"scheme": scheme})
    for scheme in ("W4A16", "W4A16_ASYM", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")
}


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_matches_its_dequantized_twin(name, tmp_path):
    (family, quantize, options), source, folder = CASES[name], tmp_path / "source", tmp_path / "quantized"
    save_checkpoint(source, family, eos_token_id=0, pad_token_id=0, **FAMILIES[family])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(source / "tokenizer.json"), eos_token="!", pad_token="!"
    )
    tokenizer.save_pretrained(source)
    tensors = quantize(source, folder, [random_tokens(128, seed, VOCAB) for seed in range(8)], **options)
    shutil.copy(source / "tokenizer.json", folder)
    assert "quantization_config" in json.loads((folder / "config.json").read_text())
    save_file(
        {name: one.float() for name, one in tensors.items()}, source / "model.safetensors", {"format": "pt"}
    )
    twin = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert worst_error(make_engine(folder, dtype="float32"), twin) < 2e-4


@pytest.mark.timeout(1800)
def test_a_real_model_still_answers(tmp_path):
    source = fetch(Settings(model=DEMO_MODEL), weights=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    text = tokenizer((Path(__file__).parents[4] / "LICENSE").read_text()).input_ids
    with_gptqmodel(source, tmp_path, [text[at : at + 256] for at in range(0, 2048, 256)], **ACT_ORDER)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    [result] = run(make_engine(tmp_path, dtype="auto"), [make_job(prompt, 12, sampling={"temperature": 0})])
    assert "Paris" in tokenizer.decode(result.tokens)
