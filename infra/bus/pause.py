"""Whether generation is paused. The latest pause or continue lies under one key of the bucket."""

import time

from nats.js.errors import NotFoundError

from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.layout import PAUSE
from tokenbus.schemas.orders import PauseGenerationReqInput


async def standing_pause(bus: Bus) -> PauseGenerationReqInput | None:
    """It waits as long as the broker is away."""

    async def read() -> bytes | None:
        try:
            return (await bus.link.js.get_last_msg(bus.layout.stream(PAUSE), bus.layout.subject(PAUSE))).data
        except NotFoundError:
            return None

    payload = await bus.link.retry(read)
    order = await bus.link.unpack(payload, PAUSE.carries) if payload else None
    return order if isinstance(order, PauseGenerationReqInput) else None


def warning_of(pause: PauseGenerationReqInput) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(pause.time))
    return f"Generation is PAUSED ({pause.mode}, since {since}). Requests wait for POST /continue_generation."
