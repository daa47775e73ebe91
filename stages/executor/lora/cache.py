"""The adapters in main memory, by digest. One stays for as long as it is loaded, or a request holds it."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakValueDictionary

import psutil
import torch
from huggingface_hub import snapshot_download

from tokenbus.infra.errors import StartupError, UsageError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.adapters import Adapter
from tokenbus.stages.executor.lora.files import CONFIG, WEIGHTS, AdapterError, read_file, within
from tokenbus.stages.executor.lora.peft import (
    AdapterWeights,
    Factors,
    count_values,
    read_config,
    read_factors,
)
from tokenbus.stages.executor.models.decoder import Decoder

MAX_CONFIG_BYTES = 2**20
MAX_HEADER_BYTES = 2**22


class AdapterCache:
    def __init__(self, settings: Settings, model: Decoder, dtype: torch.dtype, device: torch.device) -> None:
        """Reads --lora-modules. Raises StartupError."""
        self._model, self._dtype, self._device = model, dtype, device
        self._max_rank = settings.max_lora_rank
        self._allowed = [folder.resolve() for folder in settings.allowed_lora_dirs]
        for folder in self._allowed:
            if not folder.is_dir():
                raise UsageError(f"{folder} is not a folder. Create it, or correct --allowed-lora-dirs.")
        self._held: WeakValueDictionary[str, AdapterWeights] = WeakValueDictionary()
        self.named: list[Adapter] = []
        self.loaded: list[AdapterWeights] = []
        for name, source in settings.lora_modules.items():
            try:
                folder = _locate(source)
                self.loaded.append(weights := self._read(folder, None))
            except AdapterError as error:
                raise StartupError(f"Cannot load the adapter {name} from {source}: {error}.") from None
            self.named.append(Adapter(name=name, path=str(folder), digest=weights.digest))

    def held(self, adapter: Adapter) -> AdapterWeights | None:
        return self._held.get(adapter.digest)

    def read(self, path: str) -> AdapterWeights:
        """For a caller's path. Raises AdapterError."""
        if not self._allowed:
            raise AdapterError("this server was started without --allowed-lora-dirs")
        return self._read(Path(path), self._allowed)

    def fetch(self, adapter: Adapter) -> AdapterWeights:
        """The very weights that it had when it was loaded. Raises AdapterError."""
        if weights := self.held(adapter):
            return weights
        own = (one for one in self.named if one.digest == adapter.digest or one.path == adapter.path)
        named = next(own, None)
        weights = self._read(Path(named.path), None) if named else self.read(adapter.path)
        if weights.digest != adapter.digest:
            raise AdapterError("its files have changed since it was loaded")
        return weights

    def _read(self, folder: Path, allowed: Sequence[Path] | None) -> AdapterWeights:
        folder = within(allowed).resolve(folder)
        text = read_file(folder, CONFIG, allowed, MAX_CONFIG_BYTES)
        config = read_config(text, self._max_rank)
        most = count_values(self._model, self._max_rank) * torch.float64.itemsize + MAX_HEADER_BYTES
        data = read_file(folder, WEIGHTS, allowed, most)
        # Of the bytes that are parsed, so a file that changes meanwhile cannot pass for another.
        digest = hashlib.sha256(hashlib.sha256(text).digest() + hashlib.sha256(data).digest()).hexdigest()
        if (weights := self._held.get(digest)) is None:
            if psutil.virtual_memory().available < 4 * len(data):
                raise AdapterError("too little main memory is left for it")
            sites = read_factors(config, data, self._model, self._dtype)
            if self._device.type == "cuda":  # so that the engine need not wait for the copy
                with torch.cuda.device(self._device):
                    sites = {key: Factors(a.pin_memory(), b.pin_memory()) for key, (a, b) in sites.items()}
            weights = self._held[digest] = AdapterWeights(digest, sites)
        return weights


def _locate(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder.absolute()
    if source.count("/") != 1 or source[0] in "/.~":
        raise AdapterError("there is no such folder")
    try:
        return Path(snapshot_download(source, allow_patterns=[CONFIG, WEIGHTS]))
    except Exception as error:  # the hub's client raises many kinds
        raise AdapterError(f"it is no folder, and the hub did not give it ({type(error).__name__})") from None
