"""Copies blocks of the cache between the device and main memory, where they wait for the network.

The copies take their place in the device's stream, and the host never waits for them. So no block of the
cache is held during a transfer, and none can leak if it fails. A block is taken as the bytes that it has in
every tensor of every rank, whatever kind of cache those are.
"""

import hashlib
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from weakref import finalize

import numpy as np
import torch

from tokenbus import __version__
from tokenbus.infra.settings import Settings
from tokenbus.kernels.backend import triton
from tokenbus.stages.executor.parallel.ranks import Ranks
from tokenbus.stages.executor.scheduler.plan import BlockLoad, BlockSave
from tokenbus.stages.executor.speculation.drafter import Drafter
from tokenbus.stages.executor.worker.device import Fence, upload
from tokenbus.stages.executor.worker.memory import available_bytes
from tokenbus.stages.executor.worker.runner import Runner
from tokenbus.stages.model.checkpoint import weight_paths
from tokenbus.stages.model.tensor_digests import tensor_digests

MEMORY_SHARE = 1 / 8
"""Of the main memory that is free at the start, the most that staged blocks take."""
PAGE_BYTES = 64 * 2**20
"""Blocks move in pages of up to this size, which bounds the scratch space on the device. PyTorch keeps pinned
memory for reuse by size, so pages of one size also bound that.
"""
_WORD = torch.int64
"""Wide elements are copied faster. A block has at least 16 positions, so its bytes divide into these."""


def _on(device: torch.device) -> AbstractContextManager[object]:
    """A new thread's current GPU is the first, on which a call to CUDA might make a context."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class HostBlocks:
    """Some blocks in main memory. Each is a row of a page."""

    def __init__(self, pages: list[torch.Tensor], device: torch.device, live: dict[int, int]) -> None:
        """Its size stays in `live` for as long as anyone holds it. Any thread may be the last."""
        self.pages, self._device = pages, device
        self.nbytes = sum(page.nbytes for page in pages)
        self.fence: Fence | None = None
        """Passes once the device has filled the pages."""
        live[id(self)] = self.nbytes
        self._release = finalize(self, live.pop, id(self))

    def discard(self) -> None:
        """Free the pages now. An exception's traceback may hold this object until the next collection."""
        self.pages = []
        self._release()

    def buffers(self) -> list[memoryview]:
        if self.fence:
            with _on(self._device):
                self.fence.wait()
        return [page.view(-1).view(torch.uint8).numpy().data for page in self.pages]


class Staging:
    def __init__(
        self,
        runner: Runner,
        drafter: Drafter | None,
        blocks: int,
        ranks: Ranks | None,
        settings: Settings,
        folder: Path,
    ) -> None:
        """Call it once the cache has its `blocks`. Only rank 0 ever holds pages."""
        tensors = runner.cache_tensors() + (drafter.cache_tensors() if drafter else [])
        self._tensors = [one.view(blocks, -1).view(_WORD) for one in tensors if one.numel()]
        self._widths = [one.shape[1] for one in self._tensors]
        self._device, self._ranks = runner.model.device, ranks
        self._row = sum(self._widths) * (ranks.size if ranks else 1)
        self._page_rows = max(PAGE_BYTES // (self._row * _WORD.itemsize), 1)
        self._max_bytes = (
            0 if ranks and ranks.rank else MEMORY_SHARE * available_bytes(torch.device("cpu"), 1)
        )
        self._live: dict[int, int] = {}
        self._allocating = threading.Lock()
        self.cache_format = _describe(runner, self._row, settings, folder)
        self.incoming: dict[int, HostBlocks] = {}
        """What the next plan loads, by epoch."""

    def __len__(self) -> int:
        return len(self._live)

    def could_hold(self, blocks: int) -> bool:
        return blocks * self._row * _WORD.itemsize <= self._max_bytes

    def allocate(self, blocks: int) -> HostBlocks | None:
        """None if there is no room for now. Any thread may call it."""
        sizes = [min(self._page_rows, blocks - first) for first in range(0, blocks, self._page_rows)]
        with self._allocating, _on(self._device):
            if sum(self._live.values()) + blocks * self._row * _WORD.itemsize > self._max_bytes:
                return None
            return HostBlocks([self._new_page(rows) for rows in sizes], self._device, self._live)

    def save(self, save: BlockSave) -> HostBlocks | None:
        """Every rank must call it."""
        host = self.allocate(len(save.blocks))
        for number, blocks in self._by_page(save.blocks, 0):
            rows = torch.cat([tensor.index_select(0, blocks) for tensor in self._tensors], 1)
            if self._ranks:
                rows = torch.cat(self._ranks.all_gather(rows), 1)
            if host:
                host.pages[number].copy_(rows, non_blocking=True)
        if host:
            host.fence = Fence(self._device)
        return host

    def load(self, load: BlockLoad) -> None:
        """Every rank must call it."""
        host = self.incoming.pop(load.epoch, None)
        for number, blocks in self._by_page(load.blocks, load.skipped):
            if host:
                rows = host.pages[number][-len(blocks) :].to(self._device, non_blocking=True)
            else:
                rows = torch.zeros(len(blocks), self._row, dtype=_WORD, device=self._device)
            if self._ranks:
                self._ranks.all_reduce(rows)  # Only rank 0's are not zero.
                rows = rows.chunk(self._ranks.size, 1)[self._ranks.rank]
            for tensor, part in zip(self._tensors, rows.split_with_sizes(self._widths, 1), strict=True):
                tensor.index_copy_(0, blocks, part)

    def _new_page(self, rows: int) -> torch.Tensor:
        if self._device.type == "cuda":
            return torch.empty(rows, self._row, dtype=_WORD, pin_memory=True)
        return torch.from_numpy(np.empty((rows, self._row), np.int64))  # NumPy's huge pages fill faster.

    def _by_page(self, blocks: list[int], skipped: int) -> Iterator[tuple[int, torch.Tensor]]:
        """Each page's number and its blocks, which begin after `skipped` rows."""
        if not blocks:
            return
        on_device, size = upload(blocks, self._device, np.int64), self._page_rows
        for number in range(skipped // size, -(-(skipped + len(blocks)) // size)):
            yield number, on_device[max(number * size - skipped, 0) : (number + 1) * size - skipped]


def _describe(runner: Runner, words: int, settings: Settings, folder: Path) -> str:
    """All that must be alike for one executor's blocks to be those that another would have computed."""
    model, limits, asked = runner.model, runner.limits, settings.speculation
    if model.device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(model.device)
        processor = f"sm_{major}{minor} with Triton {triton.__version__}"
    else:
        processor = torch.backends.cpu.get_cpu_capability()
    paths = [] if settings.load_format == "dummy" else weight_paths(folder)
    digests = {name: digest for path in paths for name, digest in tensor_digests(path).items()}
    facts = {
        "weights": hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:12],
        "--quantization": settings.quantization,
        "definition": type(model).__name__,
        "--dtype": model.dtype,
        "--kv-cache-dtype": runner.cache_dtype,
        "--block-size": limits.block_size,
        "--tensor-parallel-size": settings.tensor_parallel_size,
        "MTP head": bool(runner.footprint.cache_specs),
        "draft model": asked and asked.model and f"{asked.model}@{asked.revision}",
        "drafts in a state": limits.drafts if runner.states else 0,
        "bytes a block": words * _WORD.itemsize,
        "processor": processor,
        "PyTorch": torch.__version__,
        "tokenbus": __version__,
    }
    return "; ".join(f"{name} {value}" for name, value in facts.items())
