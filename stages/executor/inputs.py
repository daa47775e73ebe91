"""Turns a step plan into what the kernels read: slot tables that persist, and one small buffer a step."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from tokenbus.kernels.attention import tokens_per_tile
from tokenbus.kernels.layout import SEGMENT, Layout, SampleRows
from tokenbus.stages.executor.device import upload, upload_into, zeros
from tokenbus.stages.executor.limits import Limits
from tokenbus.stages.executor.models.model import Shape
from tokenbus.stages.executor.plan import Chunk, StepPlan

Ints = npt.NDArray[np.int32]
_NONE: Ints = np.zeros(0, np.int32)


class StepRows(NamedTuple):
    """The host's view of a staged step."""

    row_count: int
    chunks: list[Chunk]
    slots: Ints
    first_rows: Ints
    """Each chunk's first row in the forward pass."""
    sampled: list[Chunk]
    """The chunks that have samples."""
    sampled_slots: Ints
    first_samples: Ints
    """Each sampled chunk's first row of logits."""
    sample_count: int


class StepInputs:
    def __init__(self, shape: Shape, limits: Limits, device: torch.device, dtype: torch.dtype) -> None:
        self.tokens = zeros((limits.slots, limits.max_model_len + 1), torch.int32, device)
        self._block_table = zeros((limits.slots, limits.blocks_per_sequence), torch.int32, device)
        self._limits = limits
        self._tile_tokens = tokens_per_tile(shape.heads // shape.kv_heads, shape.head_size, dtype)
        spans = limits.sample_rows * -(-limits.max_model_len // SEGMENT)
        self._partials = zeros((spans, shape.heads, shape.head_size + 4), torch.float32, device)
        self._arrivals = zeros((limits.sample_rows, shape.kv_heads), torch.int32, device)

        # Spans come last, since they alone can be many and only those in use are sent.
        lengths = {"sizes": 3, "slots": limits.step_tokens, "positions": limits.step_tokens}
        lengths |= dict.fromkeys(["picks", "sample_slots", "sample_positions", "drafts"], limits.sample_rows)
        lengths |= {"tiles": 2 * self._most_tiles(limits.step_tokens), "spans": 2 * spans}
        starts = np.cumsum([0, *(-(-length // 16) * 16 for length in lengths.values())]).tolist()
        places = {
            name: slice(at, at + size) for (name, size), at in zip(lengths.items(), starts, strict=False)
        }
        self._spans_at = places["spans"].start
        self._host_buffer = np.zeros(starts[-1], np.int32)
        self._buffer = zeros([starts[-1]], torch.int32, device)
        self._host = {name: self._host_buffer[place] for name, place in places.items()}
        self._device = {name: self._buffer[place] for name, place in places.items()}
        self.stage(StepPlan([], [], [], []))

    def layout(self, rows: int, *, prefill: bool) -> Layout:
        on = self._device
        return Layout(
            block_table=self._block_table,
            slots=on["slots"][:rows],
            positions=on["positions"][:rows],
            sizes=on["sizes"],
            spans=on["spans"].view(-1, 2),
            tiles=on["tiles"].view(-1, 2)[: self._most_tiles(rows)] if prefill else None,
            partials=self._partials,
            arrivals=self._arrivals,
        )

    def sample_rows(self, rows: int) -> SampleRows:
        return SampleRows(
            *(self._device[name][:rows] for name in ("sample_slots", "sample_positions", "drafts"))
        )

    def picks(self, rows: int) -> torch.Tensor:
        """For each row of logits, its row in the forward pass."""
        return self._device["picks"][:rows]

    def stage(self, plan: StepPlan) -> StepRows:
        self._update_tables(plan)
        chunks = plan.decodes + plan.prefills
        slots, starts, lengths, samples = (
            np.array([chunk[2:6] for chunk in chunks], np.int32).reshape(-1, 4).T
        )
        first_rows, chunk_of, within = _expand(lengths)
        row_slots, positions = slots[chunk_of], starts[chunk_of] + within
        self._put("slots", row_slots, -1)
        self._put("positions", positions, 0)

        first_samples, chunk_of, drafts = _expand(samples)
        picks = (first_rows + lengths - samples)[chunk_of] + drafts
        self._put("picks", picks, 0)
        self._put("sample_slots", row_slots[picks], -1)
        self._put("sample_positions", positions[picks], 0)
        self._put("drafts", drafts, 0)

        decodes = len(plan.decodes)
        decode_rows = int(lengths[:decodes].sum())
        _, span_rows, segments = _expand(positions[:decode_rows] // SEGMENT + 1)
        self._put("spans", np.stack([span_rows, segments], 1).ravel())
        tiles = (
            self._cut_tiles(first_rows[decodes:], lengths[decodes:], positions) if plan.prefills else _NONE
        )
        self._put("tiles", tiles.ravel())
        self._host["sizes"][:] = decode_rows, len(segments), len(tiles)

        used = self._spans_at + 2 * len(segments)
        upload_into(self._buffer[:used], self._host_buffer[:used])
        sampled = plan.decodes + [chunk for chunk in plan.prefills if chunk.samples]
        has = samples > 0
        return StepRows(
            len(positions), chunks, slots, first_rows, sampled, slots[has], first_samples[has], len(picks)
        )

    def _update_tables(self, plan: StepPlan) -> None:
        for sequence in plan.admitted:
            upload_into(self.tokens[sequence.slot, : sequence.length], np.array(sequence.tokens(), np.int32))
        _scatter(self._block_table, plan.new_blocks)
        if self._limits.drafts:
            drafts = [
                (chunk.slot, position, token)
                for chunk in plan.decodes
                for position, token in enumerate(chunk.drafts, chunk.start + 1)
            ]
            _scatter(self.tokens, drafts)

    def _cut_tiles(self, first_rows: Ints, lengths: Ints, positions: Ints) -> Ints:
        _, chunk_of, index = _expand(-(-lengths // self._tile_tokens))
        skipped = index * self._tile_tokens
        rows = first_rows[chunk_of] + skipped
        tiles = np.stack([rows, np.minimum(lengths[chunk_of] - skipped, self._tile_tokens)], 1)
        return tiles[np.argsort(-positions[rows])]  # the longest first, so that the kernel ends evenly

    def _most_tiles(self, rows: int) -> int:
        return min(rows, rows // self._tile_tokens + self._limits.slots)

    def _put(self, name: str, values: Ints, padding: int | None = None) -> None:
        self._host[name][: len(values)] = values
        if padding is not None:
            self._host[name][len(values) :] = padding


def _expand(counts: Ints) -> tuple[Ints, Ints, Ints]:
    """For groups of these sizes: each group's first member, each member's group, and its place in it."""
    firsts = np.cumsum(counts, dtype=np.int32) - counts
    groups = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    return firsts, groups, np.arange(len(groups), dtype=np.int32) - firsts[groups]


def _scatter(table: torch.Tensor, changes: list[tuple[int, int, int]]) -> None:
    if changes:
        rows, columns, values = upload(changes, table.device).T
        table[rows, columns] = values
