"""Brings a queue and its consumer back into agreement after the broker has crashed."""

import asyncio
import json
from contextlib import suppress

from nats.js import api

from tokenbus.infra.bus.link import API_TIMEOUT, TRANSIENT, Link

CLEAR_INTERVAL = 2.0
"""Seconds between checks for a restart: less than a lease. A cluster changes leader without a reconnect."""


async def repair_after_restarts(link: Link, stream: str, consumer: str) -> None:
    """Clear the consumer's leases on deleted messages, at the start and after each broker restart.

    The broker saves a queue and its consumer apart. Killed in between, it keeps the leases on messages that
    it has deleted. nats-server 2.9.10 tries to deliver each of them again whenever its lease runs out, and
    every try uses up a wake-up of the consumer, so a few dozen starve the queue. Acknowledging a deleted
    message again clears its lease, and harms nothing.
    """
    cleared = None
    while not link.nc.is_closed:
        await asyncio.sleep(CLEAR_INTERVAL)
        if link.nc.is_connected:
            with suppress(*TRANSIENT):
                reconnects, info = link.nc.stats["reconnects"], await link.js.consumer_info(stream, consumer)
                if (epoch := (reconnects, info.cluster and info.cluster.leader)) != cleared:
                    await _clear(link, info)
                    cleared = epoch


async def _clear(link: Link, info: api.ConsumerInfo) -> None:
    if not (info.num_ack_pending and info.ack_floor and info.delivered):
        return
    stream = info.stream_name
    reply = await link.nc.request(f"$JS.API.STREAM.INFO.{stream}", b'{"deleted_details": true}', API_TIMEOUT)
    for position in json.loads(reply.data).get("state", {}).get("deleted", ()):
        if info.ack_floor.stream_seq < position <= info.delivered.stream_seq:
            await link.tell(f"$JS.ACK.{stream}.{info.name}.1.{position}.0.0.0")
