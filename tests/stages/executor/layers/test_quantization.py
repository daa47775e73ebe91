"""FP8 checkpoints and --quantization fp8, against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.stages.executor.checkpoints import (
    FP8,
    MOE,
    change_config,
    logprob_errors,
    projections_of,
    round_blocks,
    save_checkpoint,
    tensors_of,
)
from tests.stages.executor.harness import DEVICE, make_engine
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.kernels.gemm.fp8 import dequantize
from tokenbus.stages.executor.layers import quantization
from tokenbus.stages.executor.layers.quantization import quantize
from tokenbus.stages.executor.models.registry import choose_definition
from tokenbus.stages.executor.worker import memory
from tokenbus.stages.model.fingerprint import describe_weights

WHOLE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
RAGGED = {"hidden_size": 136, "intermediate_size": 200, "head_dim": 40}
"""No width is a whole number of blocks, so none of k, v and up begins at a block's edge."""
SPARSE = WHOLE | MOE | {"moe_intermediate_size": 128, "mlp_only_layers": [0]}
SKIPPED = ["model.layers.0.self_attn.k_proj", "model.layers.1.mlp.experts.2.up_proj"]
CHECKPOINTS = {
    "qwen3": ("Qwen3", WHOLE),
    "ragged, with biases": ("Llama", RAGGED | {"attention_bias": True, "mlp_bias": True}),
    "experts": ("Qwen3Moe", SPARSE),
    "stacked experts": ("Qwen3Moe", SPARSE | {"stacked": True}),
    "some modules skipped": ("Qwen3Moe", SPARSE | {"skipped": SKIPPED}),
}


@pytest.fixture(params=["widened at load", "kept"])
def either_form(request, monkeypatch):
    """The first is the CPU's and the second the GPU's, but each works on both."""
    for module in (quantization, memory):
        monkeypatch.setattr(module, "keeps_fp8", lambda _: request.param == "kept")
    return request.param


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_matches_transformers(name, either_form, tmp_path):
    family, changes = CHECKPOINTS[name]
    assert logprob_errors(tmp_path, save_checkpoint(tmp_path, family, fp8=True, **changes)).max() < 2e-4


@pytest.mark.parametrize("name", ["qwen3", "experts"])
def test_in_bfloat16_and_under_graphs_it_errs_by_rounding_only(name, tmp_path):
    family, changes = CHECKPOINTS[name]
    reference = save_checkpoint(tmp_path, family, fp8=True, **changes)
    assert logprob_errors(tmp_path, reference, dtype="bfloat16", enforce_eager=False).median() < 0.05


@pytest.mark.parametrize("name", ["qwen3", "experts"])
def test_transformers_reads_the_same_weights_from_these_checkpoints(name, tmp_path):
    pytest.importorskip("accelerate")
    family, changes = CHECKPOINTS[name]
    reference = save_checkpoint(tmp_path, family, fp8=True, **changes)
    widening = transformers.FineGrainedFP8Config(dequantize=True)
    loaded = type(reference).from_pretrained(tmp_path, dtype=torch.float32, quantization_config=widening)
    torch.testing.assert_close(loaded.state_dict(), reference.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", ["ragged, with biases", "experts", "stacked experts"])
def test_the_flag_rounds_each_projection_by_blocks(name, either_form, tmp_path):
    family, changes = CHECKPOINTS[name]
    reference = save_checkpoint(tmp_path, family, **changes)
    for matrix in projections_of(tensors_of(reference)).values():
        round_blocks(matrix, uneven=False)
    assert logprob_errors(tmp_path, reference, quantization="fp8").max() < 2e-4


def test_rounding_keeps_zeros_and_errs_by_half_a_step_at_most():
    weight = torch.randn(200, 300) * torch.logspace(-6, 2, 300)
    weight[128:, :128] = 0
    codes, scales = quantize(weight)
    widened = dequantize(codes, scales, torch.float32)
    smallest_step = scales.repeat_interleave(128, 1)[:, :300] * 2.0**-9
    assert ((widened - weight).abs() <= torch.maximum(weight.abs() / 16, smallest_step / 2)).all()
    assert not widened[128:, :128].any()


def test_random_weights_follow_the_config(monkeypatch, tmp_path):
    monkeypatch.setattr(quantization, "keeps_fp8", lambda _: True)
    save_checkpoint(tmp_path, "Qwen3Moe", fp8=True, skipped=["layers.0.self_attn", "mlp.gate"], **SPARSE)
    dense, sparse = make_engine(tmp_path, load_format="dummy", enforce_eager=True).worker.runner.model.layers
    weights = [
        dense.attention.qkv.weight,
        dense.mlp.gate_up.weight,
        sparse.attention.qkv.weight,
        sparse.mlp.down,
    ]
    assert [isinstance(weight, quantization.Fp8Weight) for weight in weights] == [False, True, True, True]


def test_only_the_rounded_model_must_fit_where_it_is_kept(either_form, monkeypatch, tmp_path):
    reference = save_checkpoint(tmp_path, "Qwen3Moe", **SPARSE)
    monkeypatch.setattr(memory, "available_bytes", lambda *_: int(1.2 * reference.num_parameters()))
    settings = Settings(quantization="fp8")
    arguments = choose_definition(settings, tmp_path, 256), torch.bfloat16, torch.device(DEVICE), settings
    if either_form == "kept":
        memory.check_weights_fit(*arguments)
    else:
        with pytest.raises(StartupError, match="Too little memory"):
            memory.check_weights_fit(*arguments)


@pytest.mark.parametrize("published", [False, True])
def test_executors_must_agree_on_the_flag_if_it_changes_the_weights(published, tmp_path):
    save_checkpoint(tmp_path, "Qwen3", fp8=published)
    with_it, without = (describe_weights(Settings(quantization=one), tmp_path) for one in ("fp8", "auto"))
    assert (with_it == without) == published


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method 'gptq'"),
        ({"quant_method": "compressed-tensors"}, "quant_method 'compressed-tensors'"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "weight_block_size None"),
        (FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"scale_fmt": "ue8m0"}, "scale_fmt 'ue8m0'"),
        (FP8 | {"modules_to_not_convert": 7}, "modules_to_not_convert"),
        ("fp8", "Expected `object.*quantization_config"),
        (None, "q_proj.weight is torch.float8_e4m3fn"),
    ],
)
def test_another_format_is_refused_by_name(config, words, tmp_path):
    save_checkpoint(tmp_path, "Qwen3", fp8=True)
    change_config(tmp_path, quantization_config=config)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "tensor", "words"),
    [
        ("_scale_inv", None, "with their scales"),
        ("_scale_inv", torch.ones(1, 2), "config.json implies"),
        ("_scale_inv", torch.full((1, 1), torch.nan), "not finite"),
        ("_scale_inv", torch.ones(1, 1, dtype=torch.uint8), "scales of torch.uint8"),
        ("", torch.ones(64, 96, dtype=torch.int8), "is torch.int8"),
    ],
)
def test_a_damaged_checkpoint_is_refused(suffix, tensor, words, tmp_path):
    save_checkpoint(tmp_path, "Qwen3", fp8=True)
    path = tmp_path / "model.safetensors"
    tensors = load_file(path) | {f"model.layers.1.mlp.down_proj.weight{suffix}": tensor}
    save_file({name: one.clone() for name, one in tensors.items() if one is not None}, path)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)
