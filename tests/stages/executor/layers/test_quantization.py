"""FP8 checkpoints and --quantization fp8, against transformers."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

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
from tests.stages.executor.latents import save_latent
from tests.stages.executor.windowed import save_windowed
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.kernels.gemm.fp8 import dequantize
from tokenbus.stages.executor.layers import quantization
from tokenbus.stages.executor.quantized.formats import Float8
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


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_matches_transformers(name, either_form, tmp_path):
    family, changes = CHECKPOINTS[name]
    assert logprob_errors(tmp_path, save_checkpoint(tmp_path, family, fp8=True, **changes)).max() < 2e-4


@pytest.mark.parametrize("stored", [torch.float32, torch.float8_e8m0fnu])
def test_scales_that_are_powers_of_two_match_transformers(stored, tmp_path):
    pytest.importorskip("accelerate")
    family = type(save_checkpoint(tmp_path, "Qwen3", fp8=True, **WHOLE))
    tensors = load_file(path := tmp_path / "model.safetensors")
    scales = {name: one.log2().round().exp2().to(stored) for name, one in tensors.items() if "scale" in name}
    save_file({name: one.clone() for name, one in (tensors | scales).items()}, path)
    change_config(tmp_path, quantization_config=FP8 | {"scale_fmt": "ue8m0"})
    widening = transformers.FineGrainedFP8Config(dequantize=True)
    reference = family.from_pretrained(tmp_path, dtype=torch.float32, quantization_config=widening)
    assert logprob_errors(tmp_path, reference).max() < 2e-4


@pytest.mark.parametrize("name", ["qwen3", "experts"])
def test_in_bfloat16_and_under_graphs_it_errs_by_rounding_only(name, tmp_path):
    family, changes = CHECKPOINTS[name]
    reference = save_checkpoint(tmp_path, family, fp8=True, **changes)
    bound = 0.15 if quantization.rounds_activations(torch.device(DEVICE), torch.bfloat16) else 0.05
    assert logprob_errors(tmp_path, reference, dtype="bfloat16", enforce_eager=False).median() < bound


def round_inputs(_, inputs):
    blocks = inputs[0].unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


@pytest.mark.usefixtures("rounded_activations")
def test_with_rounded_activations_it_matches_transformers_that_rounds_them(tmp_path):
    """A small error can tip a value to the next code, and that tips more. So this takes few positions."""
    if DEVICE == "cuda":
        pytest.skip("tensor cores add FP8 products with too few bits to tip the same values")
    reference = save_checkpoint(tmp_path, "Llama", fp8=True, attention_bias=True, **WHOLE)
    assert logprob_errors(tmp_path, reference, 4, 2).median() > 1e-2
    for name, module in reference.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(round_inputs)
    assert logprob_errors(tmp_path, reference, 4, 2).median() < 2e-4


@pytest.mark.usefixtures("rounded_activations")
@pytest.mark.parametrize(
    ("name", "least", "most"),
    [("ragged, with biases", 0, 2e-4), ("experts", 1e-2, 0.15), ("some modules skipped", 1e-2, 0.15)],
)
def test_activations_are_rounded_only_for_matrices_of_whole_blocks(name, least, most, tmp_path):
    family, changes = CHECKPOINTS[name]
    median = logprob_errors(tmp_path, save_checkpoint(tmp_path, family, fp8=True, **changes)).median()
    assert least <= median < most


def in_fp8(values):
    return values.to(torch.float8_e4m3fn).float()


@pytest.mark.parametrize(
    "save",
    [partial(save_checkpoint, family="Qwen3"), partial(save_windowed, kind="gemma with experts")],
    ids=["Qwen3", "Gemma 4"],
)
def test_an_fp8_cache_matches_transformers_that_rounds_its_own(save, tmp_path, monkeypatch):
    def attend(module, query, key, value, *rest, **options):
        return sdpa_attention_forward(module, query, in_fp8(key), in_fp8(value), *rest, **options)

    reference = save(tmp_path)
    assert logprob_errors(tmp_path, reference, kv_cache_dtype="fp8").median() > 1e-2
    reference.set_attn_implementation("sdpa")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    assert logprob_errors(tmp_path, reference, kv_cache_dtype="fp8").median() < 2e-4


@pytest.mark.parametrize("kind", ["glm-4.7-flash", "glm-5.2"])
def test_so_does_one_of_latents_and_of_an_indexers_keys(kind, tmp_path, monkeypatch):
    reference = save_latent(tmp_path, kind)
    assert logprob_errors(tmp_path, reference, kv_cache_dtype="fp8").median() > 1e-2
    attention = type(reference.model.layers[0].self_attn)
    if not hasattr(attention, "expand_kv"):
        pytest.skip("this transformers has no place at which to round them")
    expand, keys = attention.expand_kv, modeling_glm_moe_dsa.prepare_indexer_keys
    monkeypatch.setattr(attention, "expand_kv", lambda self, *parts: expand(self, *map(in_fp8, parts)))
    monkeypatch.setattr(
        modeling_glm_moe_dsa, "prepare_indexer_keys", lambda *given, **more: in_fp8(keys(*given, **more))
    )
    assert logprob_errors(tmp_path, reference, kv_cache_dtype="fp8").median() < 2e-4


def test_an_fp8_cache_holds_twice_the_tokens(monkeypatch, tmp_path):
    save_checkpoint(tmp_path, "Qwen3")
    monkeypatch.setattr(memory, "available_bytes", lambda *_: 2**24)
    monkeypatch.setattr(memory, "_step_bytes", lambda *_: 0)
    settings = {"dtype": "bfloat16", "num_gpu_blocks_override": None, "enforce_eager": True}
    engines = (make_engine(tmp_path, kv_cache_dtype=name, **settings) for name in ("auto", "fp8"))
    wide, narrow = (engine.worker.runner.caches[0].keys for engine in engines)
    assert (len(narrow), narrow.nbytes) == (2 * len(wide), wide.nbytes)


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
    codes, scales = Float8().round(weight)
    widened = dequantize(codes, scales, torch.float32)
    smallest_step = scales.repeat_interleave(128, 1)[:, :300] * 2.0**-9
    assert ((widened - weight).abs() <= torch.maximum(weight.abs() / 16, smallest_step / 2)).all()
    assert not widened[128:, :128].any()


def test_random_weights_follow_the_config(monkeypatch, tmp_path):
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: True)
    save_checkpoint(tmp_path, "Qwen3Moe", fp8=True, skipped=["layers.0.self_attn", "mlp.gate"], **SPARSE)
    dense, sparse = make_engine(tmp_path, load_format="dummy", enforce_eager=True).worker.runner.model.layers
    weights = [
        dense.attention.qkv.weight,
        dense.mlp.gate_up.weight,
        sparse.attention.qkv.weight,
        sparse.mlp.down,
    ]
    assert [isinstance(weight, quantization.DenseWeight) for weight in weights] == [True, False, False, False]


@pytest.mark.parametrize("published", [False, True])
def test_executors_must_agree_on_the_flag_if_it_changes_the_weights(published, tmp_path):
    save_checkpoint(tmp_path, "Qwen3", fp8=published)
    with_it, without = (describe_weights(Settings(quantization=one), tmp_path) for one in ("fp8", "auto"))
    assert (with_it == without) == published


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (FP8 | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
        (FP8 | {"scale_fmt": "ue4m3"}, "scale_fmt 'ue4m3'"),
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
