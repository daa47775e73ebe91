"""The cache's bookkeeping for a model with recurrent layers. States and KV take blocks from the one pool.

A running sequence holds the blocks of one state. A prefix can be reused only up to a snapshot: a copy of the
state at the end of a block, which lies in the prefix cache like any free block. A prefill stops for one
where others are likely to go on from:

- at the end of its first message, which is a system prompt if others follow;
- at the end of the prompt's history, before any thinking that it opens, since the next turn drops that;
- at the end of a prefix whose KV was cached and whose state was not, since two prompts have now shared it.
"""

from itertools import chain, compress, count
from typing import TYPE_CHECKING

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import INT32_MAX
from tokenbus.stages.executor.kv_cache.block_pool import BlockPool, CacheKey
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager, Run
from tokenbus.stages.executor.scheduler.plan import BlockCopy, BlockEntry

if TYPE_CHECKING:
    from tokenbus.stages.executor.scheduler.sequence import Sequence

_LINE_BREAKS = 6
"""The most tokens that a generation prompt has after its start marker, besides an end marker."""


class HybridCacheManager(KVCacheManager):
    def __init__(
        self,
        pool: BlockPool,
        state_blocks: int,
        block_size: int,
        card: ModelCard,
        *,
        prefix_caching: bool = True,
        lookahead: int = 0,
    ) -> None:
        super().__init__(pool, [0], block_size, prefix_caching=prefix_caching, lookahead=lookahead)
        self.state_tokens = state_blocks * block_size
        self._state_blocks, self._markers = state_blocks, card.markers
        self._turn_ends = frozenset(card.eos_token_ids)
        self._stops: dict[Sequence, list[int]] = {}
        """Where running sequences have yet to take snapshots, in rising order."""
        self._taken: dict[Sequence, list[int]] = {}
        """Where they have taken them."""

    def match_prefix(self, sequence: "Sequence", most_tokens: int) -> list[Run]:
        [run] = super().match_prefix(sequence, most_tokens)
        ends = range(run.end * self.block_size, 0, -self.block_size)
        end = next((end for end in ends if self._snapshot(sequence, end)), 0)
        return [Run(0, run.blocks[: end // self.block_size])]

    def expects_longer(self, sequence: "Sequence", prefix: list[Run]) -> bool:
        return any(
            prefix[0].end * self.block_size < stop <= sequence.reusable_tokens
            and self._key(sequence, stop, 0) == self._key(other, stop, 0)
            for other, stops in self._stops.items()
            for stop in stops
        )

    def can_resume_at(self, prefix_hash: bytes) -> bool:
        keys = (_state_key(index, prefix_hash) for index in range(self._state_blocks))
        return all(self.pool.find(key) is not None for key in keys) and super().can_resume_at(prefix_hash)

    def can_admit(self, sequence: "Sequence", prefix: list[Run], through: int) -> bool:
        held = chain(prefix[0].blocks, self._snapshot(sequence, prefix[0].end * self.block_size))
        return self._missing(sequence, prefix, through) + self._state_blocks <= self.pool.free_besides(held)

    def admit(self, sequence: "Sequence", prefix: list[Run], through: int, changes: list[BlockEntry]) -> None:
        source = [] if sequence.received else self._snapshot(sequence, sequence.computed)
        self._stop_at(sequence, self._choose_stops(sequence))
        self.pool.hold(source)
        super().admit(sequence, prefix, through, changes)
        sequence.blocks.state = state = [self.pool.take() for _ in range(self._state_blocks)]
        if source:  # Otherwise the state is loaded, or it starts at position 0, where the kernels read none.
            self._copies.append(BlockCopy(source, state))
        self.pool.release(source)

    def extend(self, sequence: "Sequence", through: int, changes: list[BlockEntry]) -> None:
        """New blocks are zeroed. Attention needs finite values, and a state's bytes need not read so."""
        self._refresh(sequence)
        known = len(changes)
        super().extend(sequence, through, changes)
        if new := [entry.block for entry in changes[known:]]:
            self._copies.append(BlockCopy([], new))

    def take_snapshot(self, sequence: "Sequence") -> None:
        """It takes only free blocks, and leaves them free. So it never costs a running sequence its place."""
        position, *later = self._stops[sequence]
        self._stop_at(sequence, later)
        if self.pool.free < self._state_blocks or self._snapshot(sequence, position):
            return
        keys = [self._key(sequence, position, index) for index in range(self._state_blocks)]
        left = [self.pool.find(key) for key in keys]  # of an earlier snapshot that is partly evicted
        self.pool.hold(block for block in left if block is not None)
        blocks = [self.pool.take() if block is None else block for block in left]
        for key, block in zip(keys, blocks, strict=True):
            self.pool.cache(key, block)
        self.pool.release(blocks)
        self._copies.append(BlockCopy(sequence.blocks.state, blocks))
        self._taken.setdefault(sequence, []).append(position)

    def uncache(self, sequence: "Sequence") -> None:
        super().uncache(sequence)
        for prefix_hash in sequence.blocks.hashes:
            for index in range(self._state_blocks):
                self.pool.uncache(_state_key(index, prefix_hash))

    def free(self, sequence: "Sequence") -> None:
        self.pool.release(sequence.blocks.state)
        self._stops.pop(sequence, None)
        super().free(sequence)
        self._refresh(sequence)
        self._taken.pop(sequence, None)

    def _refresh(self, sequence: "Sequence") -> None:
        """Mark its snapshots as just used, or a long reply would outlast what its next turn needs."""
        for position in self._taken.get(sequence, ()):
            snapshot = self._snapshot(sequence, position)
            self.pool.hold(snapshot)
            self.pool.release(snapshot)

    def _choose_stops(self, sequence: "Sequence") -> list[int]:
        if not self._prefix_caching:
            return []
        [shared] = super().match_prefix(sequence, sequence.length - 1)
        prompt = sequence.job.input_ids
        columns = {
            shared.end,
            *(end // self.block_size for end in (self._system_end(prompt), self._history_end(prompt))),
        }
        last = (sequence.length - 1) // self.block_size  # A `PrefillSequence` takes no step after its end.
        stops = sorted({min(column, last) * self.block_size for column in columns})
        return [stop for stop in stops if stop > sequence.computed and not self._snapshot(sequence, stop)]

    def _system_end(self, prompt: list[int]) -> int:
        ends = compress(count(), map(self._turn_ends.__contains__, prompt))
        first, second = next(ends, 0), next(ends, None)
        return 0 if second is None else first

    def _history_end(self, prompt: list[int]) -> int:
        """The last token is never reused, since its logits are needed."""
        if self._markers:
            start = list(self._markers.start)
            tail = len(start) + len(self._markers.end) + _LINE_BREAKS
            for at in reversed(range(max(len(prompt) - tail, 0), len(prompt))):
                if prompt[at : at + len(start)] == start:
                    return at - self.lookahead
        return len(prompt) - 1

    def _stop_at(self, sequence: "Sequence", stops: list[int]) -> None:
        sequence.blocks.next_snapshot = stops[0] if stops else INT32_MAX
        if stops:
            self._stops[sequence] = stops
        else:
            self._stops.pop(sequence, None)

    def _snapshot(self, sequence: "Sequence", position: int) -> list[int]:
        """The blocks of the state at this position, or none unless the prefix cache has them all."""
        blocks = []
        for index in range(self._state_blocks if position else 0):
            if (block := self.pool.find(self._key(sequence, position, index))) is None:
                return []
            blocks.append(block)
        return blocks

    def _key(self, sequence: "Sequence", position: int, index: int) -> CacheKey:
        return _state_key(index, self._hash(sequence, position // self.block_size - 1))


def _state_key(index: int, prefix_hash: bytes) -> CacheKey:
    return ("state", index), prefix_hash
