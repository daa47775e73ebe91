"""Whether the bus can take new work. A refusal costs what is already running nothing."""

import asyncio
import math
import time
from collections import deque

from tokenbus.gateway.errors import ApiError
from tokenbus.infra.bus import Bus, notices
from tokenbus.infra.bus.outbox import MAX_PENDING
from tokenbus.infra.bus.reads import share_of_limit, stream_info
from tokenbus.infra.bus.streams import QUEUES, RECORDS, SAMPLED, TEXT, TOKENS
from tokenbus.schemas.base import Failure

KEPT_LOGS = (SAMPLED, TOKENS, TEXT, RECORDS)
"""Those that a live request may need to read back."""
LOG_SHARE = 0.75
"""How much of a log may lie after the oldest live request's start. The rest is for finishing in."""
AGE_SHARE = 0.9
QUEUE_SHARE = 0.9
STORE_ROUNDS = 3
MAX_EXCUSED = 2**14
RESTART_PATIENCE = 3.0
NOTICE_SECONDS = 3 * notices.INTERVAL

BROKER_AWAY = Failure(
    message="The message bus does not answer. Try again.", status=503, code="bus_unavailable"
)
BUS_FULL = Failure(
    message="The message bus has no room for new requests. Try again.", status=503, code="bus_full"
)


class Admission:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self.log_ends: dict[str, int] = {}
        """As last seen. It is replaced, never changed."""
        self.text_start = 0
        self.longest_life = math.inf
        self._full = False
        self._oldest: deque[tuple[float, dict[str, int]]] = deque(maxlen=1024)
        self._unstored = self._excused = 0
        self._stuck_rounds = 0

    @property
    def stuck(self) -> bool:
        """Whether requests wait to be stored, and none has been for some seconds."""
        return self._stuck_rounds >= STORE_ROUNDS

    async def sit_out_restart(self) -> None:
        """A broker that was killed is usually back at once, and a client should not need to know."""
        deadline = time.monotonic() + RESTART_PATIENCE
        while not self._bus.connected and time.monotonic() < deadline:  # noqa: ASYNC110 (nats-py has no event)
            await asyncio.sleep(0.02)

    def check(self) -> None:
        if self.stuck or not self._bus.connected:
            raise ApiError(BROKER_AWAY)
        if self._full or len(self._bus.outbox) - min(self._excused, MAX_EXCUSED) >= MAX_PENDING:
            raise ApiError(BUS_FULL)

    def expect(self, stored: asyncio.Future[int]) -> None:
        self._unstored += 1
        stored.add_done_callback(self._settle)

    def excuse(self, stored: asyncio.Future[int]) -> None:
        """A label on its way is no sign of a slow broker: one batch may have thousands."""

        def settle(_: asyncio.Future[int]) -> None:
            self._excused -= 1

        self._excused += 1
        stored.add_done_callback(settle)

    def count_round(self) -> None:
        self._stuck_rounds += self._unstored > 0

    def hear(self, oldest: dict[str, int]) -> None:
        if oldest:
            self._oldest.append((time.monotonic(), oldest))

    async def survey(self) -> None:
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
