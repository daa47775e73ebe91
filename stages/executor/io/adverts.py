"""Tells the tokenizers which prefixes this executor can go on from, for as long as any of them asks.

They ask only while there are several executors. Otherwise the block pool keeps no journal, and nothing runs.
"""

import asyncio
import time
from collections import OrderedDict, deque

from tokenbus.infra.bus import Bus
from tokenbus.schemas.codec import encode
from tokenbus.schemas.prefixes import DIGEST_BYTES, MAX_DIGESTS, CacheAdvert
from tokenbus.stages.executor.kv_cache.block_pool import CacheKey
from tokenbus.stages.executor.kv_cache.manager import KVCacheManager

MIN_INTERVAL = 0.05
UNWANTED_AFTER = 10.0
"""Seconds without an ask. A tokenizer that restarts misses what is cached meanwhile in any case."""
BYTES_PER_KEY = 32
"""What a key of the journal may add to an advert, with room to spare for its other fields."""


class Advertiser:
    def __init__(self, bus: Bus, name: str) -> None:
        self._bus, self._name = bus, name
        self.cache: KVCacheManager | None = None
        """The engine's, once it has loaded. This thread only looks keys up in it."""
        self._journal: deque[CacheKey] = deque(maxlen=4 * MAX_DIGESTS)
        self._numbers: OrderedDict[bytes, int] = OrderedDict()
        """The number of each hash that has been advertised, and not yet withdrawn."""
        self._sent = 0
        self._changed = asyncio.Event()
        self._asked_at = 0.0

    def note_step(self) -> None:
        if self._journal:
            self._changed.set()

    async def run(self) -> None:
        await self._bus.link.on_signal(self._bus.streams.adverts_wanted, self._hear_ask)
        while await self._changed.wait():
            self._changed.clear()
            assert self.cache
            if time.monotonic() - self._asked_at > UNWANTED_AFTER:
                self.cache.pool.journal = None
            while self._journal:
                advert = self._next_advert(self.cache)
                if advert.digests or advert.evicted:
                    await self._bus.link.tell(self._bus.streams.adverts, encode(advert))
            await asyncio.sleep(MIN_INTERVAL)

    def _hear_ask(self) -> None:
        if self.cache:
            self.cache.pool.journal, self._asked_at = self._journal, time.monotonic()

    def _next_advert(self, cache: KVCacheManager) -> CacheAdvert:
        most_keys = self._bus.link.max_payload // BYTES_PER_KEY
        keys = [self._journal.popleft() for _ in range(min(len(self._journal), most_keys))]
        first, digests, evicted = self._sent, list[bytes](), list[int]()
        for prefix_hash in dict.fromkeys(prefix_hash for _, prefix_hash in keys):
            if not cache.can_resume_at(prefix_hash):
                if prefix_hash in self._numbers:
                    evicted.append(self._numbers.pop(prefix_hash))
            elif prefix_hash not in self._numbers:
                self._numbers[prefix_hash] = first + len(digests)
                digests.append(prefix_hash[:DIGEST_BYTES])
        self._sent += len(digests)
        while len(self._numbers) > MAX_DIGESTS:
            evicted.append(self._numbers.popitem(last=False)[1])
        return CacheAdvert(
            executor=self._name,
            block_size=cache.block_size,
            lookahead=cache.lookahead,
            first=first,
            digests=digests,
            evicted=evicted,
        )
