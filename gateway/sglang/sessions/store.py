"""One model's sessions: opening, finding, renewing and closing them.

Nothing watches the clock. A session that has timed out is erased by whoever next looks at it or needs its
place, and at the latest by the broker, when its retention ends.
"""

import secrets
import time

from msgspec.structs import replace

from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.limits import MAX_TURNS
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.reads import find_record, stream_info
from tokenbus.infra.bus.streams import SESSIONS, TURNS
from tokenbus.infra.bus.tables import Entries, Entry
from tokenbus.schemas.conversations import SessionRecord, TurnRecord
from tokenbus.schemas.ids import label_key

Session = Entry[SessionRecord]


class Sessions:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._table = Entries(bus, SESSIONS, SessionRecord)

    async def count(self) -> int:
        """Those that have timed out count until they are erased."""
        return (await stream_info(self._bus, SESSIONS)).state.messages

    async def open(self, name: str, capacity: int, timeout: float | None) -> None:  # noqa: ASYNC109
        retention = (await stream_info(self._bus, SESSIONS)).config.max_age
        if timeout is not None and retention and timeout > retention:
            raise invalid("timeout", f"it exceeds the server's retention of {retention:.0f} seconds")
        record = SessionRecord(
            key=secrets.token_hex(12), capacity=capacity, timeout=timeout, used_time=time.time()
        )
        if await self.find(name) or await self._table.put(label_key(name), record, replacing=0) is None:
            raise refusal(f"The session `{name}` is already open.", param="session_id", code="session_exists")

    async def find(self, name: str) -> Session | None:
        session = await self._table.get(label_key(name))
        return None if session is None else await self._unless_expired(session)

    async def named(self, name: str, param: str) -> Session:
        if (session := await self.find(name)) is None:
            raise unknown_session(name, param)
        return session

    async def close(self, session: Session) -> None:
        await self._table.clear(session.key)
        await self.turns_of(session).clear()

    async def sweep(self) -> None:
        async for session in self._table:
            await self._unless_expired(session)

    async def renew(self, session: Session, request: str | None = None, turns: int = 0) -> bool:
        """Count it as used now, by a request with that many turns. False if it has been closed."""
        while (now := await self._table.get(session.key)) and now.value.key == session.value.key:
            record = replace(
                now.value,
                used_time=time.time(),
                request=request or now.value.request,
                turns=now.value.turns + turns,
            )
            if await self._table.put(session.key, record, replacing=now.revision):
                if turns and record.turns > MAX_TURNS:
                    await self.turns_of(session).clear(keep=MAX_TURNS - turns)
                return True
        return False

    def turns_of(self, session: Session) -> Entries[TurnRecord]:
        """By the hash of their `meta_info.id`."""
        return Entries(self._bus, TURNS, TurnRecord, session.value.key)

    async def _unless_expired(self, session: Session) -> Session | None:
        if not await self._has_expired(session.value):
            return session
        await self._table.erase(session)
        now = await self._table.get(session.key)  # It may have been renewed, or opened again, meanwhile.
        if now is None or now.value.key != session.value.key:
            await self.turns_of(session).clear()
        return now

    async def _has_expired(self, session: SessionRecord) -> bool:
        if session.timeout is None or session.used_time > (horizon := time.time() - session.timeout):
            return False
        if session.request is None or (record := await find_record(self._bus, session.request)) is None:
            return True
        return (record.outcome.finished_time if record.outcome else record.deadline) <= horizon


def unknown_session(name: str, param: str) -> ApiError:
    message = f"The session `{name}` does not exist. It was never opened, or was closed, or has timed out."
    return refusal(message, param=param, code="session_not_found")
