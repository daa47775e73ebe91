"""Requests and rows for tests of the archive, with no stage running."""

import secrets

from msgspec.structs import replace

from tests.support.messages import ROUTE, request_record
from tokenbus.infra.bus.archive import find_shelved, shelve, transcripts
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.reads import stream_info
from tokenbus.infra.bus.streams import ONGOING
from tokenbus.schemas.archive import ArchiveEntry
from tokenbus.schemas.ids import new_private_id, sample_id
from tokenbus.schemas.outputs import BatchStrOutput, Extras, Finish


async def private_id(bus):
    name, _ = await bus.link.keyring.make(REQUEST_KEYS)
    return new_private_id(name)


async def entered(bus, *, private=False, **fields):
    """The record of a background request that is in the archiver's care."""
    record = request_record(**{"lifetime": "background"} | fields)
    if private:
        record = replace(record, rid=await private_id(bus))
    await shelve(bus, ONGOING, ArchiveEntry(rid=record.rid, route=ROUTE, record=record, verdict=None))
    return record


def text_rows(offset, texts, *, last=False):
    """One token for each request id in `texts`."""
    batch, extras = BatchStrOutput(), Extras(finish=Finish(reason="stop")) if last else None
    for rid, text in texts.items():
        batch.append(sample_id(rid, 0), ROUTE, 1, offset, [7], extras, text=text)
    return batch


async def archived_text(bus, rid):
    """With repeated rows dropped, as a reader does."""
    texts = []
    async for transcript in transcripts(bus, await find_shelved(bus, rid)):
        for row in transcript.rows:
            assert row.offset <= len(texts)
            texts[row.offset : row.offset + 1] = [row.text]
    return "".join(texts)


async def messages_in(bus, *streams):
    return sum([(await stream_info(bus, stream)).state.messages for stream in streams])


async def limit(bus, stream, **limits):
    await bus.link.js.update_stream((await stream_info(bus, stream)).config.evolve(**limits))


def planted():
    return f"zq{secrets.token_hex(6)}"
