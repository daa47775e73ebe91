"""The first executor exports what it loads, and each standby imports that instead of loading it.

Both run the same loader, which asks its `Sharing` for each part. A standby maps weights read-only, and
checks their sums both when it maps them and when it takes over. Until then it leaves the cache alone, but
for some scratch blocks at its end. Then it clears all of the cache.
"""

import math
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import torch

from tokenbus.infra.errors import StartupError
from tokenbus.kernels.gemm.cpu import packing_into
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.sharing.pickling import Description, restore
from tokenbus.stages.executor.sharing.placement import (
    Arena,
    aligned,
    is_intact,
    move_to_segments,
    point,
    start_of,
)
from tokenbus.stages.executor.sharing.segments import Segment
from tokenbus.stages.executor.worker.device import Allocator, choose_device, zeros

T = TypeVar("T")

MOST_UNSHARED = 2**29
"""A standby loads its own copy of a part that cannot be shared, if it has at most this many bytes."""
_CACHE = "cache"


class Sharing:
    """For an executor that is to have no standby."""

    is_shared = False
    is_standby = False

    def part(self, name: str, load: Callable[[], T]) -> T:
        """What `load` gives. Take it before anything has the addresses of its tensors, and write to none."""
        return load()

    def discard(self, name: str) -> None:
        """Free a part. A standby gets None for it."""

    def confirm(self, what: str, value: object) -> None:
        """Refuse to be a standby, if the first executor had another value."""

    def allocate_cache(self, allocate: Callable[[Allocator], None]) -> None:
        allocate(zeros)

    def give_up(self, reason: str) -> None:
        """There is to be no standby after all."""


UNSHARED = Sharing()


class _View(NamedTuple):
    """Where a tensor lies."""

    segment: tuple[str, int]
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_parameter: bool


@dataclass
class _Manifest:
    parts: dict[str, tuple[bytes, list[_View]]] = field(default_factory=dict)
    confirmed: dict[str, object] = field(default_factory=dict)
    sizes: dict[tuple[str, int], int] = field(default_factory=dict)
    """Of each segment, by its part and index, in the order of their files."""
    is_whole: bool = True
    """False if a part is left for each standby to load."""


class Exporter(Sharing):
    """Where sharing fails, the executor is as good as any, and `problem` says why it has no standby."""

    def __init__(self, device: torch.device, ranks: Ranks | None = None) -> None:
        self.is_shared, self.problem = True, ""
        self._device, self._manifest = device, _Manifest()
        self._segments: dict[tuple[str, int], Segment] = {}
        self._known = _known_with(ranks)

    def part(self, name: str, load: Callable[[], T]) -> T:
        arena = None
        if self.is_shared and self._device.type == "cpu":
            with self._giving_up_on_error():
                arena = Arena()
        with packing_into(arena.take if arena else None):
            value = load()
        if self.is_shared:
            with self._giving_up_on_error():
                self._export(name, value, arena)
        return value

    def discard(self, name: str) -> None:
        self._segments = {key: segment for key, segment in self._segments.items() if key[0] != name}
        self._known.pop(name, None)
        self._manifest.parts[name] = pickle.dumps(None), []

    def confirm(self, what: str, value: object) -> None:
        self._manifest.confirmed[what] = value

    def allocate_cache(self, allocate: Callable[[Allocator], None]) -> None:
        if self.is_shared:
            with self._giving_up_on_error():
                allocate(measure := _Carver(None))
                self._segments[_CACHE, 0] = Segment(measure.used, self._device)
                self._segments[_CACHE, 0].clear()
        allocate(_Carver(self._segments[_CACHE, 0]) if self.is_shared else zeros)

    def give_up(self, reason: str) -> None:
        self.is_shared, self.problem = False, self.problem or reason
        self._segments, self._known = {}, {}

    def files(self) -> list[int]:
        """Once all is loaded: those that an `Importer` needs, or none if there is a `problem`."""
        self._manifest.sizes = {key: segment.size for key, segment in self._segments.items()}
        if self.is_shared:
            with self._giving_up_on_error():
                manifest = os.memfd_create("tokenbus-manifest")
                with os.fdopen(manifest, "wb", closefd=False) as file:
                    pickle.dump(self._manifest, file)
                return [manifest, *(segment.fd for segment in self._segments.values())]
        return []

    @contextmanager
    def _giving_up_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A driver, a sandbox or a model's own classes may refuse in any way.
            self.give_up(f"its memory cannot be shared ({' '.join(str(error).split())[:200]})")

    def _export(self, name: str, value: object, arena: Arena | None) -> None:
        described = Description(value, self._device, self._known)
        if opaque := described.opaque_bytes:
            if opaque + sum(tensor.nbytes for tensor in described.tensors) > MOST_UNSHARED:
                raise OSError("oneDNN or FBGEMM holds the weights on this CPU")
            self._manifest.is_whole = False
            return
        if arena and arena.used:
            self._segments[name, 0] = arena.close()
        keys = {segment.data.data_ptr(): key for key, segment in self._segments.items()}
        private = [tensor for tensor in described.tensors if start_of(tensor) not in keys]
        for index, segment in enumerate(move_to_segments(private, self._device), 1):
            self._segments[name, index], keys[segment.data.data_ptr()] = segment, (name, index)
        self._manifest.parts[name] = described.pickled, [_view_of(one, keys) for one in described.tensors]
        if described.tensors:
            self._known[name] = value


class Importer(Sharing):
    is_shared = is_standby = True

    def __init__(self, files: Sequence[int], device: torch.device, ranks: Ranks | None = None) -> None:
        """It owns the `files` from now on."""
        first, *others = files
        self._manifest: _Manifest = pickle.loads(os.pread(first, os.fstat(first).st_size, 0))
        os.close(first)
        self._device, self._known = device, _known_with(ranks)
        self._segments = {
            key: Segment(size, device, fd, writable=key[0] == _CACHE)
            for fd, (key, size) in zip(others, self._manifest.sizes.items(), strict=True)
        }
        self._weights = [segment for key, segment in self._segments.items() if key[0] != _CACHE]
        for segment in self._weights:
            segment.use_huge_pages()
        self._check_weights()

    @property
    def reads_checkpoint(self) -> bool:
        return not self._manifest.is_whole

    def part(self, name: str, load: Callable[[], T]) -> T:
        if name not in self._manifest.parts:
            return load()
        pickled, views = self._manifest.parts[name]
        self._known[name] = restore(pickled, [*map(self._tensor, views)], self._known)
        return cast(T, self._known[name])

    def discard(self, name: str) -> None:
        raise StartupError(f"the standby cannot load the {name}")

    def confirm(self, what: str, value: object) -> None:
        if self._manifest.confirmed.get(what, value) != value:
            raise StartupError(f"the standby and the executor differ in {what}")

    def confirmed(self, what: str) -> Any:
        """The first executor's value."""
        return self._manifest.confirmed[what]

    def allocate_cache(self, allocate: Callable[[Allocator], None]) -> None:
        allocate(_Carver(self._segments[_CACHE, 0]))

    def take_over(self) -> None:
        """Call it only once the last executor is dead. It may have written anything, anywhere."""
        choose_device(str(self._device))  # for this thread
        self._check_weights()
        if cache := self._segments.get((_CACHE, 0)):
            cache.clear()  # Kernels read past a sequence's end, and rely on finite values there.

    def _check_weights(self) -> None:
        if not all(map(is_intact, self._weights)):
            raise StartupError("the shared weights are not as they were loaded")

    def _tensor(self, view: _View) -> torch.Tensor:
        tensor = torch.empty(0, dtype=view.dtype, device=self._device)
        point(tensor, self._segments[view.segment], view.offset, view.shape, view.strides)
        return torch.nn.Parameter(tensor, requires_grad=False) if view.is_parameter else tensor


class _Carver:
    """An `Allocator` that hands out a segment piece by piece. Without one, it only adds up the sizes."""

    def __init__(self, segment: Segment | None) -> None:
        self._segment, self.used = segment, 0

    def __call__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        start, size = self.used, math.prod(shape) * dtype.itemsize
        self.used += aligned(size)
        if self._segment is None or not size:
            return torch.empty(*shape, dtype=dtype, device=device if self._segment else "meta")
        return self._segment.data[start : start + size].view(dtype).view(*shape)


def _known_with(ranks: Ranks | None) -> dict[str, object]:
    """A split network refers to its process's connections, and a standby has its own."""
    return {"ranks": ranks} if ranks else {}


def _view_of(tensor: torch.Tensor, keys: dict[int, tuple[str, int]]) -> _View:
    place = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    return _View(keys[start_of(tensor)], tensor.dtype, *place, isinstance(tensor, torch.nn.Parameter))
