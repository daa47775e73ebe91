"""Passes a job's delivery from one executor to another. The job itself stays where it is in its queue.

A lease is only a subject to answer on, so any executor can renew or end it. The holder first makes an offer,
which binds nobody. It sends the delivery only on a timely yes, and then forgets it. So two executors never
have the same delivery, and one that is lost on the way comes again when its lease runs out.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from nats.aio.msg import Msg
from nats.errors import NotJSMessageError

from tokenbus.infra.bus.link import TRANSIENT, Link
from tokenbus.infra.bus.queue import Delivery
from tokenbus.infra.bus.streams import ALL, JOBS
from tokenbus.infra.process.journal import note_lease
from tokenbus.schemas.codec import encode
from tokenbus.schemas.control import JobOffer
from tokenbus.schemas.validation import KEY

LEASE_HEADER = "Tokenbus-Lease"
"""The broker lets no client give a lease's subject as a message's reply."""
ANYONE = ALL
"""Stands for an executor's name in an offer to all. Only those that accept it answer."""
OFFER_TIMEOUT, OPEN_OFFER_TIMEOUT = 0.25, 0.05
SKIP_SECONDS = 1.0
"""How long an executor that did not answer gets no offers."""


class Handover:
    def __init__(self, link: Link, name: str) -> None:
        self._link, self._name = link, name
        self._skipped_until: dict[str, float] = {}

    def answers(self, executor: str) -> bool:
        """False if it has just left an offer unanswered."""
        return self._skipped_until.get(executor, 0.0) <= time.monotonic()

    async def give(self, executor: str, offer: JobOffer, delivery: Delivery) -> bool:
        """Whether the delivery is now another executor's."""
        timeout = OPEN_OFFER_TIMEOUT if executor == ANYONE else OFFER_TIMEOUT
        if not KEY.fullmatch(taker := await self._ask(executor, offer, timeout)):
            return False
        subject, headers = self._link.streams.handover(taker), {LEASE_HEADER: delivery.reply}
        note_lease(delivery.reply, held=False)
        with suppress(*TRANSIENT):
            await self._link.nc.publish(subject, delivery.payload, headers=headers)
        return True

    async def is_wanted(self, offer: JobOffer) -> bool:
        """Whether any executor would take the job."""
        return bool(await self._ask(ANYONE, offer, OFFER_TIMEOUT))

    @asynccontextmanager
    async def receiving(
        self, accepts: Callable[[JobOffer], bool], take: Callable[[Delivery], Awaitable[None]]
    ) -> AsyncIterator[None]:
        link = self._link

        async def receive(msg: Msg) -> None:
            if lease := (msg.headers or {}).get(LEASE_HEADER):
                if delivery := await self._delivery(lease, msg.data):
                    await take(delivery)
            elif isinstance(offer := await link.unpack(msg.data, (JobOffer,)), JobOffer) and msg.reply:
                if accepts(offer):
                    await link.tell(msg.reply, self._name.encode())
                elif msg.subject == own:
                    await link.tell(msg.reply)

        own, shared = map(link.streams.handover, (self._name, ANYONE))
        subscriptions = [await link.nc.subscribe(subject, cb=receive) for subject in (own, shared)]
        try:
            yield
        finally:
            with suppress(*TRANSIENT):
                for subscription in subscriptions:
                    await subscription.unsubscribe()

    async def _ask(self, executor: str, offer: JobOffer, seconds: float) -> str:
        """The name of the executor that accepts, or an empty string."""
        if not (self._link.nc.is_connected and self.answers(executor)):
            return ""
        try:
            answer = await self._link.nc.request(
                self._link.streams.handover(executor), encode(offer), seconds
            )
        except TRANSIENT:
            now = time.monotonic()
            self._skipped_until = {name: until for name, until in self._skipped_until.items() if until > now}
            self._skipped_until[executor] = now + SKIP_SECONDS
            return ""
        return answer.data.decode(errors="replace")

    async def _delivery(self, lease: str, payload: bytes) -> Delivery | None:
        if (message := await self._link.unpack(payload, JOBS.carries)) is None:
            return None
        try:
            return Delivery.of(self._link, Msg(self._link.nc, reply=lease, data=payload), message)
        except (NotJSMessageError, ValueError, OverflowError) as error:
            self._link.count_garbage(error)
            return None
