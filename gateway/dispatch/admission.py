"""Whether the bus can take new work, and backpressure on images. Neither costs a running request anything."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import BROKER_AWAY, ApiError
from tokenbus.infra.bus import Bus, notices
from tokenbus.infra.bus.outbox import MAX_PENDING
from tokenbus.infra.bus.reads import share_of_limit, stream_info
from tokenbus.infra.bus.streams import QUEUES, RECORDS, SAMPLED, TEXT, TOKENS
from tokenbus.schemas.base import Failure
from tokenbus.schemas.images import Vision
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.requests import GenerateReqInput, TokenizeReqInput, images_of

KEPT_LOGS = (SAMPLED, TOKENS, TEXT, RECORDS)
"""The logs that a live request may need to read back."""
LOG_SHARE = 0.75
"""How much of a log may lie after the oldest live request's start. The rest is for finishing in."""
AGE_SHARE = 0.9
QUEUE_SHARE = 0.9
STORE_ROUNDS = 3
MAX_EXEMPT = 2**14
BROKER_RESTART_TIMEOUT = 3.0
NOTICE_SECONDS = 3 * notices.INTERVAL

BUS_FULL = Failure(
    message="The message bus has no room for new requests. Try again.", status=503, code="bus_full"
)

STORE_SHARE = 0.75
"""The share of the Object Store for tiles. The rest is for what is too large for a message."""


class Admission:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.log_ends: dict[str, int] = {}
        """Each log's last position at the latest poll. Records share the dict, so it is never changed."""
        self.text_start = 0
        self.longest_life = math.inf
        self._full = False
        self._oldest: deque[tuple[float, dict[str, int]]] = deque(maxlen=1024)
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

    def check(self) -> None:
        if self.stuck or not self._bus.connected:
            raise ApiError(BROKER_AWAY)
        if self._full or len(self._bus.outbox) - min(self._exempt, MAX_EXEMPT) >= MAX_PENDING:
            raise ApiError(BUS_FULL)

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

    def hear(self, oldest: dict[str, int]) -> None:
        if oldest:
            self._oldest.append((time.monotonic(), oldest))

    async def poll_logs(self) -> None:
        """Look at how full the streams are. Raises BusError."""
        infos = await asyncio.gather(*(stream_info(self._bus, stream) for stream in (*KEPT_LOGS, *QUEUES)))
        logs = {log.name: info for log, info in zip(KEPT_LOGS, infos, strict=False)}
        self.log_ends = {name: info.state.last_seq for name, info in logs.items()}
        self.text_start = logs[TEXT.name].state.first_seq
        self.longest_life = AGE_SHARE * min(info.config.max_age or math.inf for info in logs.values())
        while self._oldest and self._oldest[0][0] < time.monotonic() - NOTICE_SECONDS:
            self._oldest.popleft()
        oldest = notices.least(positions for _, positions in self._oldest)
        self._full = any(
            share_of_limit(info, info.state.last_seq - oldest[name]) > LOG_SHARE
            for name, info in logs.items()
            if name in oldest
        ) or any(share_of_limit(info, info.state.messages) > QUEUE_SHARE for info in infos[len(logs) :])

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
