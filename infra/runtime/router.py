"""A tokenizer's part in routing: it tells each job how much prefill each executor's cache would save it.

Whether that is worth a wait is settled when the job leaves its queue, by executors that know their load.
The prefill pool is ranked by itself. With no choice, the router asks for no adverts and changes no job.
"""

import asyncio
import hashlib
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Hashable
from contextlib import suppress

from msgspec.structs import replace
from nats.aio.msg import Msg

from tokenbus.infra.bus import Bus
from tokenbus.schemas.base import Message
from tokenbus.schemas.prefixes import DIGEST_BYTES, MAX_DIGESTS, CacheAdvert, block_hash
from tokenbus.schemas.requests import MIN_SAVING, Destination, TokenizedGenerateReqInput
from tokenbus.schemas.status import WorkerStatus

ASK_INTERVAL = 1.0
FORGET_AFTER = 60.0
"""Seconds for which a silent executor's digests are kept, and for which the uses of a prefix are counted."""
MAX_COUNTED = 2**16


class CacheIndex:
    """The prefixes that one executor can go on from. A lost advert costs only a wrong guess."""

    def __init__(self, block_size: int, lookahead: int) -> None:
        self.geometry = block_size, lookahead
        self.heard_at = time.monotonic()
        self._digests: OrderedDict[int, bytes] = OrderedDict()
        self._numbers: dict[bytes, int] = {}

    def update(self, advert: CacheAdvert) -> None:
        for number in advert.evicted:
            self._drop(number)
        for number, digest in enumerate(advert.digests, advert.first):
            self._digests[number], self._numbers[digest] = digest, number
        while len(self._digests) > MAX_DIGESTS:
            self._drop(next(iter(self._digests)))

    def match(self, digests: list[bytes]) -> tuple[int, bytes]:
        """The length and digest of the longest prefix. Shorter ones may be missing, as a hybrid's are."""
        for column in reversed(range(len(digests))):
            if digests[column] in self._numbers:
                return (column + 1) * self.geometry[0], digests[column]
        return 0, b""

    def _drop(self, number: int) -> None:
        if (digest := self._digests.pop(number, None)) and self._numbers.get(digest) == number:
            del self._numbers[digest]


class Router:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.executors: list[str] = []
        """Those that take jobs. The list is replaced and never changed, since other threads read it."""
        self.prefill_pool: list[str] = []
        """Those that prefill for the others. While there are no others, they are the `executors`."""
        self._indexes: dict[str, CacheIndex] = {}
        self._uses: Counter[Hashable] = Counter()
        self._counted_since = time.monotonic()
        self._executor_joined = asyncio.Event()

    async def run(self) -> None:
        link, streams = self._bus.link, self._bus.streams
        await link.nc.subscribe(streams.adverts, cb=self._hear_advert)
        membership = await self._bus.membership()
        membership.on_status.add(self._hear_status)
        while True:
            self._executor_joined.clear()
            working = [status for status in membership.executors() if status.is_working]
            others = [status.worker for status in working if not status.in_prefill_pool]
            pool = [status.worker for status in working if status.in_prefill_pool]
            self.executors, self.prefill_pool = (others, pool) if others else (pool, [])
            if max(len(others), len(pool)) > 1:
                await link.tell(streams.adverts_wanted)
            self._forget({status.worker for status in membership.executors()})
            with suppress(TimeoutError):
                async with asyncio.timeout(ASK_INTERVAL):
                    await self._executor_joined.wait()

    def route(self, job: Message) -> Message:
        """The job with its destination, if it has one. Any thread may call it."""
        executors, prefill_pool = self.executors, self.prefill_pool
        if max(len(executors), len(prefill_pool)) < 2 or not isinstance(job, TokenizedGenerateReqInput):
            return job
        destination = Destination(
            savings=self._savings(job, executors), prefill_savings=self._savings(job, prefill_pool)
        )
        return job if destination == Destination() else replace(job, destination=destination)

    def _savings(self, job: TokenizedGenerateReqInput, executors: list[str]) -> dict[str, int]:
        if len(executors) < 2:
            return {}
        matches = self._matches(job, executors)
        least, (most, reason) = min(matches.values())[0], max(matches.values())
        savings = {name: tokens - least for name, (tokens, _) in matches.items()}
        if most == least and job.routing_key:  # Jobs that are on their way may share more with this one.
            reason = job.routing_key.encode()
            home = max(executors, key=lambda name: hashlib.sha256(reason + name.encode()).digest())
            savings = {home: len(job.input_ids) - least}
        elif most == least:
            return {}
        # A prefix that many jobs end on is worth caching everywhere, so each use halves what it counts for.
        # A chat's turns are not affected, since each one ends on a longer prefix.
        use = reason, executors[0] in self.prefill_pool
        uses = self._uses[use]
        self._uses[use] += 1
        worth = [(name, tokens >> uses) for name, tokens in savings.items() if tokens >> uses >= MIN_SAVING]
        random.shuffle(worth)  # The first of equals is preferred.
        return dict(worth)

    def _matches(self, job: TokenizedGenerateReqInput, executors: list[str]) -> dict[str, tuple[int, bytes]]:
        indexes = {name: index for name in executors if (index := self._indexes.get(name))}
        digests = {shape: _digests_of(job, *shape) for shape in {one.geometry for one in indexes.values()}}
        matches = {name: index.match(digests[index.geometry]) for name, index in indexes.items()}
        return dict.fromkeys(executors, (0, b"")) | matches

    def _forget(self, live: set[str]) -> None:
        now = time.monotonic()
        for name, index in list(self._indexes.items()):
            if name in live:
                index.heard_at = now
            elif now - index.heard_at > FORGET_AFTER:
                del self._indexes[name]
        if now - self._counted_since > FORGET_AFTER or len(self._uses) > MAX_COUNTED:
            self._uses, self._counted_since = Counter(), now

    def _hear_status(self, status: WorkerStatus) -> None:
        is_new = status.worker not in self.executors and status.worker not in self.prefill_pool
        if status.stage == "executor" and status.is_working and is_new:
            self._executor_joined.set()

    async def _hear_advert(self, msg: Msg) -> None:
        if isinstance(advert := await self._bus.link.unpack(msg.data, (CacheAdvert,)), CacheAdvert):
            if advert.executor not in self._indexes:
                self._indexes[advert.executor] = CacheIndex(advert.block_size, advert.lookahead)
            self._indexes[advert.executor].update(advert)


def _digests_of(job: TokenizedGenerateReqInput, block_size: int, lookahead: int) -> list[bytes]:
    """One for each block that may come from a cache: none that has a token whose logits are needed."""
    ids, scored_from = job.input_ids, job.logprobs.prompt_from if job.logprobs else None
    reusable = min(len(ids), len(ids) if scored_from is None else scored_from) - 1
    digests, parent = [], None
    for end in range(block_size, reusable + 1, block_size):
        parent = block_hash(
            job, parent, ids[end - block_size : end + lookahead], range(end - block_size, end)
        )
        digests.append(parent[:DIGEST_BYTES])
    return digests
