import pytest

from tokenbus.infra.bus.reads import find_labelled
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord

pytestmark = pytest.mark.anyio


async def test_a_label_leads_to_every_request_that_has_it_and_to_no_other(bus):
    for rid, label in [("a", "job.*"), ("b", "job.1"), ("c", "job.*"), ("d", "x" * 9000)]:
        await bus.send(LabelRecord(rid=rid, route="route", key=label_key(label)))
    assert [one.rid for one in await find_labelled(bus, "job.*")] == ["a", "c"]
    assert [one.rid for one in await find_labelled(bus, "x" * 9000)] == ["d"]
    assert await find_labelled(bus, ">") == []
