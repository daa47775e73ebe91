"""What a model keeps in its state bucket across restarts: adapters, updated weights, and any pause."""

import time
from collections.abc import Callable

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.streams import ADAPTERS, PAUSE, WEIGHTS_IN_FORCE
from tokenbus.schemas.adapters import Adapter, AdapterSet
from tokenbus.schemas.codec import encode
from tokenbus.schemas.orders import PauseGenerationReqInput
from tokenbus.schemas.weights import WeightsInForce, WeightUpdate


async def read_adapters(bus: Bus) -> tuple[AdapterSet, int]:
    """The set and its revision. Call this and `change_adapters` through `link.retry` or `fail_fast`."""
    stored = await bus.link.last_of(bus.streams.stream(ADAPTERS), bus.streams.subject(ADAPTERS))
    if stored is None:
        return AdapterSet(), 0
    found = await bus.link.unpack(stored.data or b"", ADAPTERS.carries)
    return found if isinstance(found, AdapterSet) else AdapterSet(), stored.seq or 0


async def change_adapters(bus: Bus, change: Callable[[AdapterSet], AdapterSet]) -> tuple[AdapterSet, int]:
    """Store `change(old)`. It is called again whenever someone else has written meanwhile."""
    while True:
        old, revision = await read_adapters(bus)
        if (new := change(old)) == old:
            return old, revision
        if stored := await bus.link.replace_last(bus.streams.subject(ADAPTERS), encode(new), revision):
            return new, stored


def with_named(named: list[Adapter], old: AdapterSet) -> AdapterSet:
    """The set once an executor with these --lora-modules has joined. Paths may differ between machines."""
    if {(one.name, one.digest) for one in named} == {(one.name, one.digest) for one in old.named}:
        return old
    names = {one.name for one in named}
    live = [one for one in old.adapters if one not in old.named and one.name not in names]
    return AdapterSet(adapters=[*named, *live], named=named)


def restore_named(old: AdapterSet) -> AdapterSet:
    """A server that starts has all of its --lora-modules, though some may have been unloaded before."""
    missing = [one for one in old.named if old.get(one.name) is None]
    return AdapterSet(adapters=[*missing, *old.adapters], named=old.named)


async def read_update(bus: Bus) -> tuple[WeightUpdate | None, int]:
    """The update in force and its revision. Call this and `replace_update` as `read_adapters` is called."""
    stored = await bus.link.last_of(
        bus.streams.stream(WEIGHTS_IN_FORCE), bus.streams.subject(WEIGHTS_IN_FORCE)
    )
    if stored is None:
        return None, 0
    found = await bus.link.unpack(stored.data or b"", WEIGHTS_IN_FORCE.carries)
    return found.update if isinstance(found, WeightsInForce) else None, stored.seq or 0


async def replace_update(bus: Bus, update: WeightUpdate | None, revision: int) -> bool:
    """False if someone else has written since that revision."""
    payload = encode(WeightsInForce(update=update))
    return bool(await bus.link.replace_last(bus.streams.subject(WEIGHTS_IN_FORCE), payload, revision))


async def read_pause(bus: Bus) -> PauseGenerationReqInput | None:
    """The pause in force, if any. Waits as long as the broker is away."""
    stream, subject = bus.streams.stream(PAUSE), bus.streams.subject(PAUSE)
    stored = await bus.link.retry(lambda: bus.link.last_of(stream, subject))
    order = await bus.link.unpack(stored.data, PAUSE.carries) if stored and stored.data else None
    return order if isinstance(order, PauseGenerationReqInput) else None


def pause_warning(pause: PauseGenerationReqInput) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(pause.time))
    return f"Generation is PAUSED ({pause.mode}, since {since}). Requests wait for POST /continue_generation."
