"""The id of an event says all that another gateway needs to carry on after it.

That is a position in the text log to read from, and how much of each choice the client has. Rows from
there on that it already has are dropped by their offsets, like any other repeat. An id is signed with
its request's secret, so one that is altered or from another stream is refused.
"""

import hashlib
import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

import msgspec

from tokenbus.gateway.dispatch.samples import Mark
from tokenbus.gateway.errors import ApiError, invalid

VERSION = b"\x01"
SIGNATURE_BYTES = 8

_encode = msgspec.msgpack.Encoder().encode


class Place(NamedTuple):
    position: int
    opened: int
    """How many of the events that precede all output have been sent."""
    closed: int
    """1 once the summary has been sent, and 2 after the last event."""
    marks: list[Mark]


def event_id(secret: bytes, place: Place) -> bytes:
    return _signed(secret, VERSION + _encode(place))


def place_of(secret: bytes, given: str) -> Place:
    try:
        payload = urlsafe_b64decode(given + "==")[:-SIGNATURE_BYTES]
    except ValueError:
        raise _not_ours() from None
    if not (hmac.compare_digest(_signed(secret, payload), given.encode()) and payload.startswith(VERSION)):
        raise _not_ours()
    return msgspec.msgpack.decode(payload[len(VERSION) :], type=Place)


def _signed(secret: bytes, payload: bytes) -> bytes:
    signature = hashlib.blake2b(payload, key=secret, digest_size=SIGNATURE_BYTES).digest()
    return urlsafe_b64encode(payload + signature).rstrip(b"=")


def _not_ours() -> ApiError:
    return invalid("Last-Event-ID", "it is not the id of an event of this stream")
