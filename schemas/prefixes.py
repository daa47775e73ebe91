"""How a prompt's prefixes are known, to an executor's cache and to the tokenizers that route by it."""

import hashlib
from array import array

from tokenbus.schemas.base import Message
from tokenbus.schemas.images import tiles_within
from tokenbus.schemas.requests import TokenizedGenerateReqInput

DIGEST_BYTES = 8
"""How much of a block's hash is advertised. A collision only sends a job to the wrong executor."""
MAX_DIGESTS = 2**15
"""The most digests of one executor that count. Beyond that, the earliest are forgotten."""


class CacheAdvert(Message, frozen=True, kw_only=True, tag="CacheAdvert"):
    """What has changed among the prefixes that an executor can go on from. Broadcast, and never stored.

    A digest is sent once, while its request can still be read on the bus anyway. After that only its number
    is, so a listener cannot test a guess at a prompt that was private or has been erased.
    """

    executor: str
    block_size: int
    lookahead: int = 0
    """How many tokens beyond its end a block's hash covers."""
    first: int = 0
    """The number of the first of `digests`. An executor numbers its digests as it sends them."""
    digests: list[bytes] = []
    evicted: list[int] = []


def block_hash(
    job: TokenizedGenerateReqInput, parent: bytes | None, tokens: list[int], block: range
) -> bytes:
    """A hash of all that a block's KV depends on. `parent` is the hash of the block before, if any."""
    if parent is None:
        parent = hashlib.sha256(repr((job.cache_salt, job.adapter and job.adapter.digest)).encode()).digest()
    content = array("i", tokens).tobytes()
    if job.input_embeds:
        content += embeds_within(job, block.start, block.stop)
    elif job.tiles:
        tiles = tiles_within(job.tiles, block.start, block.stop)
        content += "".join(f"{tile.start}:{tile.digest}" for tile in tiles).encode()
    return hashlib.sha256(parent + content).digest()


def embeds_within(job: TokenizedGenerateReqInput, start: int, end: int) -> bytes:
    """The vectors that the caller gave for those positions, if any."""
    size = len(job.input_embeds) // len(job.input_ids)
    return job.input_embeds[start * size : end * size]
