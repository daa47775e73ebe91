"""Puts a loaded network's tensors into segments, without ever having much of it in memory twice.

A segment of weights is sealed: its last word makes its 64-bit words add up to a known sum.
"""

import ctypes
import platform
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch

from tokenbus.stages.executor.sharing.segments import Segment

ALIGNMENT = 512
"""As in PyTorch's own allocator for GPUs."""
SEGMENTS_PER_PART, LEAST_SEGMENT = 16, 2**27
_SEAL, _WORD = 0x5EA1ED, 8

Storage = list[torch.Tensor]
"""The tensors that hold one storage."""


class Arena:
    """A segment into which a CPU packs weights in the first place. Only what is taken of it is memory."""

    def __init__(self) -> None:
        self.segment = Segment(psutil.virtual_memory().total, torch.device("cpu"))
        self.used, self._lock = 0, threading.Lock()

    def take(self, size: int) -> torch.Tensor:
        with self._lock:
            start, self.used = self.used, self.used + aligned(size)
        self.segment.use_huge_pages(start, start + size)
        return self.segment.data[start : start + size]

    def close(self) -> Segment:
        self.segment.shrink(self.used + _WORD)
        return _sealed(self.segment)


def move_to_segments(tensors: list[torch.Tensor], device: torch.device) -> Iterator[Segment]:
    """Copy a segment's worth at a time, and point the tensors at the copy, which frees the originals."""
    holders: defaultdict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in (*tensors, *(one._base for one in tensors if one._base is not None)):
        holders[start_of(tensor)][id(tensor)] = tensor
    storages = [[*found.values()] for found in holders.values()]
    enough = max(sum(map(_size_of, storages)) // SEGMENTS_PER_PART, LEAST_SEGMENT)
    batch, size = [], 0
    for storage in storages:
        batch.append(storage)
        size += aligned(_size_of(storage))
        if size >= enough or storage is storages[-1]:
            _free_unused(device)
            yield _move(batch, Segment(size + _WORD, device))
            batch, size = [], 0
    if storages:
        _free_unused(device)


def is_intact(segment: Segment) -> bool:
    return int(segment.data.view(torch.int64).sum()) == _SEAL


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def start_of(tensor: torch.Tensor) -> int:
    """The address of its storage."""
    return tensor.untyped_storage().data_ptr()


@torch.no_grad()
def point(tensor: Any, segment: Segment, offset: int, shape: Sequence[int], strides: Sequence[int]) -> None:
    tensor.set_(segment.data.untyped_storage(), offset, shape, strides)


def _size_of(storage: Storage) -> int:
    return max(tensor.untyped_storage().nbytes() for tensor in storage)


def _move(storages: list[Storage], segment: Segment) -> Segment:
    segment.use_huge_pages()
    start = 0
    for storage in storages:
        source = max((tensor.untyped_storage() for tensor in storage), key=lambda one: one.nbytes())
        size = source.nbytes()
        segment.data[start : start + size] = segment.data.new_empty(0).set_(source)
        for one in storage:
            point(one, segment, start // one.itemsize + int(one.storage_offset()), one.shape, one.stride())
        start += aligned(size)
    return _sealed(segment)


def _sealed(segment: Segment) -> Segment:
    words = segment.data.view(torch.int64)
    words[-1] = _SEAL - words[:-1].sum()
    return segment


def _free_unused(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
