"""Turns a step plan into what the kernels read: slot tables that persist, and one small buffer a step."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from tokenbus.kernels.attention.paged import tokens_per_tile
from tokenbus.kernels.layout import SEGMENT, Layout, SampleRows
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.stages.executor.models.model import Shape
from tokenbus.stages.executor.scheduler.plan import Chunk, Limits, StepPlan
from tokenbus.stages.executor.worker.device import upload, upload_into, zeros

if TYPE_CHECKING:
    from tokenbus.stages.executor.sampling.grammar import Constraint

Ints = npt.NDArray[np.int32]
_NONE: Ints = np.zeros(0, np.int32)
_extent = attrgetter("slot", "start", "length", "samples")


@dataclass(eq=False, slots=True)
class SlotState:
    """What the worker knows of the sequence in a slot."""

    slot: int
    job: TokenizedGenerateReqInput
    seed: int
    output: list[int]
    """The tokens that have been read back from the device."""
    close_thinking_at: int
    next_prompt_logprob: int
    """The first prompt position that has not been scored."""
    constraint: "Constraint | None" = None
    drafts: list[int] = field(default_factory=list)
    """Those that follow `output` on the device. Only a sequence with a grammar is told them."""

    @property
    def prompt_len(self) -> int:
        return len(self.job.input_ids)

    @property
    def scores_prompt(self) -> bool:
        return self.next_prompt_logprob < self.prompt_len


class StepRows(NamedTuple):
    """The host's view of a staged step."""

    row_count: int
    chunks: list[Chunk]
    states: list[SlotState]
    slots: Ints
    first_rows: Ints
    """Each chunk's first row in the forward pass."""
    sampled: Ints
    """The indices of the chunks that have samples."""
    sampled_slots: Ints
    first_samples: Ints
    """Each sampled chunk's first row of logits."""
    sample_count: int


class StepInputs:
    def __init__(
        self,
        shapes: Sequence[Shape],
        groups: int,
        limits: Limits,
        device: torch.device,
        block_pages: int | Sequence[int] = 1,
    ) -> None:
        """The block tables hold each block's number times `block_pages`, which may differ by group."""
        self.tokens = zeros(
            (limits.slots, limits.max_model_len + 1 + limits.most_drafts), torch.int32, device
        )
        self.lengths = zeros([limits.slots], torch.int32, device)
        """How many of each slot's `tokens` are accepted. Drafts follow them."""
        self.block_tables = zeros((groups, limits.slots, limits.blocks_per_sequence), torch.int32, device)
        self._limits, self._block_pages = limits, np.full(groups, block_pages, np.int32)
        self._tile_tokens = min(tokens_per_tile(shape.heads // shape.kv_heads) for shape in shapes)
        shape = Shape(*map(max, zip(*map(astuple, shapes), strict=True)))  # Scratch space must suit each.
        spans = limits.sample_rows + limits.decode_context // SEGMENT
        self._spans = zeros((spans, 2), torch.int32, device)
        self._partials = zeros((spans, shape.heads, shape.head_size + 4), torch.float32, device)
        self._arrivals = zeros((limits.sample_rows, 2, shape.kv_heads), torch.int32, device)

        lengths = {"sizes": 3, "slots": limits.step_tokens, "positions": limits.step_tokens}
        lengths |= dict.fromkeys(["picks", "sample_slots", "sample_positions", "drafts"], limits.sample_rows)
        lengths |= {"tiles": 2 * self._most_tiles(limits.step_tokens)}
        starts = np.cumsum([0, *(-(-length // 16) * 16 for length in lengths.values())]).tolist()
        parts = {
            name: slice(at, at + size) for (name, size), at in zip(lengths.items(), starts, strict=False)
        }
        self._host_buffer = np.zeros(starts[-1], np.int32)
        self._buffer = zeros([starts[-1]], torch.int32, device)
        self._host = {name: self._host_buffer[part] for name, part in parts.items()}
        self._device = {name: self._buffer[part] for name, part in parts.items()}
        self.stage(StepPlan.empty(), [], {})

    def layout(self, rows: int, *, prefill: bool, wanted: torch.Tensor | None = None) -> Layout:
        on = self._device
        return Layout(
            slots=on["slots"][:rows],
            positions=on["positions"][:rows],
            sizes=on["sizes"],
            spans=self._spans,
            tiles=on["tiles"].view(-1, 2)[: self._most_tiles(rows)] if prefill else None,
            partials=self._partials,
            arrivals=self._arrivals,
            wanted=wanted,
            tile_tokens=self._tile_tokens,
        )

    def sample_rows(self, rows: int) -> SampleRows:
        return SampleRows(
            *(self._device[name][:rows] for name in ("sample_slots", "sample_positions", "drafts"))
        )

    def picks(self, rows: int) -> torch.Tensor:
        """For each row of logits, its row in the forward pass."""
        return self._device["picks"][:rows]

    def stage(self, plan: StepPlan, admitted: list[SlotState], states: Mapping[int, SlotState]) -> StepRows:
        """The positions of sampled rows, and decode attention's spans, are left to `place_rows`."""
        self._update_tables(plan, admitted)
        chunks = plan.decodes + plan.prefills
        slots, starts, lengths, samples = _columns(list(map(_extent, chunks)), 4)
        first_rows, chunk_of, within = _expand(lengths)
        row_slots, positions = slots[chunk_of], starts[chunk_of] + within
        self._put("slots", row_slots, -1)
        self._put("positions", positions, 0)

        first_samples, chunk_of, drafts = _expand(samples)
        picks = (first_rows + lengths - samples)[chunk_of] + drafts
        self._put("picks", picks, 0)
        self._put("sample_slots", row_slots[picks], -1)
        self._put("drafts", drafts, 0)

        decodes, tiles = len(plan.decodes), _NONE
        if plan.prefills:
            tiles = self._cut_tiles(first_rows[decodes:], lengths[decodes:], positions)
        self._put("tiles", tiles.ravel())
        self._host["sizes"][:] = lengths[:decodes].sum(), 0, len(tiles)
        upload_into(self._buffer, self._host_buffer)

        sampled = samples.nonzero()[0].astype(np.int32)
        return StepRows(
            row_count=len(positions),
            chunks=chunks,
            states=[states[slot] for slot in slots.tolist()],
            slots=slots,
            first_rows=first_rows,
            sampled=sampled,
            sampled_slots=slots[sampled],
            first_samples=first_samples[sampled],
            sample_count=len(picks),
        )

    def _update_tables(self, plan: StepPlan, admitted: list[SlotState]) -> None:
        for state in admitted:
            tokens = np.array(state.job.input_ids + state.output, np.int32)
            upload_into(self.tokens[state.slot, : len(tokens)], tokens)
            self.lengths[state.slot].fill_(len(tokens))
        scatter(self.block_tables, plan.new_blocks, self._block_pages)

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


def _columns(rows: Sequence[tuple[int, ...]], width: int) -> Ints:
    """`np.array` is many times slower on named tuples."""
    return np.fromiter(chain.from_iterable(rows), np.int32, len(rows) * width).reshape(-1, width).T


def scatter(table: torch.Tensor, changes: Sequence[tuple[int, ...]], scales: Ints | None = None) -> None:
    """Each change is an index, and then its value. `scales` has a factor for each of the first index."""
    if changes:
        columns = _columns(changes, len(changes[0]))
        if scales is not None:
            columns[-1] *= scales[columns[0]]
        *index, values = upload(columns, table.device)
        table[tuple(index)] = values
