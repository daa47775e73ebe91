"""Tiny checkpoints with experts or in FP8, and how far an engine's logprobs are from a reference's."""

import itertools
import json

import torch
from safetensors.torch import save_file

from tests.stages.executor.harness import VOCAB, make_engine, make_job, random_tokens, run, save_model
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.weights import DummyWeights

MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "norm_topk_prob": True}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
"""As Qwen's checkpoints have it."""


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def round_blocks(weight, *, uneven):
    """Round a matrix in place, a block at a time, and return its FP8 values and their scales.

    `uneven` first gives each block a size of its own, so that a scale in the wrong place shows.
    """
    values = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = torch.empty([-(-size // 128) for size in weight.shape])
    for row, column in itertools.product(*map(range, scales.shape)):
        at = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
        if uneven:
            weight[at] *= 0.5 + torch.rand(())
        scales[row, column] = (weight[at].abs().max() / 448).bfloat16()
        values[at] = (weight[at] / scales[row, column]).clamp(-448, 448).to(values.dtype)
        weight[at] = values[at].float() * scales[row, column]
    return values, scales


def tensors_of(model, *, stacked=False):
    """Views of its weights by their names in a checkpoint, with the experts apart or stacked."""
    tensors = {}
    for name, parameter in model.named_parameters():
        if ".experts." not in name or stacked:
            tensors[name] = parameter.data
            continue
        prefix, _, whole = name.rpartition(".")
        kinds = whole.removesuffix("_proj").split("_")
        for expert, matrix in enumerate(parameter.data):
            for kind, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                tensors[f"{prefix}.{expert}.{kind}_proj.weight"] = part
    return tensors


def projections_of(tensors):
    return {name: tensor for name, tensor in tensors.items() if "_proj" in name and tensor.dim() > 1}


def save_checkpoint(folder, family, *, fp8=False, writer=None, stacked=False, skipped=(), also=(), **changes):
    """Returns transformers' model, in float32 and with the weights that the checkpoint stands for.

    A `writer` from `quantized.writers` gets the projections that are not `skipped`, and the modules `also`.
    """
    torch.manual_seed(0)
    model = save_model(folder, family, **changes)
    draw = DummyWeights(torch.device("cpu"), torch.float32)
    for name, matrix in projections_of(tensors_of(model)).items():
        matrix.copy_(draw.get(name, *matrix.shape))
    tensors = tensors_of(model, stacked=stacked)
    for name, weight in projections_of(tensors).items():
        if fp8 and name.removesuffix(".weight") not in skipped:
            rounded = [round_blocks(matrix, uneven=True) for matrix in weight.view(-1, *weight.shape[-2:])]
            values, scales = (torch.stack(kind) for kind in zip(*rounded, strict=True))
            tensors[name] = values.view(weight.shape)
            tensors[f"{name}_scale_inv"] = scales if weight.dim() == 3 else scales[0]
    modules = [name.removesuffix(".weight") for name in projections_of(tensors)]
    for module in (one for one in [*modules, *also] if writer and one not in skipped):
        written = writer(module, tensors.pop(f"{module}.weight"))
        tensors |= {f"{module}.{suffix}": tensor.contiguous() for suffix, tensor in written.items()}
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if fp8 or writer:
        scheme = writer.config if writer else FP8
        change_config(folder, quantization_config=scheme | {"modules_to_not_convert": ["lm_head", *skipped]})
    return model


def logprob_errors(folder, reference, prompt_tokens=50, output_tokens=6, **settings):
    """Of every token at every position, through chunked prefill and decode."""
    settings = {"dtype": "float32", "max_num_batched_tokens": 32, "enforce_eager": True} | settings
    prompt = random_tokens(prompt_tokens, seed=1)
    everything = LogprobParams(token_ids=list(range(VOCAB)), prompt_from=0)
    [result] = run(make_engine(folder, **settings), [make_job(prompt, output_tokens, logprobs=everything)])
    ours = [[entry.logprob for entry in at.chosen] for at in result.prompt_logprobs[1:] + result.logprobs]
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + result.tokens[:-1]])).logits[0]
    assert logits.std() > 1
    return (torch.tensor(ours) - logits.log_softmax(1)).abs()
