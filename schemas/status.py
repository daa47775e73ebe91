"""What a worker says about itself, twice a second."""

from typing import Literal

import msgspec

from tokenbus.schemas.base import Message, Record
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.orders import PauseMode
from tokenbus.schemas.pools import PoolStatus

Stage = Literal["gateway", "tokenizer", "executor", "output-processor", "detokenizer"]
Activity = Literal["idle", "working", "stalled"]
SettingValues = dict[str, str | int | float | bool | None]

WORKER_STAGES: tuple[Stage, ...] = ("tokenizer", "executor", "output-processor", "detokenizer")
"""The stages behind the gateway."""
OUTPUT_STAGES: tuple[Stage, ...] = ("output-processor", "detokenizer")


class EngineStatus(Record, frozen=True, kw_only=True):
    """An executor's load. The first four are levels, and the rest are totals since it started."""

    running: int = 0
    waiting: int = 0
    """Taken from the bus, and without a slot yet."""
    kv_blocks_used: int = 0
    kv_blocks: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0
    steps: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    drafts: int = 0
    """How often a sequence had draft tokens in a step."""
    prefill_tokens: int = 0
    """The tokens that it has prefilled itself, including those of preempted samples."""


class WorkerStatus(Message, frozen=True, kw_only=True, tag="WorkerStatus"):
    stage: Stage
    worker: str
    """New each time that a process starts."""
    card: ModelCard
    ready: bool = True
    activity: Activity = "idle"
    disk_full: bool = False
    """Whether the broker refuses the worker's writes for lack of disk."""
    counters: dict[str, int] = {}
    """Totals since the worker started: "received", "published", "garbage" and "errors"."""
    tables: dict[str, int] = {}
    """The size of each table of live work, such as "samples". All are 0 on an idle server."""
    engine: EngineStatus | None = None
    paused: PauseMode | None = None
    """Whether an executor is paused, and how. It is "idle" then, whatever it holds."""
    settings: SettingValues = {}
    """An executor's own settings, as it has resolved them."""
    partitions: dict[int, int] = {}
    """The partitions that an output stage owns, and its position in each. This is its lease on them."""
    handled: dict[int, int] = {}
    """How many messages the worker has read in each partition, since it took that partition."""
    position: int | None = None
    """How far a gateway has read its own route of the text log."""
    totals: dict[str, float] = {}
    """A gateway's counts and histogram buckets since it started."""
    discovered: bool = msgspec.field(default=False, name="guest")
    """A gateway that was started for another model. Its card may be out of date."""
    pool: PoolStatus | None = None
    """Of an executor with --disaggregation-mode, once it is ready."""

    @property
    def is_working(self) -> bool:
        return self.ready and self.activity != "stalled"

    @property
    def in_prefill_pool(self) -> bool:
        return self.pool is not None and self.pool.name == "prefill"


class WorkerExit(Message, frozen=True, kw_only=True, tag="WorkerExit"):
    """From a supervisor: this worker's process has ended."""

    worker: str
