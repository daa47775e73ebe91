"""How much room files may take, how long they stay, and the sweep that erases what is due.

Room is divided as in `admission`: the first two thirds go to whoever comes, and beyond that a key is refused
once it holds more than an equal share of the last third. Every gateway sweeps, and two at once do no harm.
"""

import time

from tokenbus.gateway.api.batches.protocol import MAX_SECONDS, ExpiresAfter
from tokenbus.gateway.dispatch.admission import LOG_SHARE, OPEN_SHARE
from tokenbus.infra.bus.files import FileGoneError, FileStore, StoreFullError, unfinished_batches
from tokenbus.infra.bus.streams import BATCHES, FILES, MAX_AGE, RESULTS
from tokenbus.infra.settings import Settings
from tokenbus.schemas.base import Failure
from tokenbus.schemas.batches import BatchRecord, FileRecord, Listed

ORPHAN_SWEEPS = 60
"""Contents without a record are erased once they have not grown for this many sweeps."""

STORE_FULL = Failure(
    message="The server has no room for more files. Delete some, or have its --retention-bytes raised.",
    status=413,
    code="storage_full",
)


async def check_room(store: FileStore, tenant: str, keys: int, *, unlisted: int = 0, coming: int = 0) -> None:
    """Raises StoreFullError. `unlisted` bytes are stored but in no record yet, and `coming` are to follow."""
    info = await store.info(FILES)
    limit, used = info.config.max_bytes or 0, info.state.bytes + coming
    if 0 < limit < used:
        raise StoreFullError
    if keys > 1 and 0 < OPEN_SHARE * limit < used:
        own = unlisted + coming + sum(one.size for one in await store.records() if one.tenant == tenant)
        if own > (1 - OPEN_SHARE) * limit / keys:
            raise StoreFullError


async def check_room_for_record(store: FileStore, tenant: str, keys: int) -> None:
    """Raises StoreFullError. The rest of the table is for the batches that are running to finish in."""
    info = await store.info(BATCHES)
    limit, used = LOG_SHARE * (info.config.max_bytes or 0), info.state.bytes
    if 0 < limit < used:
        raise StoreFullError
    if keys > 1 and 0 < OPEN_SHARE * limit < used:
        own = sum(one.tenant == tenant for one in await store.records()) * used / info.state.messages
        if own > (1 - OPEN_SHARE) * limit / keys:
            raise StoreFullError


async def keep_seconds(store: FileStore, settings: Settings, asked: ExpiresAfter | None = None) -> int:
    """A retention that the operator has chosen limits files too. The default one is too short for a batch."""
    age = (await store.info(RESULTS)).config.max_age
    chosen = settings.retention_seconds or (age if age != MAX_AGE else None)
    return min(asked.seconds if asked else MAX_SECONDS, int(chosen or MAX_SECONDS))


class Sweeper:
    def __init__(self, store: FileStore, settings: Settings) -> None:
        self._store, self._settings = store, settings
        self._orphans: dict[str, tuple[int, int]] = {}
        """For contents without a record: their number of messages, and for how many sweeps that has stood."""

    async def sweep(self) -> None:
        store, records = self._store, await self._store.records()
        keyed, contents = await store.contents()
        in_use = {
            name
            for batch in unfinished_batches(records)
            for name in (batch.input_file, batch.output_file, batch.error_file)
        }
        longest = await keep_seconds(store, self._settings) if records else 0
        for record in records:
            is_keyless = isinstance(record, FileRecord) and record.id not in keyed
            if (_is_due(record, longest) and record.id not in in_use) or (
                is_keyless and await self._has_lost_its_key(record.id)
            ):
                await store.erase(record.id)
        before, self._orphans = self._orphans, {}
        for name in contents.keys() - in_use - {record.id for record in records}:
            messages, sweeps = before.get(name, (0, 0))
            self._orphans[name] = contents[name], sweeps + 1 if messages == contents[name] else 0
            if self._orphans[name][1] >= ORPHAN_SWEEPS and await store.get(name) is None:
                await store.erase(name)

    async def _has_lost_its_key(self, name: str) -> bool:
        """Its erasure was cut short, or a purge came while it was being written."""
        try:
            return not await self._store.key(name)
        except FileGoneError:
            return True


def _is_due(record: Listed, longest: int) -> bool:
    since = record.ended_at if isinstance(record, BatchRecord) else record.created_at
    return since is not None and time.time() > since + min(record.keep_seconds, longest)
