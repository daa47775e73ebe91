"""One model's sessions and their turns, as tables on the bus.

Each tenant has its own names for sessions. Nothing watches the clock: a session that has timed out is erased
by whoever next looks at it or needs room for another, and at the latest when the broker's retention ends.
"""

import heapq
import secrets
import time
from collections.abc import Sequence

from msgspec.structs import replace

from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.limits import MAX_TURNS
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.reads import broker_offset, first_after, stream_info
from tokenbus.infra.bus.streams import ALL, ONGOING, SESSIONS, TURNS
from tokenbus.infra.bus.tables import Entries, Entry
from tokenbus.schemas.conversations import SessionRecord, TurnRecord
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.tenants import ADMIN, ANONYMOUS

Session = Entry[SessionRecord]

OPEN_SHARE = 0.5
"""This much of the table of turns goes to whoever comes first. The rest is divided among the tenants."""


class Sessions:
    """The sessions as one tenant sees them. `tenants` are those of all the server's API keys."""

    def __init__(self, bus: Bus, tenant: str = ANONYMOUS, tenants: Sequence[str] = ()) -> None:
        self._bus, self.tenant, self.tenants = bus, tenant, tenants

    async def count(self) -> int:
        """The number of the tenant's own sessions. Those that have timed out count until they are erased."""
        return await self._table(self.tenant).count()

    async def open(self, name: str, capacity: int, timeout: float | None) -> None:  # noqa: ASYNC109
        retention = (await stream_info(self._bus, SESSIONS)).config.max_age
        if timeout is not None and retention and timeout > retention:
            raise invalid("timeout", f"it exceeds the server's retention of {retention:.0f} seconds")
        record = SessionRecord(
            key=secrets.token_hex(12),
            capacity=capacity,
            timeout=timeout,
            used_time=await self._now(timeout),
            tenant=self.tenant,
        )
        table = self._table(self.tenant)
        if await self.find(name) or await table.put(label_key(name), record, replacing=0) is None:
            raise refusal(f"The session `{name}` is already open.", param="session_id", code="session_exists")

    async def find(self, name: str) -> Session | None:
        """The tenant's own session of this name, or else one that belongs to no key."""
        for owner in dict.fromkeys((self.tenant, ANONYMOUS)):
            if session := await self._of(owner, name):
                return session
        return None

    async def named(self, name: str, param: str) -> Session:
        """Like `find`, but the admin also reaches another key's session. Raises ApiError."""
        if session := await self.find(name):
            return session
        owners = self.tenants if self.tenant == ADMIN else ()
        found = [session for owner in owners if (session := await self._of(owner, name))]
        if not found:
            raise unknown_session(name, param)
        if len(found) > 1:
            raise invalid(param, f"{len(found)} API keys have a session `{name}`. Send the key whose it is")
        return found[0]

    async def close(self, session: Session) -> None:
        await self._table(session.value.tenant).clear(session.key)
        await self.turns_of(session).overwrite()

    async def sweep(self) -> None:
        async for session in self._table(self.tenant):
            await self._unless_expired(session)

    async def keep_to_share(self) -> None:
        """Once the table of turns fills up, erase the older turns of the tenant's largest sessions.

        A full table would discard its oldest turns, whoever's they are.
        """
        info = await stream_info(self._bus, TURNS)
        if (limit := info.config.max_bytes or 0) <= 0 or info.state.bytes < OPEN_SHARE * limit:
            return
        largest = []  # a heap of: minus the bytes of a session's turns, their number, and the session
        async for session in self._table(self.tenant):
            if count := await self.turns_of(session).count():
                largest.append((-count * _turn_bytes(session), count, session))
        heapq.heapify(largest)
        excess = -sum(size for size, _, _ in largest) - (1 - OPEN_SHARE) * limit / len(self.tenants)
        while excess > 0:
            _, count, session = heapq.heappop(largest)
            await self.turns_of(session).overwrite(keep=(kept := count // 2))
            excess -= (count - kept) * _turn_bytes(session)
            heapq.heappush(largest, (-kept * _turn_bytes(session), kept, session))

    async def renew(
        self, session: Session, request: str | None = None, turns: int = 0, longest: int = 0
    ) -> bool:
        """Count the session as used now, by a request with that many turns. False if it has been closed."""
        table = self._table(session.value.tenant)
        while (now := await table.get(session.key)) and now.value.key == session.value.key:
            record = replace(
                now.value,
                used_time=await self._now(now.value.timeout),
                request=request or now.value.request,
                turns=now.value.turns + turns,
                longest=max(now.value.longest, longest),
            )
            if await table.put(session.key, record, replacing=now.revision):
                if turns and record.turns > MAX_TURNS:
                    await self.turns_of(session).overwrite(keep=MAX_TURNS - turns)
                return True
        return False

    def turns_of(self, session: Session) -> Entries[TurnRecord]:
        """The session's turns, by the hash of their `meta_info.id`."""
        return Entries(self._bus, TURNS, TurnRecord, session.value.key)

    def _table(self, owner: str) -> Entries[SessionRecord]:
        return Entries(self._bus, SESSIONS, SessionRecord, owner or ALL)

    async def _of(self, owner: str, name: str) -> Session | None:
        session = await self._table(owner).get(label_key(name))
        return None if session is None else await self._unless_expired(session)

    async def _unless_expired(self, session: Session) -> Session | None:
        if not await self._has_expired(session.value):
            return session
        table = self._table(session.value.tenant)
        await table.erase(session)
        now = await table.get(session.key)  # It may have been renewed, or opened again, meanwhile.
        if now is None or now.value.key != session.value.key:
            await self.turns_of(session).overwrite()
        return now

    async def _has_expired(self, session: SessionRecord) -> bool:
        if session.timeout is None:
            return False
        if session.used_time > (horizon := await self._now(session.timeout) - session.timeout):
            return False
        if session.request is None or (record := await find_record(self._bus, session.request)) is None:
            return True
        if record.outcome is not None:
            return record.outcome.finished_time <= horizon
        is_archived = await first_after(self._bus, ONGOING, 0, record.rid) is not None
        return not is_archived and record.deadline + record.clock_offset <= horizon

    async def _now(self, idle_limit: float | None) -> float:
        """Gateways' clocks may differ, so a session that can time out goes by the broker's."""
        return time.time() + (0 if idle_limit is None else await broker_offset(self._bus))


def _turn_bytes(session: Session) -> int:
    """About what the session's longest turn takes in the table."""
    return 256 + 4 * session.value.longest


def unknown_session(name: str, param: str) -> ApiError:
    message = f"The session `{name}` does not exist. It was never opened, or was closed, or has timed out."
    return refusal(message, param=param, code="session_not_found")
