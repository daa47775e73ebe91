"""Clears the leases that a queue's consumer still holds on messages that are gone.

The broker saves a queue and its consumer apart. Killed in between, it keeps the leases on messages that
it has deleted. nats-server 2.9.10 tries to deliver each of them again whenever its lease runs out, and
every try uses up a wake-up of the consumer, so a few dozen starve the queue. Acknowledging a deleted
message again clears its lease, and harms nothing.
"""

import asyncio
import json
from contextlib import suppress

from nats.js import api

from tokenbus.infra.bus.link import API_TIMEOUT, TRANSIENT, Link

INTERVAL = 2.0
"""Shorter than a lease. It is a poll, since a cluster changes its leader without a reconnect."""


async def keep_clearing(link: Link, stream: str, consumer: str) -> None:
    """Once at the start, and once each time that the broker may have loaded the consumer anew."""
    cleared = None
    while not link.nc.is_closed:
        await asyncio.sleep(INTERVAL)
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
