import pytest
from msgspec.structs import replace

from tests.support.archive import private_id, text_rows
from tests.support.messages import request_record
from tokenbus.infra.bus import TEXT
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.reads import first_after, latest, message_at
from tokenbus.infra.bus.streams import RECORDS
from tokenbus.schemas.ids import key_name_of, new_request_id
from tokenbus.schemas.sealed import ERASED

pytestmark = pytest.mark.anyio


async def test_without_its_key_a_request_has_only_its_end_and_its_outline_and_its_neighbours_have_all(bus):
    gone, other, ordinary = await private_id(bus), await private_id(bus), new_request_id()
    texts = {gone: "first secret", other: "second secret", ordinary: "in the clear"}
    batches = text_rows(0, texts), text_rows(1, texts, last=True)
    record = replace(request_record(view={"stop": "third secret"}, prompt_tokens=9), rid=gone)
    for message in (*batches, record):
        await bus.send(message)
    stored = (await first_after(bus, TEXT, 0)).payload + (await first_after(bus, RECORDS, 0)).payload
    assert b"secret" not in stored.replace(b"\xa6secret", b"") and b"in the clear" in stored
    assert (await message_at(bus, TEXT, 1), await message_at(bus, TEXT, 2)) == batches
    assert await latest(bus, RECORDS, gone) == record

    await bus.link.keyring.erase(REQUEST_KEYS, key_name_of(gone))
    assert await message_at(bus, TEXT, 1) == batches[0].select([1, 2])
    last = await message_at(bus, TEXT, 2)
    assert last.select([1, 2]) == batches[1].select([1, 2])
    assert (last.texts[0], last.token_ids[0], last.extras[0].finish.failure) == ("", [], ERASED)
    outline = await latest(bus, RECORDS, gone)
    assert (outline.erased, outline.view, outline.prompt_tokens) == (True, {}, 9)

    await bus.send(text_rows(2, {gone: "written late"}))
    assert b"late" not in (await first_after(bus, TEXT, 2)).payload
    assert bus.counters["garbage"] == 0
