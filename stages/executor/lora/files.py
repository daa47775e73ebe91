"""Reads an adapter's two files, and only from where that is allowed."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokenbus.stages.executor.allowed_dirs import AllowedDirs

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class AdapterError(Exception):
    """Why an adapter cannot be used: a clause, to follow its name and a colon."""


def within(allowed: Sequence[Path] | None) -> AllowedDirs:
    return AllowedDirs(allowed, "--allowed-lora-dirs", AdapterError)


def read_file(folder: Path, name: str, allowed: Sequence[Path] | None, most_bytes: int) -> bytes:
    try:
        with within(allowed).open(folder / name) as file:
            if (size := os.fstat(file.fileno()).st_size) > most_bytes:
                raise AdapterError(f"its {name} is too large for an adapter of this model")
            return file.read(size)
    except FileNotFoundError:
        hint = " (only safetensors are read, never a pickled .bin)" if name == WEIGHTS else ""
        raise AdapterError(f"it has no {name}{hint}") from None
    except OSError as error:
        raise AdapterError(f"its {name} cannot be read ({error.strerror})") from None
