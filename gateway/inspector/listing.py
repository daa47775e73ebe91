"""One model's latest requests. The records are read again only when their log has changed."""

from tokenbus.gateway.inspector.prompts import preview_of, size_of
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.reads import find_prompts, stream_info
from tokenbus.infra.bus.streams import RECORDS
from tokenbus.infra.diagnostics.history import recent
from tokenbus.schemas.records import RequestRecord

COUNT = 30
PROMPT_TOKENS = 100_000
"""Once one call has read this much of prompts, the other previews wait for the next."""


class Listing:
    def __init__(self) -> None:
        self._extent: tuple[int, int] | None = None
        self._records: list[RequestRecord] = []
        self._previews: dict[str, str] = {}

    async def read(self, bus: Bus) -> list[dict[str, object]]:
        state = (await stream_info(bus, RECORDS)).state
        if (extent := (state.first_seq, state.last_seq)) != self._extent:
            self._records = [found.record for found in await recent([bus], COUNT)]
            self._extent = extent
        await self._read_previews(bus)
        return [_entry(record, self._previews.get(record.rid)) for record in self._records]

    async def _read_previews(self, bus: Bus) -> None:
        known, self._previews, tokens = self._previews, {}, 0
        for record in self._records:
            if record.rid in known:
                self._previews[record.rid] = known[record.rid]
            elif (
                tokens < PROMPT_TOKENS
                and record.accepted_time
                and (prompts := await find_prompts(bus, record.rid))
            ):
                self._previews[record.rid] = preview_of(prompts.request.prompts[0])
                tokens += size_of(prompts)


def state_of(record: RequestRecord) -> str:
    return "running" if record.outcome is None else record.outcome.kind


def _entry(record: RequestRecord, preview: str | None) -> dict[str, object]:
    outcome = record.outcome
    return {
        "id": record.response_id,
        "preview": preview or (outcome and outcome.failure and outcome.failure.message),
        "state": state_of(record),
        "received": record.received_time,
        "completion_tokens": outcome and outcome.completion_tokens,
        "latency": outcome and outcome.timeline and outcome.timeline.e2e_latency,
    }
