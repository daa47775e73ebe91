"""Where a model's tensors come from, under their Hugging Face names: a checkpoint, or a seed.

Whole networks that transformers defines are loaded here too, for the decoders in `models.hf` and for pooling.
"""

import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
import transformers
from safetensors import SafetensorError, safe_open

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.stages.model.checkpoint import ADAPTER_CONFIG, weight_paths
from tokenbus.stages.model.files import for_transformers

logger = logging.getLogger(__name__)

HEAD = "lm_head.weight"
ALL = slice(None)
_MOST_MAPPED = 64 * 2**20
"""An open file keeps what was read from it in memory, but opening one of thousands of tensors takes 10 ms."""


class Weights(Protocol):
    device: torch.device
    dtype: torch.dtype

    def get(self, name: str, *shape: int, rows: slice = ALL) -> torch.Tensor:
        """`shape` is that of the whole tensor, of which only `rows` are read."""

    def has(self, name: str) -> bool:
        """Whether a file holds this tensor."""

    def stored(self, name: str, *shape: int, at: tuple[slice, ...] = ()) -> torch.Tensor:
        """As `get`, but in the type that the file has, and with a slice for any of its dimensions."""

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a tensor that a file must hold."""


def read_tables(
    weights: Weights, name: str, *shape: int, tied: bool, rows: slice = ALL
) -> tuple[torch.Tensor, torch.Tensor]:
    """The embeddings of that name, and these `rows` of the head.

    As in transformers, tied ones may be stored under either name. If both are stored and differ, each is
    kept: training can part them, and leave the config as it was.
    """
    if tied and not (weights.has(name) and weights.has(HEAD)):
        table = weights.get(HEAD if weights.has(HEAD) else name, *shape)
        return table, table[rows]
    embedding, head = weights.get(name, *shape), weights.get(HEAD, *shape, rows=rows)
    return embedding, embedding[rows] if tied and torch.equal(embedding[rows], head) else head


class CheckpointWeights:
    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self._folder = folder
        if (folder / ADAPTER_CONFIG).exists():  # transformers would apply it, but it may be merged already
            logger.warning("The adapter in %s is not part of the model. --lora-modules serves one.", folder)
        self._files: dict[Path, Any] = {}
        self._mapped_bytes = 0
        self._paths: dict[str, Path] = {}
        for path in sorted(weight_paths(folder)):
            try:
                with safe_open(path, "pt") as file:
                    self._paths |= dict.fromkeys(file.keys(), path)
            except (OSError, SafetensorError) as error:
                raise StartupError(f"Cannot read {path} ({error}). Download the model again.") from error

    def get(self, name: str, *shape: int, rows: slice = ALL) -> torch.Tensor:
        tensor = self._mapped(name, shape)
        if tensor.is_floating_point() and tensor.itemsize == 1:
            raise StartupError(
                f"{name} is {tensor.dtype}, and only matrices may be, with their scales and a "
                "quantization_config. Choose another checkpoint."
            )
        return tensor[rows].to(self.device, self.dtype, copy=True)

    def has(self, name: str) -> bool:
        return name in self._paths

    def stored(self, name: str, *shape: int, at: tuple[slice, ...] = ()) -> torch.Tensor:
        return self._mapped(name, shape)[at].to(self.device, copy=True)

    def shape_of(self, name: str) -> tuple[int, ...]:
        return tuple(self._file_with(name).get_slice(name).get_shape())

    def _file_with(self, name: str) -> Any:
        if name not in self._paths:
            raise _lacks(self._folder, name)
        path, files = self._paths[name], self._files
        if path not in files:
            files[path] = safe_open(path, "pt")
        return files[path]

    def _mapped(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor: torch.Tensor = self._file_with(name).get_tensor(name)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED:
            self._files, self._mapped_bytes = {}, 0
        if tensor.shape != shape:
            raise _mismatch(self._folder, name, tensor.shape, shape)
        return tensor


class DummyWeights:
    """Seeded by name, and scaled so that logits spread widely and depend on the context.

    With the usual small weights, noise alone would pick the tokens and exactness would prove nothing.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None = None) -> None:
        """They are rounded to the `stored` type, so that a CPU keeps them as compactly as a checkpoint's."""
        self.device, self.dtype, self._stored = device, dtype, stored or dtype

    def get(self, name: str, *shape: int, rows: slice = ALL) -> torch.Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        values = torch.randn(shape, generator=generator, device=self.device)
        if name.endswith("A_log"):  # from heads that forget at once to heads that hardly do
            values = values * 2 - 3
        elif name.endswith("layer_scalar"):  # so that a tied head does not just find the input token again
            values = values * 0.1 + 0.7
        elif len(shape) == 1:
            values = values * 0.1 + ("norm" in name or ("router" in name and name.endswith("scale")))
        else:
            values *= (2 if "embed_tokens" in name or "lm_head" in name else 1) * shape[1] ** -0.5
        return values[rows].to(self._stored).to(self.dtype, copy=rows != ALL)

    def has(self, name: str) -> bool:
        return False

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise KeyError(name)

    def stored(self, name: str, *shape: int, at: tuple[slice, ...] = ()) -> torch.Tensor:
        return self.get(name, *shape)[at]


def open_weights(
    settings: Settings, folder: Path, device: torch.device, dtype: torch.dtype, stored: torch.dtype | None
) -> Weights:
    dummy = settings.load_format == "dummy"
    return DummyWeights(device, dtype, stored) if dummy else CheckpointWeights(folder, device, dtype)


def read_hf_config(folder: Path, *, trust_remote_code: bool = False) -> Any:
    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        with for_transformers(folder) as path:
            config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers raises many kinds for a config that it rejects
        reason = " ".join(str(error).split())[:300]
        raise StartupError(
            f"transformers cannot read {folder / 'config.json'}; correct it: {reason}"
        ) from error
    vars(config).pop("transformers_weights", None)  # It could name a pickle.
    return config


def load_pretrained(
    network_class: Any, folder: Path, config: Any, needs: Callable[[str], bool] = bool, **options: Any
) -> Any:
    """Refuses a misshapen tensor, or a missing one that the caller `needs`: transformers would draw it."""
    if (folder / ADAPTER_CONFIG).exists():  # transformers would apply it, even from a pickle
        raise StartupError(f"{folder} holds an adapter beside the model. Merge it, or move it away.")
    with for_transformers(folder) as path:
        network, report = network_class.from_pretrained(
            path,
            config=config,
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
    if missing := list(filter(needs, report["missing_keys"])):
        raise _lacks(folder, min(missing))
    if mismatched := report["mismatched_keys"]:
        raise _mismatch(folder, *min(mismatched))
    return network


def _lacks(folder: Path, name: str) -> StartupError:
    return StartupError(f"The checkpoint in {folder} lacks {name}. Download the model again.")


def _mismatch(folder: Path, name: str, stored: tuple[int, ...], implied: tuple[int, ...]) -> StartupError:
    return StartupError(
        f"{name} has shape {list(stored)}, but config.json implies {list(implied)}. "
        f"Check that the files in {folder} are of one model."
    )
