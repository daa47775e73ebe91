import pytest

from tokenbus.infra.bus.streams import TURNS
from tokenbus.infra.bus.tables import Entries
from tokenbus.schemas.conversations import TurnRecord

pytestmark = pytest.mark.anyio


def turn(*ids):
    return TurnRecord(rid="rid", route="route", parent=None, input_ids=list(ids))


async def contents(entries):
    return [(entry.key, entry.value.input_ids) async for entry in entries]


async def test_a_write_or_an_erasure_that_was_overtaken_does_nothing(bus):
    entries = Entries(bus, TURNS, TurnRecord)
    first = await entries.put("a", turn(1), replacing=0)
    stale = await entries.get("a")
    assert await entries.put("a", turn(2), replacing=0) is None
    second = await entries.put("a", turn(3), replacing=first)
    assert await entries.put("a", turn(4), replacing=first) is None
    await entries.erase(stale)
    assert await contents(entries) == [("a", [3])]

    await entries.erase(await entries.get("a"))
    assert await entries.put("a", turn(5), replacing=second) is None
    assert await entries.get("a") is None
    assert await entries.put("a", turn(6), replacing=0)


async def test_a_group_is_cleared_alone_and_leaves_nothing(bus):
    mine, other = (Entries(bus, TURNS, TurnRecord, group) for group in ("mine", "other"))
    for number, key in enumerate("abca"):
        await mine.put(key, turn(number))
        await other.put(key, turn(number))
    await mine.overwrite(keep=2)
    assert await contents(mine) == [("c", [2]), ("a", [3])]
    await mine.overwrite()
    assert (await contents(mine), await contents(other)) == ([], [("b", [1]), ("c", [2]), ("a", [3])])
    assert (await bus.link.js.stream_info(bus.streams.stream(TURNS))).state.messages == 3


async def test_an_entry_may_exceed_the_payload_limit(bus):
    entries, large = Entries(bus, TURNS, TurnRecord), turn(*range(2**19))
    await entries.put("a", large)
    assert (await entries.get("a")).value == large
