"""An executor's part in routing: it offers a job that it has pulled to the executor whose cache saves most.

That one accepts if the prefill saved outweighs its greater load. Otherwise, or if it is silent, the job runs
where it was pulled. So no job ever waits for a particular executor while its holder has room for it.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from tokenbus.infra.bus import Bus, Delivery
from tokenbus.infra.bus.handover import ANYONE, OFFER_TIMEOUT, Handover
from tokenbus.infra.bus.queue import PULL_EXPIRY
from tokenbus.schemas.control import JobOffer
from tokenbus.schemas.pooling import AnyJob
from tokenbus.schemas.requests import MIN_SAVING, TokenizedGenerateReqInput
from tokenbus.stages.executor.io.commands import Source, expected_tokens, source_of

SAMPLE_COST = 8
"""The tokens of prefill that it is worth to run beside one sample fewer."""


class Load(NamedTuple):
    """An executor's, for a job of a given source and size."""

    samples: int
    room: int
    """How many more samples could start now."""
    reach: int
    """How many more routed samples it may hold, including those that would wait."""


class JobRouting:
    def __init__(self, bus: Bus, name: str, load: Callable[[Source, int], Load]) -> None:
        """`load` also takes the expected tokens of one sample."""
        self.handover = Handover(bus.link, name)
        self._name, self._load = name, load
        self._promised: dict[str, tuple[float, int]] = {}
        """For each job that was accepted and has yet to arrive: until when it may, and its samples."""
        self._overbooked_until = 0.0
        """Until when a pull may be open for room that is gone, as when a routed job has taken it."""

    async def pass_on(self, delivery: Delivery, *, expected_room: bool) -> bool:
        """Whether another executor has taken the job. A redelivery stays: a stream may be waiting for it."""
        job = delivery.message
        if delivery.count > 1 or not isinstance(job, TokenizedGenerateReqInput):
            return False
        if job.destination:
            savings = job.destination.savings
            best = max(filter(self.handover.answers, savings), key=savings.__getitem__, default=self._name)
            saving = savings.get(best, 0) - savings.get(self._name, 0)
            if saving >= MIN_SAVING and await self.handover.give(best, self._offer(job, saving), delivery):
                return True
        if expected_room and time.monotonic() < self._overbooked_until:
            offer = self._offer(job, None)
            return not offer.has_room and await self.handover.give(ANYONE, offer, delivery)
        return False

    async def has_room_elsewhere(self, job: AnyJob) -> bool:
        """Whether another executor could start a job that is held here, and has no room here."""
        offer = self._offer(job, None, held=True)
        return not offer.has_room and await self.handover.is_wanted(offer)

    def accepts(self, offer: JobOffer) -> bool:
        now = time.monotonic()
        self._promised = {rid: entry for rid, entry in self._promised.items() if entry[0] > now}
        promised = sum(samples for _, samples in self._promised.values())
        load = self._load(Source(offer.has_priority, offer.subqueue), offer.tokens)
        if (has_room := load.room > promised) != offer.has_room or offer.saving is None:
            accepted = has_room
        else:
            added_wait = (load.samples + promised - offer.load) * SAMPLE_COST
            accepted = load.reach > promised and added_wait <= offer.saving
        if accepted:
            self._promised[offer.rid] = now + OFFER_TIMEOUT, offer.samples
        return accepted

    def note_arrival(self, rid: str) -> None:
        self._promised.pop(rid, None)
        self.note_overbooked()

    def note_overbooked(self) -> None:
        self._overbooked_until = time.monotonic() + PULL_EXPIRY

    def _offer(self, job: AnyJob, saving: int | None, *, held: bool = False) -> JobOffer:
        source, tokens = source_of(job), expected_tokens(job)
        load = self._load(source, tokens)
        return JobOffer(
            rid=job.rid,
            has_priority=source.has_priority,
            subqueue=source.subqueue,
            samples=len(job.samples),
            tokens=tokens,
            saving=saving,
            load=load.samples,
            has_room=load.room + held > 0,  # a held job has been taken off the room
        )
