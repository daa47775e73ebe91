"""Counts, in the broker, how often a request was begun and not seen through. A crash cannot lose it."""

import hashlib

from nats.js.errors import KeyNotFoundError

from tokenbus.infra.bus.link import Link


class CrashCounter:
    def __init__(self, link: Link, rid: str) -> None:
        self._link = link
        self._bucket = link.streams.state
        self._key = f"trials.{hashlib.sha256(rid.encode()).hexdigest()[:24]}"

    async def begin(self) -> int:
        """Note one more, and return how many were begun before it."""

        async def get() -> int:
            bucket = await self._link.js.key_value(self._bucket)
            try:
                return int((await bucket.get(self._key)).value or 0)
            except KeyNotFoundError:
                return 0
            except ValueError as error:
                self._link.count_garbage(error)
                return 0

        async def put() -> None:
            await (await self._link.js.key_value(self._bucket)).put(self._key, b"%d" % (before + 1))

        before = await self._link.retry(get)
        await self._link.retry(put)
        return before

    async def clear(self) -> None:
        # Deleting a key would leave a marker behind for good.
        subject = f"$KV.{self._bucket}.{self._key}"
        await self._link.retry(lambda: self._link.js.purge_stream(f"KV_{self._bucket}", subject=subject))
