"""Gives a definition its weights, and tries it out."""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.model import ModelCard
from tokenbus.stages.executor.models.generic.config import refusing
from tokenbus.stages.executor.models.generic.definition import Definition
from tokenbus.stages.executor.models.generic.hooks import OWN
from tokenbus.stages.executor.models.generic.model import GenericModel
from tokenbus.stages.executor.models.generic.trial import check_against_itself
from tokenbus.stages.executor.models.weights import DummyWeights
from tokenbus.stages.folder import for_transformers


def load_generic(
    definition: Definition,
    folder: Path | None,
    card: ModelCard,
    device: torch.device,
    dtype: torch.dtype,
    block_size: int,
    progress: Callable[[str], None],
) -> GenericModel:
    """Without a folder, its weights are random."""
    progress(f"loading {definition.name} from its transformers definition")
    options = {"dtype": dtype, "attn_implementation": OWN}
    if dtype == torch.float64 or (device.type == "cuda" and dtype != torch.bfloat16):
        options["experts_implementation"] = "eager"  # PyTorch's grouped matmul lacks these types
    with refusing(definition.name):
        if folder is None:
            network = _draw(definition, DummyWeights(device, dtype), options)
        else:
            network = _read(definition, folder, options)
        model = GenericModel(network.to(device).eval().requires_grad_(False), card, dtype)
        progress("checking it against its own forward pass")
        check_against_itself(model, card.max_model_len, block_size)
    return model


def _read(definition: Definition, folder: Path, options: dict[str, Any]) -> Any:
    if (folder / "adapter_config.json").exists():  # transformers would apply it, even from a pickle
        raise StartupError(f"{folder} holds an adapter beside the model. Merge it, or move it away.")
    with for_transformers(folder) as path:
        network, report = definition.kind.from_pretrained(
            path,
            config=deepcopy(definition.config),
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    # transformers has drawn all of these at random.
    if missing := report["missing_keys"]:
        raise StartupError(f"The checkpoint in {folder} lacks {min(missing)}. Download the model again.")
    if mismatched := report["mismatched_keys"]:
        name, stored, implied = min(mismatched)
        raise StartupError(
            f"{name} has shape {list(stored)}, but config.json implies {list(implied)}. "
            f"Check that the files in {folder} are of one model."
        )
    return network


def _draw(definition: Definition, weights: DummyWeights, options: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    with weights.device:
        network = definition.kind._from_config(deepcopy(definition.config), **options)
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
