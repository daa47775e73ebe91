"""Reads a config into the few ways in which the supported families differ from one another."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tokenbus.infra.errors import StartupError
from tokenbus.stages.executor.models.quantization import Quantization, read_quantization
from tokenbus.stages.folder import for_transformers, read_json

# The others change their frequencies as a sequence grows, which would void its cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


class NotDefinedHere(StartupError):
    """Our decoder is not this model, though transformers may define it."""


class Mixture(NamedTuple):
    experts: int
    picks: int
    """How many of them a token goes to."""
    width: int
    normalized: bool
    """Whether the shares of those picked add up to 1."""


class LayerKind(NamedTuple):
    window: int = 0
    """How many tokens attention sees, the current one included. 0 is all."""
    rotates: bool = True
    mixture: Mixture | None = None
    """What the layer has instead of one MLP."""


class Traits(NamedTuple):
    layers: list[LayerKind]
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norm: bool = False

    @property
    def mixture(self) -> Mixture | None:
        return next((kind.mixture for kind in self.layers if kind.mixture), None)


def _windows(config: Any) -> list[int]:
    return [(config.sliding_window or 0) if kind == "sliding_attention" else 0 for kind in config.layer_types]


def _llama(config: Any) -> Traits:
    bias = config.attention_bias
    return Traits([LayerKind()] * config.num_hidden_layers, bias, bias, config.mlp_bias)


def _mistral(config: Any) -> Traits:
    return Traits([LayerKind(config.sliding_window or 0)] * config.num_hidden_layers)


def _ministral(config: Any) -> Traits:
    return Traits([LayerKind(window) for window in _windows(config)])


def _qwen2(config: Any) -> Traits:
    return Traits([LayerKind(window) for window in _windows(config)], qkv_bias=True)


def _qwen3(config: Any) -> Traits:
    bias = config.attention_bias
    return Traits([LayerKind(window) for window in _windows(config)], bias, bias, head_norm=True)


def _qwen3_moe(config: Any) -> Traits:
    experts, picks, every = config.num_experts, config.num_experts_per_tok, config.decoder_sparse_step
    if every < 1 or (experts > 0 and not 0 < picks <= experts):
        raise StartupError(
            f"config.json picks {picks} of {experts} experts, in one layer of every {every}. Correct it."
        )
    mixture = Mixture(experts, picks, config.moe_intermediate_size, config.norm_topk_prob)
    sparse = [
        experts > 0 and (index + 1) % every == 0 and index not in config.mlp_only_layers
        for index in range(config.num_hidden_layers)
    ]
    layers = [LayerKind(config.sliding_window or 0, mixture=mixture if one else None) for one in sparse]
    return Traits(layers, config.attention_bias, config.attention_bias, head_norm=True)


def _smollm3(config: Any) -> Traits:
    kinds = zip(_windows(config), config.no_rope_layers, strict=False)  # despite its name, 1 rotates
    return _llama(config)._replace(layers=[LayerKind(window, bool(rotates)) for window, rotates in kinds])


FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "LlamaForCausalLM": _llama,
    "MistralForCausalLM": _mistral,
    "MinistralForCausalLM": _ministral,
    "Qwen2ForCausalLM": _qwen2,
    "Qwen3ForCausalLM": _qwen3,
    "Qwen3MoeForCausalLM": _qwen3_moe,
    "SmolLM3ForCausalLM": _smollm3,
}
TEXT_MODELS = {"Idefics3ForConditionalGeneration": "model.text_model"}
"""Vision models, and where in their checkpoints the decoder is."""


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    tied: bool
    traits: Traits
    frequencies: torch.Tensor
    rope_scale: float
    stored_dtype: torch.dtype | None
    quantization: Quantization | None = None
    prefix: str = "model"
    """Of its tensors' names, the head's aside."""

    @property
    def projection_parameters(self) -> int:
        """Those that FP8 applies to."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        widths = (
            kind.mixture.experts * kind.mixture.width if kind.mixture else self.intermediate_size
            for kind in self.traits.layers
        )
        return sum(self.hidden_size * (attention + 3 * width) for width in widths)

    @property
    def parameters(self) -> int:
        """Norms, biases and routers aside."""
        return self.projection_parameters + (1 if self.tied else 2) * self.vocab_size * self.hidden_size

    @property
    def cache_values_per_token(self) -> int:
        return 2 * len(self.traits.layers) * self.kv_heads * self.head_size


def read_architecture(folder: Path, max_model_len: int) -> Architecture:
    raw = read_json(folder / "config.json")
    family = next(iter(raw.get("architectures") or []), None) or raw.get("model_type", "unnamed")
    if family not in FAMILIES | TEXT_MODELS:
        raise NotDefinedHere(f"tokenbus does not define {family}, only {', '.join(FAMILIES | TEXT_MODELS)}.")
    quantization = read_quantization(raw)
    try:
        with for_transformers(folder) as path:
            config: Any = AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds for a config that it rejects
        reason = " ".join(str(error).split())
        raise StartupError(
            f"transformers cannot read {folder / 'config.json'}; correct it: {reason}"
        ) from error

    whole, prefix = config, TEXT_MODELS.get(family, "model")
    if family in TEXT_MODELS:
        family, config = _text_model(family, whole)
    elif (family := _family_of(config)) not in FAMILIES:
        raise NotDefinedHere(f"tokenbus does not define {family}, which config.json's model_type names.")
    rope = config.rope_parameters
    for setting, value, known in [
        ("hidden_act", config.hidden_act, ("silu", "swish")),
        ("is_causal", getattr(config, "is_causal", True), (True,)),
        ("rope_type", rope.get("rope_type"), _ROPE_TYPES),
        ("partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,)),
    ]:
        if value not in known:
            raise NotDefinedHere(f"tokenbus does not define {family} with {setting} {value!r}.")
    if rope["rope_type"] == "dynamic" and max_model_len > config.max_position_embeddings:
        raise StartupError(
            "Dynamic RoPE scaling is supported up to the model's own length. "
            f"Pass --max-model-len {config.max_position_embeddings}."
        )

    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if rope["rope_type"] == "default":
        frequencies, rope_scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2) / head_size), 1.0
    else:
        frequencies, rope_scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        eps=config.rms_norm_eps,
        tied=whole.tie_word_embeddings,
        traits=FAMILIES[family](config),
        frequencies=frequencies,
        rope_scale=rope_scale,
        stored_dtype=whole.dtype,
        prefix=prefix,
        quantization=quantization,
    )


def _family_of(config: Any) -> str:
    """transformers goes by the config's class, which is Ministral's for a Mistral with `layer_types`."""
    return type(config).__name__.replace("Config", "ForCausalLM")


def _text_model(family: str, whole: Any) -> tuple[str, Any]:
    """A vision model's decoder: its family, and its config."""
    inner = _family_of(whole.text_config)
    if inner not in FAMILIES:
        raise StartupError(f"{family} is not supported with {inner} as its decoder. Choose another model.")
    if getattr(whole, "quantization_config", None):
        raise StartupError(f"Quantized checkpoints of {family} are not supported. Choose its bfloat16 one.")
    return inner, whole.text_config
