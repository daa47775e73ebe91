"""Checkpoints in 4 bits, and in FP8 by tensor or by channel, against transformers with the same weights."""

import subprocess
import sys
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.stages.executor.checkpoints import MOE, logprob_errors, save_checkpoint
from tests.stages.executor.harness import make_engine, make_job, random_tokens, run, worst_error
from tests.stages.executor.hybrids import save_published
from tests.stages.executor.quantized.writers import Awq, Fp8, Gptq, Packed, compressed_tensors, shared_order
from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gemm.cpu_int4 import has_int4_product
from tokenbus.kernels.gemm.epilogue import Epilogue
from tokenbus.stages.executor.layers import quantization
from tokenbus.stages.executor.layers.quantization import (
    CpuInt4Weight,
    DenseWeight,
    FourBitWeight,
    Fp8Weight,
    SeparateExperts,
    WeightLoader,
)
from tokenbus.stages.executor.quantized.config import read_quantization
from tokenbus.stages.executor.weights import CheckpointWeights

DENSE = {"hidden_size": 128, "intermediate_size": 320, "head_dim": 32}
"""The last group of 128 in `down_proj` is not whole."""
SPARSE = DENSE | MOE | {"moe_intermediate_size": 96, "mlp_only_layers": [0]}
WRITERS = {
    "awq": Awq(),
    "awq in groups of 128": Awq(128),
    "gptq": Gptq(64),
    "gptq with zero points": Gptq(symmetric=False),
    "gptq v2": Gptq(symmetric=False, version="gptq_v2"),
    "gptq by channel": Gptq(-1),
    "gptq in groups of 256": Gptq(256),
    "gptq with act-order": Gptq(64, symmetric=False, order=shared_order),
    "gptq with dynamic groups": Gptq(128, symmetric=False, groups={"k_proj": 32, "up_proj": 64}),
    "compressed-tensors": Packed(),
    "compressed-tensors by channel": Packed(-1, symmetric=False),
    "compressed-tensors with act-order": Packed(symmetric=False, order=shared_order),
    "fp8 by channel": Fp8("channel"),
    "fp8 by tensor": Fp8("tensor"),
    "fp8 by tensor, as AutoFP8 has it": Fp8("tensor", "fp8"),
}


@pytest.fixture
def kept(monkeypatch):
    """The GPU's form, which works on the CPU too."""
    monkeypatch.setattr(quantization, "keeps_quantized", lambda _: True)


def kinds_of(engine):
    """Of qkv, gate and up in a dense layer, and gate and up among experts."""
    dense, sparse = engine.worker.runner.model.layers
    experts = sparse.mlp.gate_up
    expert = experts.experts[0] if isinstance(experts, SeparateExperts) else experts
    return [type(one) for one in (dense.attention.qkv.weight, dense.mlp.gate_up.weight, expert)]


@pytest.mark.parametrize("name", WRITERS)
def test_a_checkpoint_matches_its_dequantized_twin(name, either_form, tmp_path):
    reference = save_checkpoint(tmp_path, "Qwen3Moe", writer=WRITERS[name], attention_bias=True, **SPARSE)
    engine = make_engine(tmp_path, dtype="float32", enforce_eager=True)
    assert worst_error(engine, reference) < 2e-4
    assert (DenseWeight in kinds_of(engine)) == (either_form != "kept")


@pytest.mark.parametrize("stored", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["awq", "gptq with act-order"])
def test_in_16_bits_and_under_graphs_it_errs_by_rounding_only(name, stored, tmp_path):
    reference = save_checkpoint(tmp_path, "Qwen3Moe", writer=WRITERS[name], **SPARSE)
    assert logprob_errors(tmp_path, reference, dtype=stored, enforce_eager=False).median() < 0.05


@pytest.mark.skipif(not has_int4_product(torch.bfloat16), reason="needs AVX2")
@pytest.mark.parametrize("name", ["awq in groups of 128", "gptq", "gptq with act-order"])
def test_in_bfloat16_a_cpu_keeps_integers_in_4_bits_and_errs_as_with_their_twins(name, monkeypatch, tmp_path):
    reference = save_checkpoint(tmp_path, "Qwen3Moe", writer=WRITERS[name], attention_bias=True, **SPARSE)
    settings = {"dtype": "bfloat16", "device": "cpu"}
    assert kinds_of(make_engine(tmp_path, **settings)) == [CpuInt4Weight] * 3
    kept = logprob_errors(tmp_path, reference, **settings).median()
    monkeypatch.setattr(quantization, "has_int4_product", lambda _: False)
    assert kept < 1.3 * logprob_errors(tmp_path, reference, **settings).median()


@pytest.mark.usefixtures("kept")
@pytest.mark.parametrize(
    ("writer", "skipped", "kinds"),
    [
        (Awq(), ["model.layers.0.self_attn.k_proj"], [DenseWeight, FourBitWeight, FourBitWeight]),
        (Awq(), ["model.layers.1.mlp.experts.2.up_proj"], [FourBitWeight, FourBitWeight, DenseWeight]),
        (Gptq(order=lambda name: zlib.crc32(name.encode())), [], [DenseWeight] * 3),
    ],
    ids=["one of q, k and v skipped", "one expert skipped", "each in its own order"],
)
def test_projections_that_cannot_share_a_kernel_are_widened(writer, skipped, kinds, tmp_path):
    reference = save_checkpoint(tmp_path, "Qwen3Moe", writer=writer, skipped=skipped, **SPARSE)
    engine = make_engine(tmp_path, dtype="float32", enforce_eager=True)
    assert worst_error(engine, reference) < 2e-4
    assert kinds_of(engine) == kinds


def test_an_order_that_was_never_set_is_no_order(tmp_path):
    def writer(name, weight):
        return Packed()(name, weight) | {"weight_g_idx": torch.full([weight.shape[1]], -1, dtype=torch.int32)}

    writer.config = Packed().config
    assert logprob_errors(tmp_path, save_checkpoint(tmp_path, "Qwen3", writer=writer)).max() < 2e-4


@pytest.mark.parametrize("name", ["gptq with act-order", "compressed-tensors", "fp8 by channel"])
def test_a_quantized_router_and_head_are_widened(name, tmp_path):
    also, sizes = ["lm_head", "model.layers.1.mlp.gate"], SPARSE | {"num_experts": 8}
    reference = save_checkpoint(tmp_path, "Qwen3Moe", writer=WRITERS[name], also=also, **sizes)
    assert logprob_errors(tmp_path, reference).max() < 2e-4


@pytest.mark.usefixtures("kept")
@pytest.mark.parametrize(("kind", "name"), [("dense", "awq"), ("sparse", "gptq with act-order")])
def test_a_hybrid_matches_its_twin(kind, name, tmp_path):
    assert logprob_errors(tmp_path, save_published(tmp_path, kind, writer=WRITERS[name])).max() < 2e-4


@pytest.mark.usefixtures("kept")
@pytest.mark.parametrize(
    "name", [name for name in WRITERS if "act-order" not in name and "groups" not in name]
)
def test_random_weights_follow_the_config(name, tmp_path):
    save_checkpoint(tmp_path, "Qwen3Moe", writer=WRITERS[name], skipped=["layers.0.self_attn"], **SPARSE)
    engine = make_engine(tmp_path, load_format="dummy", dtype="float32", enforce_eager=True)
    kind = Fp8Weight if "fp8" in name else FourBitWeight
    assert kinds_of(engine) == [DenseWeight, kind, kind]
    [result] = run(engine, [make_job(random_tokens(9, seed=1), 8)])
    assert len(set(result.tokens)) > 1


MXFP4 = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}


def test_mxfp4_experts_are_read_as_transformers_reads_them(either_form, tmp_path):
    tensors, expected = {}, []
    for name, rows, runs in [("gate_up_proj", 192, 2), ("down_proj", 64, 3)]:
        blocks = torch.randint(256, (3, rows, runs, 16), dtype=torch.uint8)
        scales = torch.randint(110, 140, (3, rows, runs), dtype=torch.uint8)
        tensors |= {f"mlp.experts.{name}_blocks": blocks, f"mlp.experts.{name}_scales": scales}
        expected.append(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT.flatten(0, 1))
    save_file(tensors, tmp_path / "model.safetensors")
    weights = CheckpointWeights(tmp_path, torch.device("cpu"), torch.float32)
    read = WeightLoader(weights, read_quantization(MXFP4)).read_experts(
        "mlp.experts", 3, 64, 96, transposed=True
    )
    for weight, exact in zip(read, expected, strict=True):
        if either_form == "kept":
            assert torch.equal(weight.matrix.widen(torch.float32), exact)
            continue
        for expert, rows in zip(weight.experts, exact.chunk(3), strict=True):
            product = torch.empty(rows.T.shape)
            expert.multiply(torch.eye(len(product)), product, None, Epilogue.STORE)
            assert torch.equal(product, rows.T)


ROUNDED = ["awq", "gptq", "fp8 by channel", "fp8 by tensor", "mxfp4"]
WIDEN_WITHOUT_TRITON = """
import sys, torch
sys.modules["triton"] = None
parts = torch.load(sys.argv[1], weights_only=False)
torch.save([part.widen(torch.float32) for part in parts], sys.argv[1])
"""


def rounded(name, weight):
    config = MXFP4 if name == "mxfp4" else {"quantization_config": WRITERS[name].config}
    [stored] = read_quantization(config).formats
    return stored.round(weight)


@pytest.mark.parametrize("name", ROUNDED)
def test_rounding_errs_by_little(name):
    weight = torch.randn(48, 320)
    error = (rounded(name, weight).widen(torch.float32) - weight).norm() / weight.norm()
    assert 0 < error < (0.03 if "fp8" in name else 0.13)


def test_weights_widen_alike_where_there_is_no_triton(tmp_path):
    parts, path = [rounded(name, torch.randn(48, 320)) for name in ROUNDED], tmp_path / "parts.pt"
    torch.save(parts, path)
    subprocess.run([sys.executable, "-P", "-c", WIDEN_WITHOUT_TRITON, path], check=True)
    for part, widened in zip(parts, torch.load(path), strict=True):
        assert torch.equal(widened, part.widen(torch.float32))


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
FLOAT8 = {"num_bits": 8, "type": "float"}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            Gptq().config
            | {"dynamic": {r"-:.*\.0\.": {}, "+:.*up_proj": {"group_size": 64}, "-:.*attn.*": {}}},
            [None, None, 64, 32],
        ),
        (
            Awq().config | {"modules_to_not_convert": ["model.layers.*.self_attn", "mlp.up"]},
            [32, None, 32, 32],
        ),
        (
            Packed().config | {"ignore": ["re:.*self_attn", "model.layers.0.mlp.up_proj", "down_proj"]},
            [None, None, 32, 32],
        ),
        (compressed_tensors("pack-quantized", INT4, targets=["re:.*up_proj"]), [128, None, 128, None]),
    ],
)
def test_the_config_gives_each_module_its_format(config, expected):
    scheme = read_quantization({"quantization_config": config})
    modules = ["0.mlp.up_proj", "1.self_attn.q_proj", "1.mlp.up_proj", "1.mlp.down_proj"]
    formats = [scheme.format_of(f"model.layers.{module}") for module in modules]
    assert [one and one.group for one in formats] == expected


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"group_size": 64, "bits": 4}, "no quant_method"),
        ({"quant_method": "mxfp4"}, "quant_method 'mxfp4'"),
        (Awq().config | {"version": "gemv"}, "AWQ checkpoints with version 'gemv'"),
        (Awq().config | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (Awq(16).config, "group_size 16"),
        (Gptq().config | {"bits": 8}, "GPTQ checkpoints with bits 8"),
        (Gptq().config | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "bits 8"),
        (Gptq(version="marlin").config, "checkpoint_format 'marlin'"),
        (Gptq().config | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (Gptq().config | {"dynamic": {"-:(": {}}}, "is invalid"),
        (Gptq().config | {"group_size": "128"}, "is invalid.*group_size"),
        (compressed_tensors("pack-quantized", INT4 | {"num_bits": 8}), "'int8'"),
        (compressed_tensors("nvfp4-pack-quantized", INT4 | {"type": "float"}), "nvfp4.*'float4'"),
        (compressed_tensors("marlin-24", INT4), "'marlin-24'"),
        (compressed_tensors("pack-quantized", INT4, input_activations=FLOAT8), "input_activations 'float8'"),
        (compressed_tensors("float-quantized", FLOAT8 | {"group_size": 32}), "strategy 'group'"),
        (Packed().config | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (Packed().config | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
    ],
)
def test_a_variant_that_cannot_run_is_refused_by_name_from_the_config(config, words):
    with pytest.raises(StartupError, match=words):
        read_quantization({"quantization_config": config})


@pytest.mark.parametrize(
    ("suffix", "tensor", "words"),
    [
        ("scales", None, "lacks .*scales"),
        ("qzeros", None, "lacks .*qzeros"),
        ("scales", torch.full((3, 64), torch.inf), "not finite"),
        ("scales", torch.ones(3, 63), "config.json implies"),
        ("qweight", torch.ones(24, 64, dtype=torch.int32), "config.json implies"),
        ("qweight", torch.ones(12, 64), "is torch.float32"),
        ("g_idx", torch.zeros(96, dtype=torch.int32), "groups of .* do not each have"),
    ],
)
def test_a_damaged_checkpoint_is_refused(suffix, tensor, words, tmp_path):
    save_checkpoint(tmp_path, "Qwen3", writer=Gptq())
    path = tmp_path / "model.safetensors"
    tensors = load_file(path) | {f"model.layers.1.mlp.down_proj.{suffix}": tensor}
    save_file({name: one.clone() for name, one in tensors.items() if one is not None}, path)
    with pytest.raises(StartupError, match=words):
        make_engine(tmp_path)
