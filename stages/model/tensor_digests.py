"""Hashes every byte of a model's tensors, once for each version of a file.

A tensor has a digest of its own, so that weights compare equal however they are sharded, and so that
threads can share a file. The digests are cached under what the file system knows of the file.
"""

import hashlib
import json
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from tokenbus.infra.settings import cache_folder

CHUNK_BYTES = 2**20
MAX_THREADS = 16
SETTLED_AFTER = 2.0
"""Seconds. A younger file's digests are not cached: its coarse times might not show the next write."""


class TensorEntry(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


class _Cached(msgspec.Struct):
    version: tuple[int, ...]
    digests: dict[str, str]


def read_header(file: BinaryIO) -> tuple[int, dict[str, TensorEntry]]:
    """Where a safetensors file's data begins, and its tensors by name. Raises ValueError if it is damaged."""
    size = os.fstat(file.fileno()).st_size
    try:
        [length] = struct.unpack("<Q", file.read(8))
        entries = msgspec.json.decode(file.read(min(length, size)), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        tensors = {name: msgspec.json.decode(entry, type=TensorEntry) for name, entry in entries.items()}
    except (struct.error, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None
    if not all(
        0 <= one.data_offsets[0] <= one.data_offsets[1] <= size - 8 - length for one in tensors.values()
    ):
        raise ValueError("a tensor lies outside the file")
    return 8 + length, tensors


def tensor_digests(path: Path) -> dict[str, str]:
    """By the tensors' names. Raises OSError or ValueError."""
    with path.open("rb") as file:
        # Unlike the time of modification, the time of change cannot be set back.
        stat, cache = os.fstat(file.fileno()), _cache_file(path)
        version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        with suppress(OSError, msgspec.DecodeError):
            if (cached := msgspec.json.decode(cache.read_bytes(), type=_Cached)).version == version:
                return cached.digests
        settled = time.time() - stat.st_ctime > SETTLED_AFTER
        base, tensors = read_header(file)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
            hashed = pool.map(partial(_hash_tensor, file.fileno(), base), tensors.values())
            digests = dict(zip(tensors, hashed, strict=True))
    if settled:
        with suppress(OSError):  # Without a cache, or with a torn one, the next start hashes again.
            cache.parent.mkdir(parents=True, exist_ok=True)
            cache.write_bytes(msgspec.json.encode(_Cached(version, digests)))
    return digests


def forget_digests(path: Path) -> None:
    """For a file that is about to be deleted."""
    with suppress(OSError):
        _cache_file(path).unlink()


def _hash_tensor(descriptor: int, base: int, tensor: TensorEntry) -> str:
    digest = hashlib.sha256(json.dumps([tensor.dtype, tensor.shape]).encode())
    start, end = tensor.data_offsets
    for offset in range(start, end, CHUNK_BYTES):
        digest.update(os.pread(descriptor, min(CHUNK_BYTES, end - offset), base + offset))
    return digest.hexdigest()


def _cache_file(path: Path) -> Path:
    return Path(cache_folder(), "tensors", hashlib.sha256(bytes(path.resolve())).hexdigest()[:32])
