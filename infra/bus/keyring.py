"""Encrypts what must not outlast its use on the broker's disk. Erasing a key erases all that it has sealed.

That costs one secure delete, however many messages there are and whoever shares their files. Keys lie in the
state bucket, so that any worker can read a live request's messages, also after a crash. They hide nothing
from someone who can read the broker while they exist.
"""

import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from tokenbus.schemas.base import BaseBatchReq, BaseReq, Message
from tokenbus.schemas.codec import UNREADABLE, CodecError, decode, encode
from tokenbus.schemas.ids import PRIVATE, key_name_of, new_key_name
from tokenbus.schemas.outputs import BatchOutput, BatchStrOutput, Extras, Finish
from tokenbus.schemas.pooling import BatchEmbeddingOutput
from tokenbus.schemas.sealed import ERASED, WITHOUT_CONTENT, Sealed, outline_of
from tokenbus.schemas.validation import KEY

if TYPE_CHECKING:
    from tokenbus.infra.bus.link import Link

REQUEST_KEYS = "requests"
"""The group of the keys of private requests. Each partition's snapshots have a group too."""
KEY_BYTES, NONCE_BYTES = 32, 12
CACHE_SECONDS = 10.0
"""A key is then read again, so that no process can go on using one that has been erased."""

_ENDED = Finish(reason="abort", failure=ERASED)
_pack = msgspec.msgpack.Encoder().encode
_unpack_row = msgspec.msgpack.Decoder(tuple[list[int], Extras | None, str, str]).decode


class Key:
    """Without its secret, a key seals nothing and opens nothing."""

    def __init__(self, secret: bytes | None) -> None:
        self._cipher = AESGCM(secret) if secret and len(secret) == KEY_BYTES else None
        self.read_at = time.monotonic()

    def __bool__(self) -> bool:
        return self._cipher is not None

    def seal(self, data: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return b"" if self._cipher is None else nonce + self._cipher.encrypt(nonce, data, None)

    def open(self, sealed: bytes) -> bytes | None:
        if self._cipher is None or len(sealed) < NONCE_BYTES:
            return None
        try:
            return self._cipher.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], None)
        except InvalidTag:
            return None


class Keyring:
    def __init__(self, link: "Link") -> None:
        self._link = link
        self._stream = f"KV_{link.streams.state}"
        self._cache: OrderedDict[str, Key] = OrderedDict()

    async def make(self, group: str) -> tuple[str, Key]:
        """Store a new key, and return it with its name. It is tried once."""
        name, secret = new_key_name(), os.urandom(KEY_BYTES)
        await self._link.js.publish(self._subject(group, name), secret)
        key = Key(secret)
        if group == REQUEST_KEYS:
            self._cache[name] = key
        return name, key

    async def read(self, group: str, name: str) -> Key:
        if not KEY.fullmatch(name):
            return Key(None)
        stored = await self._link.retry(partial(self._link.last_of, self._stream, self._subject(group, name)))
        return Key(stored.data if stored else None)

    async def stored(self, group: str, after: int = 0) -> AsyncIterator[tuple[int, str]]:
        """The position and name of each key of a group, oldest first."""
        while found := await self._link.next_of(self._stream, self._subject(group, "*"), after):
            after = found.seq or after + 1
            yield after, (found.subject or "").rpartition(".")[2]

    async def erase(self, group: str, name: str) -> None:
        await self._link.erase_subject(self._stream, self._subject(group, name))
        self._cache.pop(name, None)

    async def seal(self, message: Message) -> Message:
        """The message as it is to be stored. That is itself, unless it is about a private request."""
        if isinstance(message, BaseBatchReq):
            keys = await self._keys_by_row(message)
            return _seal_rows(message, keys) if keys else message
        if not isinstance(message, BaseReq) or isinstance(message, WITHOUT_CONTENT):
            return message
        if (name := key_name_of(message.rid)) is None:
            return message
        data = (await self._request_keys([name]))[name].seal(encode(message))
        return Sealed(rid=message.rid, route=message.route, data=data, outline=outline_of(message))

    async def unseal(self, message: Message) -> Message | None:
        """Undo `seal`, as far as the keys are left. Raises CodecError."""
        if isinstance(message, BaseBatchReq):
            keys = await self._keys_by_row(message)
            return _open_rows(message, keys) if keys else message
        if not isinstance(message, Sealed):
            return message
        if (name := key_name_of(message.rid)) is None:
            raise CodecError("a sealed message about no private request")
        data = (await self._request_keys([name]))[name].open(message.data)
        return message.outline if data is None else decode(data)

    async def _keys_by_row(self, batch: BaseBatchReq) -> dict[int, Key]:
        if max(batch.rids, default="") < PRIVATE:  # Other ids are hexadecimal, so they sort before it.
            return {}
        names = {row: name for row, rid in enumerate(batch.rids) if (name := key_name_of(rid))}
        keys = await self._request_keys(set(names.values()))
        return {row: keys[name] for row, name in names.items()}

    async def _request_keys(self, names: Iterable[str]) -> dict[str, Key]:
        cache, horizon = self._cache, time.monotonic() - CACHE_SECONDS
        while cache and next(iter(cache.values())).read_at < horizon:
            cache.popitem(last=False)
        keys = {}
        for name in names:
            if (key := cache.get(name)) is None:
                key = cache.setdefault(name, await self.read(REQUEST_KEYS, name))
            keys[name] = key
        return keys

    def _subject(self, group: str, name: str) -> str:
        return f"$KV.{self._link.streams.state}.keys.{group}.{name}"


def _seal_rows(batch: BaseBatchReq, keys: dict[int, Key]) -> BaseBatchReq:
    """Each row keeps its place, its offset and whether it is the last. A last row keeps its stamps too."""
    columns: dict[str, Any] = {name: getattr(batch, name)[:] for name in batch.columns()}
    batch = type(batch)(**columns)
    for row, key in keys.items():
        if isinstance(batch, BatchEmbeddingOutput):
            batch.vectors[row] = key.seal(batch.vectors[row])
        elif isinstance(batch, BatchOutput):
            extras, text, reasoning = batch.extras[row], "", ""
            if isinstance(batch, BatchStrOutput):
                text, reasoning = batch.texts[row], batch.reasonings[row]
                batch.texts[row] = batch.reasonings[row] = ""
            sealed = key.seal(_pack((batch.token_ids[row], extras, text, reasoning)))
            batch.token_ids[row] = []
            end = Extras(finish=_ENDED, stamps=extras.stamps) if extras and extras.finish else Extras()
            batch.extras[row] = msgspec.structs.replace(end, sealed=sealed)
    return batch


def _open_rows(batch: BaseBatchReq, keys: dict[int, Key]) -> BaseBatchReq:
    """A row whose key has gone is dropped. A last row stays, so that each stage lets its sample go."""
    dropped = set()
    for row, key in keys.items():
        if isinstance(batch, BatchEmbeddingOutput):
            if (vectors := key.open(batch.vectors[row])) is None:
                dropped.add(row)
            else:
                batch.vectors[row] = vectors
        elif isinstance(batch, BatchOutput):
            extras = batch.extras[row] or Extras()
            if (data := key.open(extras.sealed)) is not None:
                try:
                    batch.token_ids[row], batch.extras[row], text, reasoning = _unpack_row(data)
                except UNREADABLE as error:
                    raise CodecError(str(error)) from error
                if isinstance(batch, BatchStrOutput):
                    batch.texts[row], batch.reasonings[row] = text, reasoning
            elif extras.finish is None:
                dropped.add(row)
            else:
                batch.extras[row] = Extras(finish=extras.finish, stamps=extras.stamps)
    return batch.select([row for row in range(len(batch)) if row not in dropped]) if dropped else batch
