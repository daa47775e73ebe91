"""Reads an adapter's two files, and only from where that is allowed."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class AdapterError(Exception):
    """Why an adapter cannot be used: a clause, to follow its name and a colon."""


def resolve(path: Path, allowed: Sequence[Path] | None) -> Path:
    """Without links and `..`. The refusal is the same whether or not something is there."""
    try:
        resolved = Path(os.path.realpath(path))
    except ValueError:
        raise AdapterError("its path is not a valid one") from None
    if allowed is not None and not any(map(resolved.is_relative_to, allowed)):
        raise AdapterError("it is outside the folders of --allowed-lora-dirs")
    return resolved


def read_file(folder: Path, name: str, allowed: Sequence[Path] | None, most_bytes: int) -> bytes:
    path = resolve(folder / name, allowed)
    try:
        # A named pipe would block, and a link may have been put there since the path was resolved.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            about = os.fstat(file.fileno())
            if not stat.S_ISREG(about.st_mode):
                raise AdapterError(f"its {name} is not a regular file")
            if about.st_size > most_bytes:
                raise AdapterError(f"its {name} is too large for an adapter of this model")
            return file.read(about.st_size)
    except FileNotFoundError:
        hint = " (only safetensors are read, never a pickled .bin)" if name == WEIGHTS else ""
        raise AdapterError(f"it has no {name}{hint}") from None
    except OSError as error:
        raise AdapterError(f"its {name} cannot be read ({error.strerror})") from None
