"""CUDA graphs: work on fixed buffers, captured once for each of a ladder of sizes, and replayed."""

import bisect
from collections.abc import Callable, Hashable

import torch

from tokenbus.kernels.precompile import precompile


class Graphs:
    """Runs work on fixed buffers, as a CUDA graph if one was captured for its key.

    Graphs exist for a ladder of sizes, and a step is padded to the next one. They share one memory
    pool, so whatever must outlive a graph's run lives in a buffer made outside it.
    """

    def __init__(self, device: torch.device, *, enabled: bool) -> None:
        self.enabled = enabled and device.type == "cuda"
        self._device = device
        self._prepared: dict[Hashable, Callable[[], None]] = {}
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        if self.enabled:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def ladder(self, most: int) -> "Ladder":
        """Sizes are whole matmul tiles: a partial one takes longer than a full one."""
        sizes = [16, 32, *range(64, 256, 64), *range(256, 2048, 128), *range(2048, most, 256)]
        return Ladder([*(size for size in sizes if size < most), most], pads=self.enabled)

    def prepare(self, key: Hashable, work: Callable[[], None]) -> None:
        """Leave the work for `capture`. Without graphs it runs at once, which compiles its kernels."""
        if self.enabled:
            self._prepared[key] = work
        else:
            work()

    def capture(self) -> None:
        """Compile and capture all that was prepared, in that order. No kernel of ours runs."""
        prepared, self._prepared = self._prepared, {}
        if not prepared:
            return
        precompile(prepared.values(), self._device)
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for key, work in prepared.items():
                graph = self._graphs[key] = torch.cuda.CUDAGraph()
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
