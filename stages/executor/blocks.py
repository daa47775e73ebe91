"""The KV cache's blocks, and the prefix cache over them.

A full block is known by a hash of every token and image up to its end. A block that nobody holds keeps its
contents, and can be found by that hash, until it is taken for something else.
"""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable

from tokenbus.stages.executor.sequence import Sequence
from tokenbus.stages.executor.tiles import tile_keys


class BlockPool:
    def __init__(self, count: int, block_size: int, *, prefix_caching: bool = True, reserve: int = 0) -> None:
        """`reserve` of the blocks are first used only when all the others are held."""
        self.count = count
        self.block_size = block_size
        self._prefix_caching = prefix_caching
        self._holders = [0] * count
        self._free = OrderedDict.fromkeys(range(count - reserve))  # the next to be taken comes first
        self._reserve = reserve
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free) + self._reserve

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def cached_prefix(self, sequence: Sequence, most_tokens: int) -> list[int]:
        """The cached blocks that `sequence` begins with. They are not yet held."""
        found: list[int] = []
        for index in range(most_tokens // self.block_size if self._prefix_caching else 0):
            block = self._by_hash.get(self._hash(sequence, index))
            if block is None:
                break
            found.append(block)
        return found

    def free_besides(self, blocks: Iterable[int]) -> int:
        return self.free - sum(block in self._free for block in blocks)

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._free.pop(block, None)

    def take(self) -> int:
        if self._free:
            block, _ = self._free.popitem(last=False)
        else:
            block = self.count - self._reserve
            self._reserve -= 1
        self._holders[block] = 1
        if block in self._hash_of:
            del self._by_hash[self._hash_of.pop(block)]
        return block

    def share(self, sequence: Sequence) -> None:
        """Let others find the full blocks whose tokens are known and whose KV is written or on its way."""
        full = min(sequence.computed, sequence.length) // self.block_size if self._prefix_caching else 0
        for index in range(sequence.shared_blocks, full):
            key, block = self._hash(sequence, index), sequence.blocks[index]
            if self._by_hash.setdefault(key, block) == block:
                self._hash_of[block] = key
            sequence.shared_blocks = index + 1

    def release(self, blocks: list[int]) -> None:
        # A prefix's end is evicted before its start, and a block with nothing to offer before either.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._hash_of)

    def forget(self) -> None:
        """Empty the prefix cache."""
        self._by_hash.clear()
        self._hash_of.clear()

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.block_hashes, self.block_size
        while len(hashes) <= index:
            start = len(hashes) * size
            parent = hashes[-1] if hashes else _root(sequence)
            content = array("i", sequence.tokens(start, start + size)).tobytes()
            if sequence.job.input_embeds:
                content += sequence.embeds(start, start + size)
            elif sequence.job.tiles:
                content += tile_keys(sequence.job.tiles, start, start + size)
            hashes.append(hashlib.sha256(parent + content).digest())
        return hashes[index]


def _root(sequence: Sequence) -> bytes:
    job = sequence.job
    return hashlib.sha256(repr((job.cache_salt, job.adapter and job.adapter.digest)).encode()).digest()
