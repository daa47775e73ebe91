"""Keeps a copy of each update's checkpoint in the data folder, which the executors of a machine share.

What is checked and loaded is the copy. So a trainer may overwrite or delete its files once an update has
been answered, and an executor that restarts later still has the same weights.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import data_folder
from tokenbus.infra.settings import Settings
from tokenbus.stages.executor.allowed_dirs import AllowedDirs
from tokenbus.stages.model.checkpoint import CONFIG, WEIGHT_INDEX, WEIGHTS, weight_files
from tokenbus.stages.model.overrides import SOURCE
from tokenbus.stages.model.tensor_digests import forget_digests

TOKENIZER = "tokenizer.json"
SPARE_BYTES = 2**28
"""A copy leaves this much of the disk to the broker."""
CHUNK_BYTES = 2**24
_COMPLETE, _LOCK = ".complete", ".lock"


class CheckpointError(Exception):
    """Why a checkpoint cannot be used: a clause, to follow its path and a colon."""


class Copies:
    def __init__(self, settings: Settings) -> None:
        self._root = data_folder(settings) / "weights" / _hashed(settings.served_name)
        folders = [folder.resolve() for folder in settings.allowed_model_dirs]
        self.allowed = AllowedDirs(folders, "--allowed-model-dirs", CheckpointError)

    @contextmanager
    def copy(self, key: str, path: str) -> Iterator[Path]:
        """The copy of that name, made if need be. It is deleted if the block finds fault with it."""
        folder = self._root / key
        try:
            with self._locked():
                try:
                    if not (folder / _COMPLETE).exists():
                        _delete(folder)
                        folder.mkdir()
                        self._copy_checkpoint(self.allowed.resolve(Path(path)), folder)
                        (folder / _COMPLETE).touch()
                    yield folder
                except Exception as error:
                    if isinstance(error, CheckpointError | StartupError) or not (folder / _COMPLETE).exists():
                        _delete(folder)
                    raise
        except OSError as error:
            raise CheckpointError(f"it cannot be copied to {self._root} ({error})") from None
        except StartupError as error:
            raise CheckpointError(
                f"a file of it is damaged ({str(error).replace(str(folder), path)})"
            ) from None

    def keep_only(self, keys: Collection[str]) -> None:
        if self._root.is_dir():
            with self._locked():
                for folder in self._root.iterdir():
                    if folder.name not in (*keys, _LOCK):
                        _delete(folder)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._root.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        with (self._root / _LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _copy_checkpoint(self, source: Path, folder: Path) -> None:
        if not source.is_dir():
            raise CheckpointError("it is not a folder")
        before = _versions(source)
        small = [CONFIG, *before.keys() & {TOKENIZER, WEIGHT_INDEX}]
        self._copy_files(source, small, folder)
        if not (names := weight_files(folder, [*before])):
            raise CheckpointError(f"it has no {WEIGHTS} (only safetensors are read, never a pickled .bin)")
        if odd := [name for name in names if "/" in name or not name.endswith(".safetensors")]:
            raise CheckpointError(
                f"its {WEIGHT_INDEX} names {odd[0]!r:.200}, which is no safetensors file in it"
            )
        self._copy_files(source, names, folder)
        after = _versions(source)
        if changed := [name for name in (*small, *names) if before.get(name) != after.get(name)]:
            raise CheckpointError(f"its {changed[0]} changed while it was read. Wait until it is written")

    def _copy_files(self, source: Path, names: list[str], folder: Path) -> None:
        for name in names:
            try:
                original = self.allowed.open(source / name)
            except FileNotFoundError:
                raise CheckpointError(f"it has no {name}") from None
            with original, (folder / name).open("wb") as copy:
                if os.fstat(original.fileno()).st_size + SPARE_BYTES > shutil.disk_usage(folder).free:
                    raise CheckpointError(f"{self._root} has no room for a copy of its {name}")
                shutil.copyfileobj(original, copy, CHUNK_BYTES)
                copy.flush()
                os.fsync(copy.fileno())


def as_model(copy: Path, base: Path) -> Path:
    """A folder of links to the copy's weights, and to all other files of the `base` model.

    So no config, template or code ever comes from an update.
    """
    base = base.absolute()
    folder = copy / _hashed(str(base))
    folder.mkdir(exist_ok=True)
    own = [path for path in copy.iterdir() if _is_of_weights(path)]
    others = [path for path in base.iterdir() if not _is_of_weights(path) and path.name != SOURCE]
    for link in [link for link in folder.iterdir() if not link.exists()]:
        link.unlink()
    for path in (*own, *others):
        with suppress(FileExistsError):
            (folder / path.name).symlink_to(path)
    return folder


def _hashed(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def _is_of_weights(path: Path) -> bool:
    return path.suffix == ".safetensors" or path.name == WEIGHT_INDEX


def _versions(folder: Path) -> dict[str, tuple[int, ...]]:
    """By file. Unlike the time of modification, the time of change cannot be set back."""
    versions: dict[str, tuple[int, ...]] = {}
    for path in folder.iterdir():
        versions[path.name] = ()
        with suppress(OSError):
            stat = path.stat()
            versions[path.name] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return versions


def _delete(folder: Path) -> None:
    for path in folder.glob("*.safetensors"):
        forget_digests(path)
    shutil.rmtree(folder, ignore_errors=True)
