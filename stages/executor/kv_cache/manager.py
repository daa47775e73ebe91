"""Gives sequences their blocks: from the prefix cache, or new. It frees those that leave a sliding window.

A full block is known by its group, and by a hash of every token and image up to its end. Rejected drafts need
no rolling back: their positions are written again, and only blocks of accepted tokens are ever cached.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, NamedTuple

from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.prefixes import block_hash
from tokenbus.stages.executor.kv_cache.block_pool import BlockPool, CacheKey
from tokenbus.stages.executor.scheduler.plan import BlockCopy, BlockEntry

if TYPE_CHECKING:
    from tokenbus.stages.executor.scheduler.sequence import Sequence


class Run(NamedTuple):
    """A sequence's blocks in one group, from column `first` of its table on."""

    first: int
    blocks: list[int]

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)


@dataclass(slots=True)
class BlockTable:
    runs: list[Run] = field(default_factory=list)
    """One for each group, while the sequence has a slot."""
    capacity: int = 0
    """Every group has blocks up to this position."""
    next_slide: int = INT32_MAX
    """Once this many tokens are computed, a block has left a window."""
    cached: int = 0
    """How many columns the prefix cache has been offered."""
    hashes: list[bytes] = field(default_factory=list)
    state: list[int] = field(default_factory=list)
    """The blocks of its recurrent state."""
    next_snapshot: int = INT32_MAX
    """Its prefill must stop at this position for `take_snapshot`."""


class KVCacheManager:
    """For models without recurrent layers. `HybridCacheManager` adds what those need."""

    state_tokens = 0
    """How many tokens' KV would fill the blocks of a sequence's state."""

    def __init__(
        self,
        pool: BlockPool,
        windows: list[int],
        block_size: int,
        *,
        prefix_caching: bool = True,
        lookahead: int = 0,
    ) -> None:
        """`windows` has each group's sliding window. Those of 0, for full attention, come first.

        A block's KV also depends on the `lookahead` tokens after it, as an MTP head's does on one.
        """
        self.pool = pool
        self.windows = windows
        self.block_size = block_size
        self._prefix_caching, self.lookahead = prefix_caching, lookahead
        self._copies: list[BlockCopy] = []

    def take_copies(self) -> list[BlockCopy]:
        """Those that the device must make before the next forward pass."""
        copies, self._copies = self._copies, []
        return copies

    def take_snapshot(self, sequence: "Sequence") -> None:
        """Put the sequence's state in the prefix cache."""

    def expects_longer(self, sequence: "Sequence", prefix: list[Run]) -> bool:
        """Whether a prefill in progress is about to cache more of this sequence than `prefix`."""
        return False

    def match_prefix(self, sequence: "Sequence", most_tokens: int) -> list[Run]:
        """The cached blocks of the longest prefix that every group can go on from. They are not yet held."""
        end = most_tokens // self.block_size if self._prefix_caching else 0
        runs: list[Run] = []
        while len(runs) < len(self.windows):
            group = len(runs)
            run = Run(self._first_needed(self.windows[group], end * self.block_size), [])
            for column in range(run.first, end):
                if (block := self.pool.find((group, self._hash(sequence, column)))) is None:
                    break
                run.blocks.append(block)
            if run.end == end:
                runs.append(run)
            else:  # A shorter prefix moves the windows, so their groups must be matched again.
                end = run.end
                runs = [Run(0, whole.blocks[:end]) for whole in runs[: self.windows.count(0)]]
        return runs

    def can_resume_at(self, prefix_hash: bytes) -> bool:
        """Whether every group has a prefix's last block cached. Its earlier blocks usually outlast that."""
        return all(self.pool.find((group, prefix_hash)) is not None for group in range(len(self.windows)))

    def can_admit(self, sequence: "Sequence", prefix: list[Run], through: int) -> bool:
        held = chain.from_iterable(run.blocks for run in prefix)
        return self._missing(sequence, prefix, through) <= self.pool.free_besides(held)

    def admit(self, sequence: "Sequence", prefix: list[Run], through: int, changes: list[BlockEntry]) -> None:
        table = sequence.blocks
        table.runs, table.cached = prefix, prefix[0].end
        for group, run in enumerate(prefix):
            self.pool.hold(run.blocks)
            changes += (
                BlockEntry(group, sequence.slot, *entry) for entry in enumerate(run.blocks, run.first)
            )
        self.slide(sequence)
        self.extend(sequence, through, changes)

    def slide(self, sequence: "Sequence") -> None:
        """Free the blocks that no later token attends to. The steps in flight run before any reuse."""
        table = sequence.blocks
        table.next_slide = INT32_MAX
        for group, (window, (first, blocks)) in enumerate(zip(self.windows, table.runs, strict=True)):
            if window:
                needed = self._first_needed(window, sequence.computed)
                self.pool.release(blocks[: needed - first])
                table.runs[group] = Run(needed, blocks[needed - first :])
                table.next_slide = min(table.next_slide, (needed + 1) * self.block_size + window - 1)

    def can_extend(self, sequence: "Sequence", through: int) -> bool:
        return self._missing(sequence, sequence.blocks.runs, through) <= self.pool.free

    def extend(self, sequence: "Sequence", through: int, changes: list[BlockEntry]) -> None:
        """Take blocks for the positions before `through`."""
        table = sequence.blocks
        for group, run in enumerate(table.runs):
            for column in range(run.end, self._columns(sequence, group, through)):
                run.blocks.append(self.pool.take())
                changes.append(BlockEntry(group, sequence.slot, column, run.blocks[-1]))
        table.capacity = min(run.end for run in table.runs) * self.block_size

    def cache_full_blocks(self, sequence: "Sequence") -> None:
        """Offer the prefix cache the blocks whose tokens are known and whose KV is written or on its way."""
        table = sequence.blocks
        full = min(sequence.computed, sequence.length - self.lookahead) // self.block_size
        if self._prefix_caching:
            for group, run in enumerate(table.runs):
                for column in range(max(table.cached, run.first), full):
                    self.pool.cache((group, self._hash(sequence, column)), run.blocks[column - run.first])
        table.cached = full

    def uncache(self, sequence: "Sequence") -> None:
        """Take all of its prefixes out of the prefix cache, which is offered blocks before they are computed.

        Those that it has reused go too: an overflow may lie in any of them.
        """
        for prefix_hash in sequence.blocks.hashes:
            for group in range(len(self.windows)):
                self.pool.uncache((group, prefix_hash))

    def free(self, sequence: "Sequence") -> None:
        # From the end, so that a prefix's end is evicted before its start.
        columns = zip_longest(*(reversed(run.blocks) for run in sequence.blocks.runs))
        self.pool.release(block for column in columns for block in column if block is not None)
        if sequence.is_batch_work:  # What it has computed must not push out the prefixes of live requests.
            reused = sequence.cached_tokens // self.block_size
            for first, blocks in sequence.blocks.runs:
                self.pool.evict_first(blocks[max(reused - first, 0) :])
        sequence.blocks = BlockTable(hashes=sequence.blocks.hashes)

    def match_received(self, sequence: "Sequence") -> list[Run]:
        """Like `match_prefix`, for a prompt whose other blocks and state come from the prefill pool."""
        last = sequence.prompt_len - 1
        runs = [Run(self._first_needed(window, last), []) for window in self.windows]
        for column in range(min(run.first for run in runs), last // self.block_size * self._prefix_caching):
            prefix_hash = self._hash(sequence, column)
            groups = [group for group, run in enumerate(runs) if column >= run.first]
            found = [block for group in groups if (block := self.pool.find((group, prefix_hash))) is not None]
            if len(found) < len(groups):
                break
            for group, block in zip(groups, found, strict=True):
                runs[group].blocks.append(block)
        return runs

    def first_lacking(self, sequence: "Sequence") -> int:
        """The column from which a transfer must bring the prompt's blocks."""
        return min(run.end for run in self.match_received(sequence))

    def find_sharer(
        self, sequence: "Sequence", others: Iterable["Sequence"]
    ) -> tuple["Sequence", CacheKey] | None:
        """One of `others` that will cache half of what this prompt lacks, and the last such key."""
        first, end = self.first_lacking(sequence), (sequence.prompt_len - 1) // self.block_size
        if self.windows[0] or not self._prefix_caching or (column := (first + end) // 2) >= end:
            return None
        prefix_hash = self._hash(sequence, column)
        for other in others:
            if other.prompt_len > (column + 1) * self.block_size and self._hash(other, column) == prefix_hash:
                return other, (0, prefix_hash)
        return None

    def transfer_size(self, sequence: "Sequence", first: int) -> int:
        return len(self._transfer_order(sequence, first)) + self.state_tokens // self.block_size

    def transfer_blocks(self, sequence: "Sequence", first: int) -> list[int]:
        """What a prompt's last token needs, from column `first` on. A later `first` gives the list's end."""
        runs = sequence.blocks.runs
        places = self._transfer_order(sequence, first)
        return [
            runs[group].blocks[column - runs[group].first] for column, group in places
        ] + sequence.blocks.state

    def _transfer_order(self, sequence: "Sequence", first: int) -> list[tuple[int, int]]:
        last = sequence.prompt_len - 1
        starts = [self._first_needed(window, last) for window in self.windows]
        columns = range(first, -(-last // self.block_size))
        return [
            (column, group) for column in columns for group, start in enumerate(starts) if column >= start
        ]

    def _first_needed(self, window: int, position: int) -> int:
        """The first column that the token at `position` attends to."""
        return max(position - window + 1, 0) // self.block_size if window else 0

    def _columns(self, sequence: "Sequence", group: int, through: int) -> int:
        """Full attention takes blocks for all known tokens at once, so a prefill never runs out midway."""
        return -(-(through if self.windows[group] else max(through, sequence.length)) // self.block_size)

    def _missing(self, sequence: "Sequence", runs: list[Run], through: int) -> int:
        return sum(
            max(self._columns(sequence, group, through) - run.end, 0) for group, run in enumerate(runs)
        )

    def _hash(self, sequence: "Sequence", column: int) -> bytes:
        hashes, job = sequence.blocks.hashes, sequence.job
        while len(hashes) <= column:
            start, end = len(hashes) * self.block_size, (len(hashes) + 1) * self.block_size
            tokens = sequence.tokens(start, end + self.lookahead)
            hashes.append(block_hash(job, hashes[-1] if hashes else None, tokens, range(start, end)))
        return hashes[column]
