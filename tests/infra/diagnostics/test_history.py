"""Reading one request back from logs that a test has written."""

import pytest
from msgspec.structs import replace

from tests.support.messages import request_record, rows
from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.infra.diagnostics.history import find, gather, outputs, recent
from tokenbus.infra.diagnostics.history import scan as scanning
from tokenbus.schemas.ids import new_request_id, sample_id
from tokenbus.schemas.outputs import BatchStrOutput, BatchTokenIDOutput, Extras, Finish

pytestmark = pytest.mark.anyio


async def accepted(bus, received_time=1.0):
    ends = {log.name: await bus.end_of(log) for log in (SAMPLED, TOKENS, TEXT)}
    record = request_record(received_time=received_time, log_ends=ends)
    await bus.send(record)
    return record


def text(rids, offset=0, texts=("a",), last=False):
    count = len(rids)
    columns = {"texts": [*texts] * (count // len(texts)), "reasonings": [""] * count}
    batch = rows(rids, offset, kind=BatchStrOutput, reasoning_tokens=[0] * count, **columns)
    return replace(batch, extras=[Extras(finish=Finish(reason="length"))] * count) if last else batch


async def test_it_cuts_out_other_rows_reads_objects_and_stops_at_the_finish(bus, monkeypatch):
    other = sample_id(new_request_id(), 0)
    await bus.send(text([other]))
    record = await accepted(bus)
    own, huge = sample_id(record.rid, 0), "x" * 2_000_000
    await bus.send(text([other, own], texts=[record.rid, "a"]))
    await bus.send(text([other], 1, [huge]))
    await bus.send(text([own], 1, [huge]))
    await bus.send(text([other], 2))
    end = await bus.send(text([own, other], 2, last=True))
    await bus.send(text([own], 2, last=True))

    decoded, part_about = [], scanning.part_about
    monkeypatch.setattr(scanning, "part_about", lambda one, ids: decoded.append(one) or part_about(one, ids))
    entries = (await gather(bus, record)).logs["text"]
    assert [(entry.message.rids, entry.message.texts) for entry in entries] == [
        ([own], [part]) for part in ("a", huge, "a")
    ]
    assert (entries[-1].position, len(decoded)) == (end, 3)


async def test_a_log_that_lost_only_what_came_before_has_discarded_nothing(bus):
    record = await accepted(bus)
    own, stream = sample_id(record.rid, 0), bus.streams.stream(TOKENS)
    await bus.send(rows([sample_id(new_request_id(), 0)], kind=BatchTokenIDOutput, reasoning_tokens=[0]))
    places = [
        await bus.send(rows([own], at, kind=BatchTokenIDOutput, reasoning_tokens=[0])) for at in range(2)
    ]
    await bus.link.js.purge_stream(stream, places[0])
    history = await gather(bus, record)
    assert (history.discarded, outputs(history.logs["tokens"])[own].token_ids) == ([], [7, 7])
    await bus.link.js.purge_stream(stream, places[1])
    assert (await gather(bus, record)).discarded == ["tokens"]
    await bus.link.js.purge_stream(stream)
    assert (await gather(bus, record)).discarded == ["tokens"]


async def test_a_request_is_found_by_any_form_of_its_id_and_listed_once(bus):
    assert await recent([bus], 2) == []
    records = [await accepted(bus, float(time)) for time in range(3)]
    await bus.send(latest := replace(records[2], seed=1))
    rid = latest.rid
    for name in (rid, f"msg_{rid}", f"chatcmpl-{rid}", f"gen-{rid}_12", sample_id(rid, 3)):
        assert [found.record for found in await find([bus], name)] == [latest]
    for name in ("", "*", ">", "a.b", rid[:-1], "\udcff", "x" * 10_000):
        assert await find([bus], name) == []
    assert [found.record for found in await recent([bus], 2)] == [latest, records[1]]
