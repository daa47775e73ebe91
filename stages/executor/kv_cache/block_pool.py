"""The KV cache's blocks: which are held, which are free, and which can be found by their contents.

A block that nobody holds keeps its contents, and stays in the prefix cache until it is taken for something
else. The least recently used goes first.
"""

from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable

CacheKey = tuple[Hashable, bytes]
"""Which part of a prefix's cache a block is, and the hash of that prefix."""


class BlockPool:
    def __init__(self, count: int, reserve: int = 0) -> None:
        """`reserve` of the blocks are first used only when all the others are held."""
        self.count = count
        self._holders = [0] * count
        self._free = OrderedDict.fromkeys(range(count - reserve))  # the next to be taken comes first
        self._reserve = reserve
        self._by_key: dict[CacheKey, int] = {}
        self._key_of: dict[int, CacheKey] = {}
        self.journal: deque[CacheKey] | None = None
        """Gets each key that has entered or left the prefix cache. Another thread sets and empties it."""

    @property
    def free(self) -> int:
        return len(self._free) + self._reserve

    def free_besides(self, blocks: Iterable[int]) -> int:
        return self.free - sum(block in self._free for block in blocks)

    def take(self) -> int:
        if self._free:
            block, _ = self._free.popitem(last=False)
        else:
            block = self.count - self._reserve
            self._reserve -= 1
        self._holders[block] = 1
        if block in self._key_of:
            self.uncache(self._key_of[block])
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._holders[block] += 1
            self._free.pop(block, None)

    def release(self, blocks: Iterable[int]) -> None:
        """They are evicted in this order, after every free block that is not in the prefix cache."""
        for block in blocks:
            self._holders[block] -= 1
            if self._holders[block] == 0:
                self._free[block] = None
                self._free.move_to_end(block, last=block in self._key_of)

    def evict_first(self, blocks: Iterable[int]) -> None:
        """Those of them that are free are taken before any other block, the last one first."""
        for block in blocks:
            if block in self._free:
                self._free.move_to_end(block, last=False)

    def cache(self, key: CacheKey, block: int) -> None:
        """Put a full block in the prefix cache, unless that has one with the same contents."""
        if self._by_key.setdefault(key, block) == block:
            self._key_of[block] = key
            if (journal := self.journal) is not None:
                journal.append(key)

    def uncache(self, key: CacheKey) -> None:
        """Take a key out of the prefix cache, if it is there. Those who hold its block keep that."""
        if (block := self._by_key.pop(key, None)) is not None:
            del self._key_of[block]
            if (journal := self.journal) is not None:
                journal.append(key)

    def find(self, key: CacheKey) -> int | None:
        return self._by_key.get(key)

    def reset_prefix_cache(self) -> None:
        self._by_key.clear()
        if (journal := self.journal) is not None:
            journal.extend(self._key_of.values())
        self._key_of.clear()
