"""Watches how full the streams are: whether they can take new work, and which requests they will soon forget.

Among several API keys, the first two thirds of a queue or shelf go to whoever comes. Beyond that, a key is
refused once it holds more than an equal share of the last third, so there is room left for every other.

Images have backpressure of their own. None of it costs a running request anything.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from tokenbus.gateway.dispatch import holdings
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import BROKER_AWAY, ApiError
from tokenbus.infra.bus import Bus, notices
from tokenbus.infra.bus.archive import saved_up_to
from tokenbus.infra.bus.outbox import MAX_PENDING
from tokenbus.infra.bus.reads import share_of_limit, stream_info
from tokenbus.infra.bus.snapshots import INPUTS
from tokenbus.infra.bus.streams import (
    CHECKPOINTS,
    LABELS,
    ONGOING,
    QUEUES,
    RECORDS,
    RESPONSES,
    RESULTS,
    SAMPLED,
    TEXT,
    TOKENS,
    Queue,
    Stream,
)
from tokenbus.schemas.archive import CHECKPOINT_SHARE
from tokenbus.schemas.base import Failure
from tokenbus.schemas.images import Vision
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import Lifetime
from tokenbus.schemas.requests import GenerateReqInput, TokenizeReqInput, images_of
from tokenbus.schemas.status import WorkerStatus

READ_BACK = (TEXT, RECORDS, LABELS, RESPONSES)
"""The logs that a request depends on until it is archived."""
WATCHED = (SAMPLED, TOKENS, *READ_BACK, *QUEUES, ONGOING, CHECKPOINTS, RESULTS)
LOG_SHARE = 0.75
"""How much of a log may be unread, and how full a shelf may be. The rest is for finishing in."""
QUEUE_SHARE = 0.9
FULL_AT: dict[Stream, float] = {
    **dict.fromkeys(QUEUES, QUEUE_SHARE),
    **dict.fromkeys((ONGOING, CHECKPOINTS, RESULTS), LOG_SHARE),
}
NEEDS: dict[Lifetime, tuple[Stream, ...]] = {
    "plain": (),
    "resumable": (ONGOING, CHECKPOINTS),
    "background": (ONGOING, CHECKPOINTS, RESULTS),
}
"""The shelves that must have room for a request."""
OPEN_SHARE = 2 / 3
REMEASURE_SECONDS, REMEASURE_CHANGE = 30.0, 0.01
"""The keys' parts of a stream are estimated again after this long, or this change in how full it is."""
LAG_SECONDS = 2.0
"""A stage is behind only if it has not read what was there this long ago. Its heartbeats lag too."""
FAST_POLL = 0.2
STORE_ROUNDS = 3
MAX_EXEMPT = 2**14
BROKER_RESTART_TIMEOUT = 3.0

BUS_FULL = Failure(
    message="The message bus has no room for new requests. Try again.", status=503, code="bus_full"
)

ARCHIVE_FULL = Failure(
    message="The server has no room to keep the result of another such request. Try again later.",
    status=503,
    code="bus_full",
)

STORE_SHARE = 0.75
"""The share of the Object Store for tiles. The rest is for what is too large for a message."""


class _Heavy(NamedTuple):
    """Who is over their share of a stream, and when and at what filling that was measured."""

    holders: set[int | str]
    """Subqueues of a queue, or tenants of a shelf."""
    time: float
    held: float


class Admission:
    def __init__(self, bus: Bus, subqueues: int) -> None:
        self._bus, self._subqueues = bus, subqueues
        self.log_ends: dict[str, int] = {}
        """Each log's last position at the latest poll. Records share the dict, so it is never changed."""
        self.text_start = 0
        self.poll_interval = notices.INTERVAL
        self._behind = False
        self._held: dict[Stream, float] = dict.fromkeys(FULL_AT, 0.0)
        """How full each queue and shelf is."""
        self._heavy: dict[Stream, _Heavy] = {}
        self._read_to: dict[tuple[Stream, int], int] = {}
        """By log and partition, where its stage was last heard to be. The text log's is the archiver."""
        self._polls: deque[tuple[float, dict[str, int]]] = deque()
        """The logs' ends, back to the last poll that is LAG_SECONDS old."""
        self._aging_before: dict[str, float] = {}
        self._aging_after = math.inf
        self._unstored = self._exempt = 0
        self._stuck_rounds = 0

    @property
    def stuck(self) -> bool:
        """Whether requests wait to be stored, and none has been for some seconds."""
        return self._stuck_rounds >= STORE_ROUNDS

    async def wait_for_broker(self) -> None:
        """Wait briefly for a reconnect. A killed broker is usually back before a client need know."""
        deadline = time.monotonic() + BROKER_RESTART_TIMEOUT
        while not self._bus.connected and time.monotonic() < deadline:  # noqa: ASYNC110 (nats-py has no event)
            await asyncio.sleep(0.02)

    def check(self, lifetime: Lifetime, subqueue: int, tenant: str) -> None:
        if self.stuck or not self._bus.connected:
            raise ApiError(BROKER_AWAY)
        if self._behind or len(self._bus.outbox) - min(self._exempt, MAX_EXEMPT) >= MAX_PENDING:
            raise ApiError(BUS_FULL)
        if any(self._is_full(queue, subqueue) for queue in QUEUES):
            raise ApiError(BUS_FULL)
        if any(self._is_full(shelf, tenant) for shelf in NEEDS[lifetime]):
            raise ApiError(ARCHIVE_FULL)

    def expect(self, stored: asyncio.Future[int]) -> None:
        self._unstored += 1
        stored.add_done_callback(self._settle)

    def exempt(self, stored: asyncio.Future[int]) -> None:
        """This write does not count toward the outbox's limit. One client can cause thousands at once."""

        def settle(_: asyncio.Future[int]) -> None:
            self._exempt -= 1

        self._exempt += 1
        stored.add_done_callback(settle)

    def count_round(self) -> None:
        self._stuck_rounds += self._unstored > 0

    def hear(self, status: WorkerStatus) -> None:
        if log := INPUTS.get(status.stage):
            self._read_to |= {
                (log, number): position for number, position in status.partitions.items() if position
            }

    def is_aging(self, state: ReqState) -> bool:
        """Whether the logs have moved on so far since the request came that it should be archived."""
        return time.monotonic() - state.opened_time > self._aging_after or any(
            position < self._aging_before.get(name, 0) for name, position in state.record.log_ends.items()
        )

    async def poll_logs(self) -> None:
        """Look at how full the streams are. Raises BusError."""
        if (archived := await saved_up_to(self._bus)) is not None:
            self._read_to[TEXT, 0] = archived
        found = await asyncio.gather(*(stream_info(self._bus, stream) for stream in WATCHED))
        infos, before = dict(zip(WATCHED, found, strict=True)), self.log_ends
        self.log_ends = {log.name: infos[log].state.last_seq for log in (SAMPLED, TOKENS, *READ_BACK)}
        self.text_start = infos[TEXT].state.first_seq

        def share_after(stream: Stream, position: int) -> float:
            return share_of_limit(infos[stream], infos[stream].state.last_seq - position)

        self._aging_after = CHECKPOINT_SHARE * min(infos[log].config.max_age or math.inf for log in READ_BACK)
        self._aging_before = {
            log.name: infos[log].state.last_seq - CHECKPOINT_SHARE / share
            for log in READ_BACK
            if (share := share_of_limit(infos[log], 1))
        }
        moved = share_after(TEXT, before.get(TEXT.name, self.log_ends[TEXT.name]))
        self.poll_interval = (
            FAST_POLL if moved > CHECKPOINT_SHARE * self.poll_interval / 8 else notices.INTERVAL
        )

        self._held = {one: share_of_limit(infos[one], infos[one].state.messages) for one in FULL_AT}
        self._polls.append((now := time.monotonic(), self.log_ends))
        while len(self._polls) > 1 and self._polls[1][0] < now - LAG_SECONDS:
            self._polls.popleft()
        self._behind = any(
            position < self._polls[0][1][log.name] and share_after(log, position) > LOG_SHARE
            for (log, _), position in self._read_to.items()
        )

    async def measure_shares(self) -> None:
        """Find the keys that are over their share of any stream that is filling up. Raises BusError."""
        for stream, full in FULL_AT.items():
            held, last, now = self._held[stream], self._heavy.get(stream), time.monotonic()
            if self._subqueues == 1 or held <= OPEN_SHARE * full:
                self._heavy.pop(stream, None)
            elif not last or now - last.time > REMEASURE_SECONDS or abs(held - last.held) > REMEASURE_CHANGE:
                parts = await (
                    holdings.by_subqueue(self._bus, stream, self._subqueues)
                    if isinstance(stream, Queue)
                    else holdings.by_tenant(self._bus, stream)
                )
                share = (1 - OPEN_SHARE) * full / self._subqueues
                self._heavy[stream] = _Heavy(
                    {who for who, part in parts.items() if part * held > share}, now, held
                )

    def _is_full(self, stream: Stream, holder: int | str) -> bool:
        heavy = self._heavy.get(stream)
        return self._held[stream] > FULL_AT[stream] or (heavy is not None and holder in heavy.holders)

    def _settle(self, _: asyncio.Future[int]) -> None:
        self._unstored -= 1
        self._stuck_rounds = 0


class ImageBackpressure:
    """Holds requests back while the Object Store has no room for their image tiles.

    A full store discards its oldest object, and that could be a job that is queued, or that another executor
    may have to take over. A job's object is deleted when the job is done.
    """

    def __init__(self, vision: Vision | None, gateways: Callable[[], int]) -> None:
        self.store_bytes = 0
        self._vision, self._gateways = vision, gateways
        self._held: dict[ReqState, int] = {}
        self._line: dict[ReqState, tuple[int, asyncio.Future[int]]] = {}

    @property
    def waiting(self) -> int:
        return len(self._line)

    def waiting_ids(self) -> list[str]:
        return [state.rid for state in self._line]

    async def enter(self, state: ReqState, request: AnyRequest | TokenizeReqInput) -> None:
        """Wait for room, in order of arrival. Always call `leave` afterwards."""
        if size := self._size(request):
            turn: asyncio.Future[int] = asyncio.get_running_loop().create_future()
            self._line[state] = size, turn
            self._let_in()
            await state.until(turn)

    def leave(self, state: ReqState) -> None:
        if self._held.pop(state, None) or self._line.pop(state, None):
            self._let_in()

    def _let_in(self) -> None:
        share = STORE_SHARE * self.store_bytes / max(self._gateways(), 1)
        while self._line:
            state, (size, turn) = next(iter(self._line.items()))
            if self._held and sum(self._held.values()) + size > share:
                return
            del self._line[state]
            self._held[state] = size
            turn.set_result(size)

    def _size(self, request: AnyRequest | TokenizeReqInput) -> int:
        """An upper bound on the bytes of the request's tiles. Only the tokenizer learns an image's shape."""
        if (vision := self._vision) is None or not isinstance(request, GenerateReqInput):
            return 0
        images = (image for prompt in request.prompts for image in images_of(prompt))
        return sum(1 if image.low_detail else vision.most_tiles for image in images) * vision.tile_bytes
