"""Resuming a response on any gateway: reading its output back from the text log, and the ids of its events.

An event's id holds a position in the text log to read from, and how much of each choice the client has.
Rows from there on that the client already has are dropped by their offsets, like any other repeat. An id is
signed with its request's secret, so one that is altered or from another stream is refused.
"""

import hashlib
import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

import msgspec

from tokenbus.gateway.dispatch.output_reader import DISCARDED
from tokenbus.gateway.dispatch.state import Mark, ReqState
from tokenbus.gateway.errors import ApiError, invalid
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.archive import find_verdict
from tokenbus.schemas.records import RequestRecord

VERSION = b"\x01"
SIGNATURE_BYTES = 8

_encode = msgspec.msgpack.Encoder().encode


class ResumePoint(NamedTuple):
    position: int
    opened: int
    """How many of the events that precede all output have been sent."""
    closed: int
    """1 once the summary has been sent, and 2 after the last event."""
    marks: list[Mark]


async def state_from_log(bus: Bus, record: RequestRecord) -> ReqState:
    """The state of a request that was submitted earlier, for `Dispatcher.attach` to fill from its start."""
    if record.erased or (verdict := await find_verdict(bus, record)) is None:
        raise ApiError(DISCARDED)
    state = ReqState(record, reads_back=True)
    state.position = record.first_position
    state.on_verdict(verdict)
    return state


def event_id(secret: bytes, point: ResumePoint) -> bytes:
    return _signed(secret, VERSION + _encode(point))


def parse_event_id(secret: bytes, given: str) -> ResumePoint:
    try:
        payload = urlsafe_b64decode(given + "==")[:-SIGNATURE_BYTES]
    except ValueError:
        raise _not_ours() from None
    if not (hmac.compare_digest(_signed(secret, payload), given.encode()) and payload.startswith(VERSION)):
        raise _not_ours()
    return msgspec.msgpack.decode(payload[len(VERSION) :], type=ResumePoint)


def _signed(secret: bytes, payload: bytes) -> bytes:
    signature = hashlib.blake2b(payload, key=secret, digest_size=SIGNATURE_BYTES).digest()
    return urlsafe_b64encode(payload + signature).rstrip(b"=")


def _not_ours() -> ApiError:
    return invalid("Last-Event-ID", "it is not the id of an event of this stream")
