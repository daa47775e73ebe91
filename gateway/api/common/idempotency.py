"""`Idempotency-Key`: of the calls that carry one key, only the first creates anything.

A call claims its key on the bus, by compare-and-set, and confirms the claim once its work is stored. If it
fails, it releases the key. Other calls wait for either, or for the claimant's gateway to die.
"""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from msgspec.structs import replace
from starlette.requests import Request

from tokenbus.gateway.errors import refusal
from tokenbus.gateway.http.auth import tenant_of
from tokenbus.gateway.http.json_body import IDEMPOTENCY_KEY
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.infra.bus.membership import SILENT_AFTER
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.infra.bus.streams import LABELS
from tokenbus.schemas.codec import encode
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import IdempotencyRecord

POLL_INTERVAL = 0.05
MAX_WAIT = 30.0
STALE_AFTER = 600.0
"""A claim that is open for this long was stored after its call had given up on the broker."""

Exists = Callable[[str], Awaitable[object]]
"""Gives a true value if there is something with that id."""


@asynccontextmanager
async def claim_key(
    pipeline: Pipeline, http: Request, name: str, exists: Exists
) -> AsyncIterator[str | None]:
    """Gives the id of what an earlier call has created. Or else None, and the block must create `name`."""
    if not (key := http.headers.get(IDEMPOTENCY_KEY)):
        yield None
        return
    # Only someone who has the key can test guesses at the body against the digest.
    digest = hmac.digest(key.encode(), http.scope["path"].encode() + http.state.body_digest, "sha256")
    claim = IdempotencyRecord(
        key=label_key(f"{tenant_of(http)} {key}") + "-once",
        digest=digest,
        id=name,
        gateway=pipeline.route,
        time=time.time(),
        state="claimed",
    )
    if (earlier := await _claim(pipeline, claim, exists)) is not None:
        yield earlier
        return
    try:
        yield None
    except BaseException:
        pipeline.bus.post(replace(claim, state="released"))
        raise
    pipeline.bus.post(replace(claim, state="confirmed"))


async def _claim(pipeline: Pipeline, claim: IdempotencyRecord, exists: Exists) -> str | None:
    bus, began = pipeline.bus, time.monotonic()
    stream, subject = bus.streams.stream(LABELS), bus.streams.subject(LABELS, claim.key)
    while (waited := time.monotonic() - began) < MAX_WAIT:
        stored = await fail_fast(bus, partial(bus.link.last_of, stream, subject))
        other = stored and await bus.link.unpack(stored.data or b"", LABELS.carries)
        if isinstance(other, IdempotencyRecord) and other.state != "released":
            if other.digest != claim.digest:
                message = "This `Idempotency-Key` has been used for another request. Give each one a new key."
                raise refusal(message, status=422, code="idempotency_key_reused")
            if other.state == "confirmed":
                return other.id
            is_heard = any(one.worker == other.gateway for one in pipeline.membership.workers())
            if (is_heard or waited < SILENT_AFTER) and time.time() < other.time + STALE_AFTER:
                await asyncio.sleep(POLL_INTERVAL)
                continue
            if await exists(other.id):
                return other.id
        revision = (stored and stored.seq) or 0
        if await fail_fast(bus, partial(bus.link.replace_last, subject, encode(claim), revision)):
            return None
    message = "An earlier request with this `Idempotency-Key` has yet to be accepted. Try again."
    raise refusal(message, status=409, code="idempotency_key_in_use")
