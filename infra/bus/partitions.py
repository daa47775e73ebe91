"""How many partitions the output stages' logs have. The workers' identity records it, and all else follows.

A request's partition is a hash of its id, so the number may change only while nothing runs: see `identity`.
"""

import asyncio
from contextlib import suppress

import msgspec

from tokenbus.infra.bus.link import Link
from tokenbus.infra.bus.streams import PARTITIONS
from tokenbus.infra.settings import MAX_PARTITIONS, Settings
from tokenbus.schemas.codec import UNREADABLE

IDENTITY_KEY = "identity"
ASPECT = "--output-partitions"
POLL_INTERVAL = 1.0


def describe_partitions(settings: Settings) -> dict[str, str]:
    """A worker without the flag takes whatever number the bus has."""
    return {ASPECT: str(settings.output_partitions)} if settings.output_partitions else {}


async def read_partitions(link: Link) -> None:
    """Set `link.streams.partitions`. It is tried once."""
    bucket, count = link.streams.state, PARTITIONS
    if stored := await link.last_of(f"KV_{bucket}", f"$KV.{bucket}.{IDENTITY_KEY}"):
        with suppress(*UNREADABLE, KeyError, ValueError):
            count = int(msgspec.json.decode(stored.data or b"", type=dict[str, str])[ASPECT])
        link.streams.partitions = count if 1 <= count <= MAX_PARTITIONS else PARTITIONS


async def follow_partitions(link: Link) -> None:
    """For a gateway, which may outlast all the workers of a model that it has discovered."""
    while True:
        await asyncio.sleep(POLL_INTERVAL)
        await link.retry(lambda: read_partitions(link))
