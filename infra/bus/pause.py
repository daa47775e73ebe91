"""Whether generation is paused. The latest pause or continue lies under one key of the bucket."""

import time

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.streams import PAUSE
from tokenbus.schemas.orders import PauseGenerationReqInput


async def standing_pause(bus: Bus) -> PauseGenerationReqInput | None:
    """It waits as long as the broker is away."""
    stream, subject = bus.layout.stream(PAUSE), bus.layout.subject(PAUSE)
    stored = await bus.link.retry(lambda: bus.link.last_of(stream, subject))
    order = await bus.link.unpack(stored.data, PAUSE.carries) if stored and stored.data else None
    return order if isinstance(order, PauseGenerationReqInput) else None


def warning_of(pause: PauseGenerationReqInput) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(pause.time))
    return f"Generation is PAUSED ({pause.mode}, since {since}). Requests wait for POST /continue_generation."
