"""The bus: typed messages on NATS JetStream. Start with `Bus`."""

from tokenbus.infra.bus.client import Backlog, Bus
from tokenbus.infra.bus.cursor import Cursor
from tokenbus.infra.bus.link import BusError
from tokenbus.infra.bus.membership import Membership
from tokenbus.infra.bus.queue import Delivery, Puller
from tokenbus.infra.bus.streams import (
    CONTROL,
    JOBS,
    PARTITIONS,
    PRIORITY_JOBS,
    REQUESTS,
    SAMPLED,
    TEXT,
    TOKENS,
)

__all__ = [
    "CONTROL",
    "JOBS",
    "PARTITIONS",
    "PRIORITY_JOBS",
    "REQUESTS",
    "SAMPLED",
    "TEXT",
    "TOKENS",
    "Backlog",
    "Bus",
    "BusError",
    "Cursor",
    "Delivery",
    "Membership",
    "Puller",
]
