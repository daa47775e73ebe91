"""Finds a model's definition and refuses it if it cannot run right. Then loads it and tries it out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.executor.models.hf.hooks import OWN, Unfit, decoder_of
from tokenbus.stages.executor.models.hf.introspection import Introspection
from tokenbus.stages.executor.models.hf.model import HfModel
from tokenbus.stages.executor.models.hf.self_check import check_against_itself
from tokenbus.stages.executor.models.model import HfDefinition
from tokenbus.stages.executor.sharing.sharing import Sharing
from tokenbus.stages.executor.weights import DummyWeights, load_pretrained, read_hf_config
from tokenbus.stages.model.files import read_json

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_GENERATORS = (
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)


@contextmanager
def refusing(name: str) -> Iterator[None]:
    """Whatever goes wrong in a model's own code becomes one line with the model's name."""
    try:
        yield
    except (StartupError, torch.OutOfMemoryError, MemoryError):
        raise
    except Unfit as unfit:
        raise StartupError(f"{name} cannot be served: it {unfit}.") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise StartupError(f"{name} cannot be served: transformers fails to run it ({reason}).") from error


def read_definition(settings: Settings, folder: Path, max_len: int) -> HfDefinition:
    raw = read_json(folder / "config.json")
    name = str(next(iter(raw.get("architectures") or []), None) or raw.get("model_type", "An unnamed model"))
    with refusing(name):
        if raw.get("quantization_config"):
            raise Unfit("is quantized, and runs from its transformers definition. Choose an unquantized one")
        kind, config = _find_classes(name, raw, folder, settings.trust_remote_code)
        # A config could name kernels to fetch from the hub.
        config._attn_implementation, config._experts_implementation = OWN, None
        text = config.get_text_config(decoder=True)
        _check_config(kind, config, text)
        _fix_frequencies(text, max_len)
        with torch.device("meta"):
            skeleton = kind._from_config(deepcopy(config)).eval()
        _check_skeleton(skeleton, max_len)
    parameters = sum(parameter.numel() for parameter in skeleton.parameters())
    return HfDefinition(name, kind, config, parameters, config.dtype or text.dtype, skeleton)


def outline_of(definition: HfDefinition, card: ModelCard, dtype: torch.dtype) -> HfModel | None:
    """The model on the meta device, unless its code needs the weights' values."""
    with suppress(Exception):
        return HfModel(definition.skeleton, card, dtype)
    return None


def _find_classes(name: str, raw: dict[str, Any], folder: Path, trusted: bool) -> tuple[Any, Any]:
    """transformers' own definition comes first, even where the repository's is trusted."""
    known = [names[kind] for names in _GENERATORS if (kind := raw.get("model_type", "")) in names]
    if name in _GENERATORS[0].values() and raw.get("model_type") in transformers.CONFIG_MAPPING:
        known.append(name)  # the text model of a multimodal one
    own_code = (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
    if known and (name in known or not own_code):
        config = read_hf_config(folder)
        if config.model_type != raw["model_type"] and config.model_type in _GENERATORS[0]:
            known = [_GENERATORS[0][config.model_type]]  # as for a Mistral with `layer_types`
        return getattr(transformers, name if name in known else known[0]), config
    if not own_code:
        raise Unfit(f"is not a decoder that transformers {transformers.__version__} defines")
    if not trusted:
        raise Unfit("needs its repository's own code. Read that code, then pass --trust-remote-code")
    config = read_hf_config(folder, trust_remote_code=True)
    return get_class_from_dynamic_module(own_code, folder), config


def _check_config(kind: Any, config: Any, text: Any) -> None:
    crossing = any(getattr(text, key, None) for key in ("add_cross_attention", "cross_attention_layers"))
    if config.is_encoder_decoder or crossing:
        raise Unfit("has cross-attention")
    if others := set(getattr(text, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        raise Unfit(f"has layers that are not plain attention ({', '.join(sorted(others))})")
    if getattr(kind, "_is_stateful", False):
        raise Unfit("has state-space or recurrent layers")
    if getattr(text, "alibi", False) or text.model_type in ("bloom", "mpt"):
        raise Unfit("uses ALiBi")
    if getattr(text, "attn_temperature_tuning", False):  # only thousands of rows on, where no trial looks
        raise Unfit("scales its queries by their place in the batch")


def _fix_frequencies(text: Any, max_len: int) -> None:
    """RoPE must not change as a sequence grows: its cached keys would be void, and it shares its batch."""
    rope = getattr(text, "rope_parameters", None) or {}
    for one in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if one.get("rope_type") == "dynamic" and max_len > text.max_position_embeddings:
            most = text.max_position_embeddings
            raise Unfit(f"changes its RoPE as a sequence grows. Pass --max-model-len {most}")
        if one.get("rope_type") == "longrope" and max_len > one["original_max_position_embeddings"]:
            one |= {
                f"short_{key}": one[f"long_{key}"] for key in ("factor", "mscale") if f"long_{key}" in one
            }


def _check_skeleton(skeleton: Any, max_len: int) -> None:
    parts = decoder_of(skeleton).named_modules()
    if any(isinstance(part, torch.nn.Conv1d) and "audio" not in name for name, part in parts):
        raise Unfit("mixes tokens by convolution")
    # Code that reads a tensor's values cannot run without weights. It is run again once it has them.
    with suppress(RuntimeError, ValueError, TypeError):
        Introspection(max_len).run(skeleton)


def load_hf_model(
    definition: HfDefinition,
    folder: Path | None,
    card: ModelCard,
    device: torch.device,
    dtype: torch.dtype,
    block_size: int,
    progress: Callable[[str], None],
    sharing: Sharing,
) -> HfModel:
    """Without a folder, its weights are random."""
    progress(f"loading {definition.name} from its transformers definition")
    options: dict[str, Any] = {"dtype": dtype, "attn_implementation": OWN}
    if dtype == torch.float64 or (device.type == "cuda" and dtype != torch.bfloat16):
        options["experts_implementation"] = "eager"  # PyTorch's grouped matmul lacks these types

    def load() -> Any:
        if folder is None:
            network = _draw(definition, DummyWeights(device, dtype), options)
        else:
            network = load_pretrained(
                definition.network_class, folder, deepcopy(definition.config), **options
            )
        return network.to(device).eval().requires_grad_(False)

    with refusing(definition.name):
        model = HfModel(sharing.part("model", load), card, dtype)
        if not sharing.is_standby:
            progress("checking it against its own forward pass")
            check_against_itself(model, card.max_model_len, block_size)
    return model


def _draw(definition: HfDefinition, weights: DummyWeights, options: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    with weights.device:
        network = definition.network_class._from_config(deepcopy(definition.config), **options)
    head = getattr(network.get_output_embeddings(), "weight", None)
    for name, parameter in network.named_parameters():
        # Dummy weights are scaled by their names, which follow Llama's.
        owner, _, leaf = name.rpartition(".")
        role = ""
        if parameter is head and "lm_head" not in name and "embed_tokens" not in name:
            role = ".lm_head"
        elif (
            "Norm" in type(network.get_submodule(owner)).__name__ and leaf == "weight" and "norm" not in name
        ):
            role = ".norm"
        if parameter.dim():
            parameter.data.copy_(weights.get(name + role, *parameter.shape))
    return network
