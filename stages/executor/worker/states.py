"""The device's side of recurrent states: the memory that they share with the KV cache, and each step's scans.

Here a block is one run of bytes, so that it can hold either part of a state or some positions of every
attention layer. Attention sees those bytes as pages, each of one layer's keys or values, and its block table
names a block's first page.
"""

import numpy as np
import torch

from tokenbus.kernels.delta.scans import Scan, most_chunks, place_scans
from tokenbus.kernels.delta.state import CHUNK, Record, StateCache
from tokenbus.kernels.layout import KVCache, Layout, Scans
from tokenbus.stages.executor.kv_cache.specs import CacheGroups
from tokenbus.stages.executor.scheduler.plan import BlockCopy, Limits, StepPlan
from tokenbus.stages.executor.worker.device import Allocator, upload, upload_into, zeros
from tokenbus.stages.executor.worker.inputs import StepRows


class RecurrentStates:
    def __init__(
        self,
        groups: CacheGroups,
        limits: Limits,
        device: torch.device,
        dtype: torch.dtype,
        cache_dtype: torch.dtype,
    ) -> None:
        [spec], [kv] = set(groups.states), set(groups.specs)
        self._groups, self._limits, self._cache_dtype = groups, limits, cache_dtype
        self._record = record = Record.of(*spec, limits.drafts, dtype.itemsize)
        self._page = (kv.kv_heads, limits.block_size, kv.head_size)
        page_bytes = int(np.prod(self._page)) * cache_dtype.itemsize
        self.block_pages = max(2 * len(groups.specs), -(-record.size // page_bytes))
        self.block_bytes = self.block_pages * page_bytes
        self.state_blocks = -(-len(groups.states) * record.key_heads // (self.block_bytes // record.size))
        """How many blocks one sequence's state takes."""
        self.most_blocks = 2**31 // (self.block_pages * kv.kv_heads * limits.block_size)
        """Attention numbers the cache's heads in 32 bits."""

        def ints(*shape: int) -> torch.Tensor:
            return zeros(shape, torch.int32, device)

        self._table, self._settled_at = ints(limits.slots, self.state_blocks), ints(limits.slots)
        self._host_buffer = np.full(2 * limits.slots + limits.step_tokens, -1, np.int32)
        self._host_buffer[: 2 * limits.slots] = 0
        self._buffer = upload(self._host_buffer, device)
        self._scans = ints(limits.slots, len(Scan._fields))
        self._chunks = ints(most_chunks(limits.step_tokens, limits.slots, limits.drafts))

    def allocate(
        self, blocks: int, block_table: torch.Tensor, allocate: Allocator
    ) -> tuple[list[KVCache], list[StateCache]]:
        """The views of the attention layers, and of the recurrent ones."""
        self._blocks = allocate((blocks, self.block_bytes), torch.uint8, block_table.device)
        pages, record = self._blocks.view(self._cache_dtype).view(-1, *self._page), self._record
        starts = range(0, 2 * len(self._groups.specs), 2)
        firsts = range(0, len(self._groups.states) * record.key_heads, record.key_heads)
        # Each view leaves out the same number of pages, so that keys and values have one shape.
        count = len(pages) - self.block_pages + 1
        return (
            [KVCache(pages[at:][:count], pages[at + 1 :][:count], block_table) for at in starts],
            [StateCache(self._blocks, self._table, first, record) for first in firsts],
        )

    @property
    def blocks(self) -> torch.Tensor:
        return self._blocks

    def copy(self, copies: list[BlockCopy]) -> None:
        for copy in copies:
            targets = [self._blocks[block].view(torch.float32) for block in copy.targets]
            if copy.sources:
                torch._foreach_copy_(targets, [self._blocks[at].view(torch.float32) for at in copy.sources])
            else:
                torch._foreach_zero_(targets)

    def stage(self, plan: StepPlan, step: StepRows) -> None:
        for admission in plan.admitted:
            upload_into(self._table[admission.slot], np.array(admission.state_blocks, np.int32))
        for load in plan.loads:  # as the prefill would have left it
            self._settled_at[load.slot].fill_(load.position // CHUNK * CHUNK)
        sequences, of_rows = np.split(self._host_buffer, [2 * self._limits.slots])
        lengths = np.diff(step.first_rows, append=step.row_count)
        order = np.argsort(-lengths, kind="stable")  # a long scan must not start late
        sequences[:], of_rows[:] = 0, -1
        sequences.reshape(-1, 2)[: len(order)] = np.stack([step.first_rows, lengths], 1)[order]
        of_rows[: step.row_count] = np.repeat(np.argsort(order), lengths)
        upload_into(self._buffer, self._host_buffer)

    def scans(self, layout: Layout) -> Scans:
        """Call it once the layout's positions are in place."""
        limits, rows = self._limits, len(layout.slots)
        count = min(rows, limits.slots)
        scans = Scans(
            sequences=self._buffer[: 2 * count].view(count, 2),
            of_rows=self._buffer[2 * limits.slots :][:rows],
            table=self._scans[:count],
            chunks=self._chunks[: most_chunks(rows, count, limits.drafts)],
        )
        place_scans(self._settled_at, scans, layout, limits.drafts)
        return scans
