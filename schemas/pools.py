"""What passes between the prefill pool and the decode pool. None of it is stored, or says what a prompt is.

A job stays with the decode executor that claimed it. That one orders the prompt's cache from a prefill
executor, and repeats the order until it has the cache. So each learns within seconds if the other is gone.
"""

from typing import Literal

from tokenbus.schemas.base import Message, Record

Pool = Literal["prefill", "decode"]
POOLS: tuple[Pool, ...] = ("prefill", "decode")


class PrefillReq(Message, frozen=True, kw_only=True, tag="PrefillReq"):
    """Orders the cache of all of a job's prompt but its last token."""

    rid: str
    attempt: int
    """The claim of the decode executor. Prompt logprobs are logged under it."""
    job_position: int
    """Where the prefill executor reads the job, in its queue."""
    has_priority: bool = False
    first_block: int = 0
    """The decode executor has the prompt's blocks before this one."""
    cache_format: str = ""
    withdrawn: bool = False
    """The cache has been fetched, or is no longer wanted. There is no answer."""


class CacheTicket(Record, frozen=True, kw_only=True):
    """Where a prompt's cache can be fetched, once."""

    host: str
    port: int
    secret: str


class PrefillStatus(Message, frozen=True, kw_only=True, tag="PrefillStatus"):
    """The answer to a `PrefillReq`. It comes when the order has ended, or after a moment if it has not."""

    state: Literal["working", "done", "refused"]
    ticket: CacheTicket | None = None
    """With "done", unless the job ends with its prompt."""
    cached_tokens: int = 0
    queue_seconds: float = 0.0
    prefill_seconds: float = 0.0


class PoolStatus(Record, frozen=True, kw_only=True):
    """The part of an executor's heartbeat that only a member of a pool has."""

    name: Pool
    cache_format: str = ""
    """All that decides the bits of its cache, in words. Executors exchange caches only if it is the same."""

    queued_tokens: int = 0
    """Of a prefill executor: the prompt tokens of its unfinished orders."""
    waiting_orders: int = 0
    longest_wait: float = 0.0
    """The age in seconds of the oldest order that has no slot yet."""
    orders_done: int = 0

    transfers: int = 0
    """Of a decode executor: the caches that it has fetched. This and the rest are totals since it started."""
    transfer_bytes: int = 0
    transfer_seconds: float = 0.0
    transfer_failures: int = 0
    """The orders that gave no cache, so that it prefilled those prompts itself."""
