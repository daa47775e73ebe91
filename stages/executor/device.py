"""Moving data to and from the device without ever waiting for it, and replaying captured work."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch


def upload_into(target: torch.Tensor, values: npt.NDArray[Any]) -> None:
    """The copy takes its place in the stream, and `values` may be changed at once."""
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def upload(values: npt.ArrayLike, device: torch.device, dtype: npt.DTypeLike = np.int32) -> torch.Tensor:
    source = torch.from_numpy(np.array(values, dtype))
    return source.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else source


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A host copy, which is valid once a `Fence` made after it has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Fence:
    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On the CPU, pages take no memory until they are written."""
    if device.type != "cpu":
        return torch.zeros(*shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(int(np.prod(shape)) * dtype.itemsize, np.uint8)).view(dtype).view(*shape)


class SlotColumn:
    """A setting with one entry a slot. It is edited in `host`, and `push` brings it to the device."""

    def __init__(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike, device: torch.device) -> None:
        self.host: npt.NDArray[Any] = np.zeros(shape, dtype)
        self.device = upload(self.host, device, dtype)

    def push(self) -> None:
        upload_into(self.device, self.host)


class Graphs:
    """Runs work on fixed buffers, as a CUDA graph if one was captured for its key.

    Graphs exist for a ladder of sizes, and a step is padded to the next one. They share one memory
    pool, so whatever must outlive a graph's run lives in a buffer made outside it.
    """

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self.enabled = enabled and device.type == "cuda"
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        if self.enabled:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def ladder(self, most: int) -> "Ladder":
        """Sizes are whole matmul tiles: a partial one takes longer than a full one."""
        sizes = [16, 32, *range(64, 256, 64), *range(256, 2048, 128), *range(2048, most, 256)]
        return Ladder([*(size for size in sizes if size < most), most], pads=self.enabled)

    def prepare(self, key: Hashable, work: Callable[[], None]) -> None:
        """Compile the work's kernels by running it once, and capture it."""
        work()
        if self.enabled:
            graph = self._graphs[key] = torch.cuda.CUDAGraph()
            torch.cuda.synchronize()
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                work()
                graph.capture_end()

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if self.enabled:
            self._graphs[key].replay()
        else:
            work()


class Ladder:
    def __init__(self, sizes: list[int], *, pads: bool) -> None:
        self.sizes = sizes
        self._pads = pads

    def fit(self, size: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, size)] if self._pads else size
