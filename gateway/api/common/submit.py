"""How a route submits a request, or follows an earlier one, for as long as its client stays.

`submit` returns only after the tokenizer's verdict, so a refusal is always an HTTP status. The request is
released at the end of the `async with` block, unless a `Reply` was made of it there and has taken that
over.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.types import Receive

from tokenbus.gateway.api.common.idempotency import claim_key
from tokenbus.gateway.api.common.normalize import Label
from tokenbus.gateway.dispatch.dispatcher import Dispatcher
from tokenbus.gateway.dispatch.output_reader import DISCARDED
from tokenbus.gateway.dispatch.resume import state_from_log
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http.auth import BATCH_LINE, all_tenants, tenant_of
from tokenbus.gateway.http.json_body import IDEMPOTENCY_KEY
from tokenbus.gateway.http.uploads import SHARE
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.observability.calls import CALL
from tokenbus.infra.bus.archive import find_record
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.params import BATCH_PRIORITY
from tokenbus.schemas.pooling import AnyRequest
from tokenbus.schemas.records import LabelRecord, Lifetime, RequestRecord
from tokenbus.schemas.requests import (
    BATCH_SUBQUEUE,
    GenerateOptions,
    GenerateReqInput,
    Prompt,
    PromptInfo,
    Terms,
    TokenizeReqInput,
)
from tokenbus.schemas.tenants import scoped


class OpenRequest(NamedTuple):
    dispatcher: Dispatcher
    state: ReqState
    cleanup: ExitStack
    """Closing it releases the request."""


def is_private(pipeline: Pipeline, http: Request) -> bool:
    """Whether the call's prompt and output must not stay on disk. Its body must have been read."""
    return pipeline.settings.retention_seconds == 0 or not getattr(http.state, "may_store", True)


@asynccontextmanager
async def submit(
    pipeline: Pipeline,
    http: Request,
    request: AnyRequest,
    id_prefix: str,
    *,
    lifetime: Lifetime = "plain",
    view: Struct | None = None,
    labels: Sequence[Label] = (),
) -> AsyncIterator[OpenRequest]:
    """`view` has the options that shape the reply. The record keeps them for whoever resumes it.

    If the call repeats an `Idempotency-Key`, this follows the earlier request, whose state `reads_back`.
    """
    request = _for_tenant(request, tenant_of(http), _subqueue(pipeline, http))
    if BATCH_LINE in http.scope:
        request = replace(request, priority=BATCH_PRIORITY, subqueue=BATCH_SUBQUEUE)
    else:
        pipeline.live_time = time.monotonic()
    if is_private(pipeline, http):
        rid = await pipeline.dispatcher.new_private_id(request.subqueue, outlives_client=lifetime != "plain")
        request = replace(request, rid=rid)
    state = pipeline.dispatcher.new_state(request, id_prefix, lifetime, view)
    state.version_in_force = pipeline.weight_version
    if lifetime == "plain" or not http.headers.get(IDEMPOTENCY_KEY):
        async with _submit(pipeline, http, request, state, labels) as opened:
            yield opened
        return

    async def record_of(response_id: str) -> RequestRecord | None:
        rid = response_id.removeprefix(id_prefix)
        record = pipeline.dispatcher.record_of(rid) or await find_record(pipeline.bus, rid)
        return record if record and record.accepted_time else None

    async with claim_key(pipeline, http, state.record.response_id, record_of) as earlier:
        if earlier is None:
            async with _submit(pipeline, http, request, state, labels) as opened:
                yield opened
                state.announced = True  # It runs on even if its client has left, since the key leads to it.
            return
    if (record := await record_of(earlier)) is None:
        raise ApiError(DISCARDED)
    async with follow(pipeline, await read_back(pipeline, record), http.receive) as opened:
        yield opened


@asynccontextmanager
async def _submit(
    pipeline: Pipeline, http: Request, request: AnyRequest, state: ReqState, labels: Sequence[Label]
) -> AsyncIterator[OpenRequest]:
    names = _label_records(state.record, http.headers.get("x-request-id"), labels)
    on_settled = call.track(request, state.record, pipeline.metrics) if (call := CALL.get()) else None
    with _held(pipeline.dispatcher, state, http.receive) as opened:
        await pipeline.dispatcher.submit(request, state, names, on_settled, is_large=_is_large())
        if share := SHARE.get(None):
            share.give_back()
        if line := http.scope.get(BATCH_LINE):
            line.state = state
            line.on_accepted()
        yield opened


async def tokenize(pipeline: Pipeline, http: Request, prompt: Prompt, options: GenerateOptions) -> PromptInfo:
    """It is always private, since it has no id by which it could be erased."""
    subqueue = _subqueue(pipeline, http)
    request = TokenizeReqInput(
        rid=await pipeline.dispatcher.new_private_id(subqueue),
        route=pipeline.route,
        prompt=prompt,
        options=options,
        tenant=tenant_of(http),
        subqueue=subqueue,
    )
    state = pipeline.dispatcher.new_state(request)
    with _held(pipeline.dispatcher, state, http.receive):
        await pipeline.dispatcher.submit(request, state, is_large=_is_large())
    if share := SHARE.get(None):
        share.give_back()
    assert state.verdict is not None
    return state.verdict.prompts[0]


async def read_back(pipeline: Pipeline, record: RequestRecord) -> ReqState:
    """The state of an earlier request, before any of its output. `follow` fills it."""
    state = await state_from_log(pipeline.bus, record)
    state.version_in_force = pipeline.weight_version
    if call := CALL.get():
        call.read(record, pipeline.metrics)
    return state


@asynccontextmanager
async def follow(pipeline: Pipeline, state: ReqState, receive: Receive) -> AsyncIterator[OpenRequest]:
    on_settled = (
        call.adopt(state.record, pipeline.metrics, pipeline.membership) if (call := CALL.get()) else None
    )
    with _held(pipeline.dispatcher, state, receive) as opened:
        await pipeline.dispatcher.attach(state, on_settled)
        yield opened


@contextmanager
def _held(dispatcher: Dispatcher, state: ReqState, receive: Receive) -> Iterator[OpenRequest]:
    """Until the request is released, every wait on it ends as soon as its client hangs up."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        state.hang_up()

    with ExitStack() as cleanup:
        cleanup.callback(dispatcher.release, state)
        cleanup.callback(asyncio.create_task(watch()).cancel)
        yield OpenRequest(dispatcher, state, cleanup)


def _for_tenant(request: AnyRequest, tenant: str, subqueue: int) -> AnyRequest:
    """The request as this tenant's. It shares neither cached prefixes nor routing keys with another's."""
    if not tenant:
        return request
    if not isinstance(request, GenerateReqInput):
        return replace(request, tenant=tenant, subqueue=subqueue)

    def keys_of(terms: Terms | GenerateReqInput) -> dict[str, str | None]:
        routing_key = terms.routing_key and scoped(tenant, terms.routing_key)
        return {"cache_salt": scoped(tenant, terms.cache_salt), "routing_key": routing_key}

    terms = [replace(one, **keys_of(one)) for one in request.terms]
    return replace(request, tenant=tenant, subqueue=subqueue, terms=terms, **keys_of(request))


def _subqueue(pipeline: Pipeline, http: Request) -> int:
    return pipeline.dispatcher.shares.subqueue_of(tenant_of(http), all_tenants(http))


def _is_large() -> bool:
    return (share := SHARE.get(None)) is not None and share.is_large


def _label_records(request: RequestRecord, header: str | None, labels: Sequence[Label]) -> list[LabelRecord]:
    """`header` is the request's `x-request-id`, as the HTTP server decoded it."""
    if header:
        labels = [*labels, Label(header.encode("latin-1").decode(errors="replace"))]

    def samples(prompt: int | None, choice: int | None) -> tuple[int, int]:
        if prompt is None:
            return 0, request.num_prompts * request.n
        first = prompt * request.n + (choice or 0)
        return first, first + (request.n if choice is None else 1)

    return [
        LabelRecord(
            rid=request.rid,
            route=request.route,
            key=label_key(text),
            prompt=prompt,
            samples=samples(prompt, choice),
            tenant=request.tenant,
        )
        for text, prompt, choice in dict.fromkeys(labels)
    ]
