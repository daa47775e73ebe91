"""Takes a file from a multipart form into the store, a piece at a time."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header
from starlette.requests import ClientDisconnect, Request

from tokenbus.gateway.api.batches.housekeeping import check_room, check_room_for_record, keep_seconds
from tokenbus.gateway.api.batches.protocol import FileForm
from tokenbus.gateway.errors import invalid, missing, refusal
from tokenbus.gateway.http.auth import all_tenants, tenant_of
from tokenbus.gateway.http.json_body import Json, parse
from tokenbus.gateway.limits import MAX_NAME_LENGTH, MAX_UPLOAD_SECONDS
from tokenbus.infra.bus import BusError
from tokenbus.infra.bus.files import PIECE_BYTES, FileStore
from tokenbus.infra.settings import Settings
from tokenbus.schemas.batches import FILE_PREFIX, FileRecord, new_id

MAX_FIELDS = 16
CHECK_PIECES = 8
"""Room is checked again after this many pieces."""


async def receive_file(http: Request, store: FileStore, settings: Settings) -> FileRecord:
    """Raises ApiError or StoreFullError, and then leaves nothing behind."""
    name, tenant, keys = new_id(FILE_PREFIX), tenant_of(http), len(all_tenants(http))
    form, size, end = _Form(http), 0, 0
    await check_room_for_record(store, tenant, keys)
    await check_room(store, tenant, keys, coming=int(http.headers.get("content-length", 0)))
    try:
        key = await store.create_key(name)
        async for piece in form.pieces():
            end, size = await store.append(name, key, piece), size + len(piece)
            if size % (CHECK_PIECES * PIECE_BYTES) == 0:
                await check_room(store, tenant, keys, unlisted=size)
        if form.filename is None:
            raise missing("file")
        record = FileRecord(
            id=name,
            tenant=tenant,
            created_at=int(time.time()),
            keep_seconds=await keep_seconds(store, settings, form.fields().expires_after),
            size=size,
            filename=form.filename,
            purpose="batch",
            end=end,
        )
        await store.key(name)  # A purge may have taken its start.
        await store.put(record)
    except Exception:
        with suppress(BusError):  # The sweep then finds it.
            await store.erase(name)
        raise
    return record


class _Form:
    def __init__(self, http: Request) -> None:
        kind, options = parse_options_header(http.headers.get("content-type", ""))
        if kind != "multipart/form-data" or not options.get("boundary"):
            raise refusal("Send the file in a multipart form, as `curl -F purpose=batch -F file=@FILE` does.")
        self._http, self._boundary = http, options["boundary"]
        self._texts: dict[str, bytes] = {}
        self.filename: str | None = None

    async def pieces(self) -> AsyncIterator[bytes]:
        """The file's contents. Each piece but the last has PIECE_BYTES, and must come within the time-out."""
        held, field, clock = bytearray(), "", asyncio.get_running_loop().time
        body, deadline = self._http.stream(), clock() + MAX_UPLOAD_SECONDS
        try:
            parser = PushMultipartParser(self._boundary, max_segment_count=MAX_FIELDS)
            while not parser.closed:
                async with asyncio.timeout_at(deadline):
                    chunk = await anext(body, b"")
                for event in parser.parse(chunk):
                    if isinstance(event, MultipartSegment):
                        field = self._begin(event)
                    elif event and field == "file":
                        held += event
                    elif event:
                        self._texts[field] = (self._texts[field] + event)[:MAX_NAME_LENGTH]
                while len(held) >= PIECE_BYTES:
                    yield bytes(held[:PIECE_BYTES])
                    del held[:PIECE_BYTES]
                    deadline = clock() + MAX_UPLOAD_SECONDS
        except ClientDisconnect:
            raise refusal("The request body was cut short.") from None
        except TimeoutError:
            raise refusal(f"The upload stalled for {MAX_UPLOAD_SECONDS} s.", status=408) from None
        except MultipartError as error:
            raise refusal(f"The request body is not a valid multipart form: {error}.") from None
        if held:
            yield bytes(held)

    def fields(self) -> FileForm:
        """A form spells `expires_after.seconds` as `expires_after[seconds]`, and has only text."""
        texts = {name: value.decode(errors="replace") for name, value in self._texts.items()}
        expiry: Json = {
            name: int(text) if text.isascii() and text.isdigit() else text
            for name in ("anchor", "seconds")
            if (text := texts.get(f"expires_after[{name}]")) is not None
        }
        return parse(texts | ({"expires_after": expiry} if expiry else {}), FileForm)

    def _begin(self, segment: MultipartSegment) -> str:
        field: str = segment.name or ""
        if field != "file":
            self._texts[field] = b""
        elif self.filename is not None:
            raise invalid("file", "a form may have only one")
        else:
            self.filename = (segment.filename or "upload")[:MAX_NAME_LENGTH]
            if "purpose" in self._texts:  # Clients send it first, and need not upload for nothing.
                parse({"purpose": self._texts["purpose"].decode(errors="replace")}, FileForm)
        return field
