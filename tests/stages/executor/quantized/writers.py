"""Writes matrices in the quantized formats, a nibble at a time. `check_libraries.py` has the real writers.

A writer overwrites a matrix with the weights that it stands for, and returns its tensors by their suffixes.
Scales have four significant bits, so those weights are exact in any type.
"""

import math
import zlib
from dataclasses import dataclass, field

import torch


def pack_words(nibbles, order=range(8)):
    """Each eight of the last dimension make a word, whose nibble i is the `order[i]`th of them."""
    padded = torch.nn.functional.pad(nibbles.long(), (0, -nibbles.shape[-1] % 8))
    return sum(padded[..., source::8] << 4 * place for place, source in enumerate(order)).int().contiguous()


def draw_integers(weight, group, symmetric, shuffle):
    """Codes, scales, zero points and each input's group. With a seed in `shuffle`, groups are scattered."""
    rows, inputs = weight.shape
    owners = torch.arange(inputs) // (inputs if group == -1 else group)
    if shuffle is not None:
        owners = owners[torch.randperm(inputs, generator=torch.Generator().manual_seed(shuffle))]
    shape = rows, int(owners.max()) + 1
    scales = torch.randint(8, 16, shape) * 2.0 ** round(math.log2(inputs**-0.5 / 50))
    zeros = torch.full(shape, 8) if symmetric else torch.randint(5, 11, shape)
    if not symmetric:
        zeros[0, 0], zeros[3, -1] = 0, 15
    codes = torch.randint(16, weight.shape)
    weight.copy_((codes - zeros[:, owners]) * scales[:, owners])
    return codes, scales, zeros, owners.int()


def shared_order(name):
    """Projections of one input have one act-order, as calibration would give them."""
    return zlib.crc32(name.rpartition(".")[0].encode())


@dataclass
class Awq:
    group: int = 32

    @property
    def config(self):
        return {
            "quant_method": "awq",
            "bits": 4,
            "group_size": self.group,
            "version": "GEMM",
            "zero_point": True,
        }

    def __call__(self, name, weight):
        codes, scales, zeros, _ = draw_integers(weight, self.group, False, None)
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        return {
            "qweight": pack_words(codes.T, order),
            "qzeros": pack_words(zeros.T, order),
            "scales": scales.T.half(),
        }


@dataclass
class Gptq:
    group: int = 32
    symmetric: bool = True
    order: object = None
    """Gives the seed of a module's act-order."""
    version: str = "gptq"
    groups: dict = field(default_factory=dict)
    """Other group sizes, by the end of a module's name."""

    @property
    def config(self):
        dynamic = {f"+:.*{end}": {"group_size": size} for end, size in self.groups.items()}
        sizes = {"bits": 4, "group_size": self.group, "sym": self.symmetric, "desc_act": bool(self.order)}
        return {"quant_method": "gptq", "checkpoint_format": self.version, "dynamic": dynamic} | sizes

    def __call__(self, name, weight):
        group = self.groups.get(name.rpartition(".")[2], self.group)
        codes, scales, zeros, owners = draw_integers(
            weight, group, self.symmetric, self.order and self.order(name)
        )
        words = pack_words(zeros.T) - (0x11111111 if self.version == "gptq" else 0)
        return {"qweight": pack_words(codes).T, "qzeros": words, "scales": scales.T.half(), "g_idx": owners}


def compressed_tensors(layout, weights, **scheme):
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights} | scheme},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


@dataclass
class Packed:
    group: int = 32
    symmetric: bool = True
    order: object = None

    @property
    def config(self):
        sizes = (
            {"strategy": "channel"} if self.group == -1 else {"strategy": "group", "group_size": self.group}
        )
        return compressed_tensors("pack-quantized", {"num_bits": 4, "symmetric": self.symmetric} | sizes)

    def __call__(self, name, weight):
        codes, scales, zeros, owners = draw_integers(
            weight, self.group, self.symmetric, self.order and self.order(name)
        )
        tensors = {"weight_packed": pack_words(codes), "weight_scale": scales.bfloat16()}
        tensors |= {} if self.symmetric else {"weight_zero_point": pack_words(zeros.T).T}
        return tensors | ({"weight_g_idx": owners} if self.order else {})


@dataclass
class Fp8:
    strategy: str
    method: str = "compressed-tensors"

    @property
    def config(self):
        if self.method == "fp8":
            return {"quant_method": "fp8", "activation_scheme": "static"}
        numbers = {"num_bits": 8, "type": "float", "strategy": self.strategy}
        return compressed_tensors(
            "float-quantized", numbers, input_activations=numbers | {"strategy": "token"}
        )

    def __call__(self, name, weight):
        shape = (len(weight), 1) if self.strategy == "channel" else () if self.method == "fp8" else (1,)
        scales = weight.abs().max() / 448 * (1 + 3 * torch.rand(shape))
        codes = (weight / scales).to(torch.float8_e4m3fn)
        weight.copy_(codes.float() * scales)
        return {"weight": codes, "weight_scale": scales, "input_scale": torch.ones(())}
