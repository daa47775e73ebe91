import asyncio
import secrets

import pytest

from tests.support.servers import Broker, own_bus
from tokenbus.infra.bus.tenants import STREAM, SUBJECT, Directory, name_keys


@pytest.mark.parametrize(
    ("starts", "owners"),
    [
        ("ab ba", "ba"),
        ("a ba", "ba"),
        ("ab b", "b"),
        ("ab ac", "ac"),
        ("ab b a", "a"),
        ("ab c", "c"),
        ("a b", "a"),
        ("a b c", "a"),
        ("a b bc", "ac"),
        ("ab b c", "b"),
    ],
)
def test_a_key_keeps_its_name_and_only_a_sole_key_hands_it_on(starts, owners):
    """Each word is the keys of one start. `owners` says who first bore the names of the last start."""
    directory, first_bearers = Directory(b""), {}
    for keys in starts.split():
        directory = directory.with_keys("model", list(keys))
        for key in keys:
            first_bearers.setdefault(directory.tenants[key], key)
    assert "".join(first_bearers[directory.tenants[key]] for key in keys) == owners


def test_a_replaced_key_that_returns_is_a_stranger_and_another_models_key_replaces_none():
    directory = Directory(b"").with_keys("model", ["a"]).with_keys("model", ["b"]).with_keys("other", ["c"])
    assert len({*directory.with_keys("model", ["a", "b", "c"]).tenants.values()}) == 3


@pytest.mark.anyio
async def test_gateways_that_start_together_agree_and_another_broker_has_other_names(bus, broker):
    keys = [secrets.token_hex(8) for _ in range(3)]
    async with own_bus(broker) as other:
        names, again = await asyncio.gather(name_keys(bus, keys), name_keys(other, keys[::-1]))
    assert names == again and len({*names.values()}) == 3
    stored = (await bus.link.last_of(STREAM, SUBJECT)).data.decode()
    assert not any(key in stored for key in keys)
    with Broker('jetstream { store_dir: ".", max_file_store: 1GB }', jetstream=False) as elsewhere:
        async with own_bus(elsewhere.url) as other:
            assert {*names.values()}.isdisjoint((await name_keys(other, keys)).values())
