"""Gives each API key its tenant: a name on which all gateways of a broker agree, whatever their models.

The broker keeps the names under salted, slow hashes of the keys. A key keeps its name when others are added,
removed or reordered. When a model's only key is replaced by a new one, that takes over the name, and with it
the stored responses and sessions.
"""

import asyncio
import hashlib
import secrets
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import msgspec
from nats.js import api
from nats.js.errors import NotFoundError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.link import TRANSIENT
from tokenbus.infra.bus.streams import ADAPTERS, MIB
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.codec import UNREADABLE

STREAM, SUBJECT = "tokenbus_tenants", "tokenbus.tenants"
MAX_FORMER_KEYS = 4096
SETTLE_SECONDS = 0.2
"""A NATS 2.9 cluster may accept two writes that race. After this long, both writers read the later one."""

Tenant = Annotated[str, msgspec.Meta(pattern=r"\Akey-[0-9a-f]{12}\Z")]


class Directory(msgspec.Struct, frozen=True):
    salt: bytes
    tenants: dict[str, Tenant] = {}
    """By the key's hash. No two keys have one name."""
    sole: dict[str, Tenant] = {}
    """By model, where the gateway that started last had a single key."""

    def hashes_of(self, keys: Sequence[str]) -> list[str]:
        return [hashlib.scrypt(key.encode(), salt=self.salt, n=2**12, r=8, p=1).hex()[:32] for key in keys]

    def with_keys(self, model: str, hashes: list[str]) -> "Directory":
        former = {key: name for key, name in self.tenants.items() if key not in hashes}
        present = {key: self.tenants.get(key) or f"key-{secrets.token_hex(6)}" for key in hashes}
        sole = dict(self.sole)
        replaced = sole.pop(model, None)
        if len(hashes) == 1:
            if replaced and hashes[0] not in self.tenants:
                present[hashes[0]] = replaced
                former = {key: name for key, name in former.items() if name != replaced}
            sole[model] = present[hashes[0]]
        return Directory(self.salt, dict([*former.items()][-MAX_FORMER_KEYS:]) | present, sole)


async def name_keys(bus: Bus, keys: Sequence[str]) -> dict[str, str]:
    """Each key's tenant. Raises StartupError."""
    if not keys:
        return {}
    await _declare(bus)
    while True:
        old, revision = await bus.link.retry(partial(_read, bus))
        hashes = await asyncio.to_thread(old.hashes_of, keys)
        if (new := old.with_keys(bus.streams.model, hashes)) == old:
            return {key: old.tenants[hashed] for key, hashed in zip(keys, hashes, strict=True)}
        await bus.link.retry(partial(bus.link.replace_last, SUBJECT, msgspec.json.encode(new), revision))
        await asyncio.sleep(SETTLE_SECONDS)


async def _read(bus: Bus) -> tuple[Directory, int]:
    if (stored := await bus.link.last_of(STREAM, SUBJECT)) is None:
        return Directory(secrets.token_bytes(16)), 0
    try:
        return msgspec.json.decode(stored.data or b"", type=Directory), stored.seq or 0
    except UNREADABLE as error:
        bus.link.count_garbage(error)
        return Directory(secrets.token_bytes(16)), stored.seq or 0


async def _declare(bus: Bus) -> None:
    """The stream has as many replicas as the model's state bucket."""
    js = bus.link.js

    async def exists() -> bool:
        try:
            await js.stream_info(STREAM)
        except NotFoundError:
            return False
        return True

    if await bus.link.retry(exists):
        return
    state = await bus.link.retry(partial(js.stream_info, bus.streams.stream(ADAPTERS)))
    config = api.StreamConfig(
        name=STREAM,
        subjects=[SUBJECT],
        max_bytes=MIB,
        max_msgs_per_subject=1,
        num_replicas=state.config.num_replicas,
    )
    try:
        await js.add_stream(config)
    except TRANSIENT as error:
        if not await bus.link.retry(exists):  # Another gateway may have been quicker.
            raise StartupError(
                f"The NATS server cannot create the stream {STREAM} ({error}). "
                "Check its permissions and storage limits."
            ) from None
