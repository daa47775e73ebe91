"""Chooses a model's definition: ours where we have one, and else transformers'. This needs no weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.layers.attention import ROPE_TYPES, rope_of
from tokenbus.stages.executor.layers.delta import GATE_PROJECTIONS
from tokenbus.stages.executor.layers.latent import INDEX_PROJECTIONS
from tokenbus.stages.executor.models import gemma4, glm, gpt_oss, llama, mistral, qwen, qwen3_5
from tokenbus.stages.executor.models.decoder import Decoder, DecoderLayer, Storage
from tokenbus.stages.executor.models.model import HfDefinition, NotDefinedHere, require
from tokenbus.stages.executor.models.mtp import MtpHead
from tokenbus.stages.executor.quantized.config import Quantization, read_quantization
from tokenbus.stages.executor.weights import read_hf_config
from tokenbus.stages.model.files import read_json

FAMILIES: dict[str, Callable[[Any, int], DecoderLayer]] = {
    "DeepseekV3ForCausalLM": glm.deepseek_v3,
    "DeepseekV32ForCausalLM": glm.deepseek_v32,
    "Gemma4ForCausalLM": gemma4.Gemma4Layer,
    "Gemma4UnifiedForCausalLM": gemma4.Gemma4Layer,
    "Glm4MoeLiteForCausalLM": glm.deepseek_v3,
    "GlmMoeDsaForCausalLM": glm.glm5,
    "GptOssForCausalLM": gpt_oss.gpt_oss,
    "LlamaForCausalLM": llama.llama,
    "MistralForCausalLM": mistral.mistral,
    "MinistralForCausalLM": mistral.ministral,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
    "Qwen3_5ForCausalLM": qwen3_5.qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5.qwen3_5_moe,
    "SmolLM3ForCausalLM": llama.smollm3,
}
"""For each architecture, what makes a layer from transformers' config and the layer's index."""
MTP_HEADS: dict[str, Callable[[Any], MtpHead]] = {
    "DeepseekV3ForCausalLM": partial(glm.mtp_head, glm.deepseek_v3),
    "DeepseekV32ForCausalLM": partial(glm.mtp_head, glm.deepseek_v32),
    "Glm4MoeLiteForCausalLM": partial(glm.mtp_head, glm.deepseek_v3),
    "GlmMoeDsaForCausalLM": partial(glm.mtp_head, glm.glm5),
    "Qwen3_5ForCausalLM": qwen3_5.mtp_head,
    "Qwen3_5MoeForCausalLM": qwen3_5.mtp_head,
}
"""For each architecture whose checkpoints may have a head for drafts, what makes it from the config."""
TEXT_MODELS = {"Idefics3ForConditionalGeneration": "model.text_model"}
"""Vision models, and where in their checkpoints the decoder is."""
TEXT_ONLY = (
    "Gemma4ForConditionalGeneration",
    "Gemma4UnifiedForConditionalGeneration",
    "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration",
)
"""Vision models of which only the decoder is read."""
_PARTLY_ROTARY = (qwen3_5.qwen3_5, qwen3_5.qwen3_5_moe)


def choose_definition(settings: Settings, folder: Path, max_len: int) -> Decoder | HfDefinition:
    """Raises StartupError."""
    if settings.model_impl != "transformers":
        try:
            return define_decoder(folder, max_len, fp8=settings.quantization == "fp8")
        except NotDefinedHere as lack:
            if settings.model_impl != "auto":
                raise StartupError(
                    f"{lack} Leave out --model-impl to use transformers' definition."
                ) from None
    from tokenbus.stages.executor.models.hf.loader import read_definition  # slow to import

    definition = read_definition(settings, folder, max_len)
    if definition.name in TEXT_MODELS:
        raise StartupError(f"{definition.name} takes images only on our own decoder. Leave out --model-impl.")
    for flag, given in [
        ("--enable-lora", settings.enable_lora),
        ("--tensor-parallel-size", settings.tensor_parallel_size > 1),
        ("--quantization", settings.quantization != "auto"),
        ("--kv-cache-dtype", settings.kv_cache_dtype != "auto"),
    ]:
        if given:
            raise StartupError(f"{definition.name} runs from its transformers definition. Leave out {flag}.")
    return definition


def define_decoder(folder: Path, max_model_len: int, *, fp8: bool = False) -> Decoder:
    """With `fp8`, weights that are stored wider will be rounded as they load."""
    raw = read_json(folder / "config.json")
    family = next(iter(raw.get("architectures") or []), None) or raw.get("model_type", "unnamed")
    if family not in (defined := [*FAMILIES, *TEXT_MODELS, *TEXT_ONLY]):
        raise NotDefinedHere(f"tokenbus does not define {family}, only {', '.join(defined)}.")
    rounding = Quantization.at_load(skipped=GATE_PROJECTIONS + INDEX_PROJECTIONS) if fp8 else None
    quantization = read_quantization(raw) or rounding
    config = read_hf_config(folder)
    whole = config
    prefixes: tuple[str, ...] = ("model", "model.language_model")
    if family in TEXT_MODELS:
        prefixes = (TEXT_MODELS[family],)
        family, config = _text_model(family, whole)
    elif (family := _family_of(config := whole.get_text_config())) not in FAMILIES:
        raise NotDefinedHere(f"tokenbus does not define {family}, which config.json's model_type names.")
    elif config is not whole:
        prefixes = prefixes[::-1]
    make_layer, is_gemma = FAMILIES[family], FAMILIES[family] is gemma4.Gemma4Layer
    if is_gemma:
        require(family, "hidden_activation", config.hidden_activation, ("gelu_pytorch_tanh",))
    else:
        require(family, "hidden_act", config.hidden_act, ("silu", "swish"))
    require(family, "is_causal", getattr(config, "is_causal", True), (True,))
    layers = [make_layer(config, index) for index in range(config.num_hidden_layers)]
    for layer_type in {layer.layer_type for layer in layers}:
        _check_rope(family, config, rope_of(config, layer_type), max_model_len)
    storage = Storage(prefixes, whole.tie_word_embeddings, whole.dtype or config.dtype, quantization)
    decoder = (gemma4.Gemma4Decoder if is_gemma else Decoder)(config, layers, storage)
    if family in MTP_HEADS:
        decoder.mtp_head = MTP_HEADS[family](config)
    return decoder


def _check_rope(family: str, config: Any, rope: dict[str, Any], max_model_len: int) -> None:
    own = ("proportional",) if FAMILIES[family] is gemma4.Gemma4Layer else ()
    require(family, "rope_type", kind := rope.get("rope_type"), ROPE_TYPES + own)
    if kind not in own and FAMILIES[family] not in _PARTLY_ROTARY:
        require(family, "partial_rotary_factor", rope.get("partial_rotary_factor") or 1, (1,))
    if kind == "dynamic" and max_model_len > config.max_position_embeddings:
        raise StartupError(
            "Dynamic RoPE scaling is supported up to the model's own length. "
            f"Pass --max-model-len {config.max_position_embeddings}."
        )


def _family_of(config: Any) -> str:
    """transformers goes by the config's class, which is Ministral's for a Mistral with `layer_types`."""
    return type(config).__name__.removesuffix("Config").removesuffix("Text") + "ForCausalLM"


def _text_model(family: str, whole: Any) -> tuple[str, Any]:
    """A vision model's decoder: its family, and its config."""
    inner = _family_of(whole.text_config)
    if inner not in FAMILIES:
        raise StartupError(f"{family} is not supported with {inner} as its decoder. Choose another model.")
    if getattr(whole, "quantization_config", None):
        raise StartupError(f"Quantized checkpoints of {family} are not supported. Choose its bfloat16 one.")
    return inner, whole.text_config
