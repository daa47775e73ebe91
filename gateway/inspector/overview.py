"""One model's pipeline as the page shows it: the measured backlog, beside what the workers say."""

from tokenbus.infra.bus import Bus, BusError, Membership
from tokenbus.infra.diagnostics.backlog import Meter
from tokenbus.schemas.model import ModelCard


class Overview:
    def __init__(self, bus: Bus, roster: Membership) -> None:
        self._roster, self._meter = roster, Meter(bus, roster)

    async def read(self, card: ModelCard) -> dict[str, object]:
        """`load` is None while the broker is away."""
        try:
            load = await self._meter.measure()
        except BusError:
            load = None
        workers = self._roster.workers()
        engines = [worker.engine for worker in workers if worker.engine is not None]
        blocks = sum(engine.kv_blocks for engine in engines)
        return {
            "model": {
                "name": card.name,
                "chats": "generate" in card.tasks,
                "thinks": card.markers is not None,
            },
            "load": load,
            "open_requests": sum(one.tables.get("requests", 0) for one in workers if one.stage == "gateway"),
            "running": sum(engine.running for engine in engines),
            "kv_cache_usage": sum(engine.kv_blocks_used for engine in engines) / blocks if blocks else None,
        }
