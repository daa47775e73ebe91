"""Carries a decode executor's orders to a prefill executor, and the answers back. Neither is stored."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from tokenbus.infra.bus.link import TRANSIENT, BusError, Link
from tokenbus.infra.bus.streams import JOBS, PRIORITY_JOBS
from tokenbus.schemas.base import Message
from tokenbus.schemas.codec import encode
from tokenbus.schemas.pools import PrefillReq, PrefillStatus

Answer = Callable[[PrefillStatus], Awaitable[None]]


async def send_order(link: Link, executor: str, order: PrefillReq, seconds: float) -> PrefillStatus | None:
    """None if no answer comes in time. Raises BusError if the executor has left the bus."""
    try:
        reply = await link.nc.request(link.streams.prefill(executor), encode(order), seconds)
    except NoRespondersError:
        raise BusError("it has left the bus") from None
    except TRANSIENT:
        return None
    status = await link.unpack(reply.data, (PrefillStatus,))
    return status if isinstance(status, PrefillStatus) else PrefillStatus(state="refused")


async def withdraw_order(link: Link, executor: str, order: PrefillReq) -> None:
    """If this is lost, the order expires."""
    withdrawal = PrefillReq(rid=order.rid, attempt=order.attempt, job_position=0, withdrawn=True)
    with suppress(*TRANSIENT):
        await link.tell(link.streams.prefill(executor), encode(withdrawal))


@asynccontextmanager
async def receiving_orders(
    link: Link, executor: str, receive: Callable[[PrefillReq, Answer], None]
) -> AsyncIterator[None]:
    async def hear(msg: Msg) -> None:
        async def answer(status: PrefillStatus) -> None:
            with suppress(*TRANSIENT):
                await link.tell(msg.reply, encode(status))

        order = await link.unpack(msg.data, (PrefillReq,))
        if isinstance(order, PrefillReq) and (msg.reply or order.withdrawn):
            receive(order, answer)

    subscription = await link.nc.subscribe(link.streams.prefill(executor), cb=hear)
    try:
        yield
    finally:
        with suppress(*TRANSIENT):
            await subscription.unsubscribe()


async def read_job(link: Link, order: PrefillReq) -> Message | None:
    """The job lies in its queue for as long as it is held. None if it is gone, or the broker is away."""
    queue = PRIORITY_JOBS if order.has_priority else JOBS
    try:
        stored = await link.js.get_msg(link.streams.stream(queue), order.job_position)
    except TRANSIENT:
        return None
    return await link.unpack(stored.data or b"", queue.carries)
