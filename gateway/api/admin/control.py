"""SGLang's routes that abort, pause and flush. Each acts on the model that it names, or else on all."""

import asyncio
import re
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tokenbus.gateway.api.common.errors import sglang_error_response
from tokenbus.gateway.dispatch.early_aborts import EARLY_ABORT_TTL
from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.auth import require_admin, tenant_of
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.models.broadcast import ACK_TIMEOUT, Acks
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.reads import fail_fast, find_labelled
from tokenbus.infra.bus.unfinished import aborts_of_all
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import label_key, new_request_id
from tokenbus.schemas.orders import (
    CheckReqInput,
    ContinueGenerationReqInput,
    EarlyAbort,
    FlushCacheReqInput,
    PauseGenerationReqInput,
)
from tokenbus.schemas.records import LabelRecord
from tokenbus.schemas.tenants import may_see

FLUSH_INTERVAL = 0.1
MAX_FLUSH_TIMEOUT = 3600

_ONE_OF_A_BATCH = re.compile(r"(.*)_([0-9]{1,5})")

ABORTS_AT_ONCE = 32
"""Far fewer aborts than would fill the outbox, and so turn new requests away."""


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


class PauseBody(Struct):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class FlushBody(Struct):
    timeout: Annotated[float, Meta(ge=0, le=MAX_FLUSH_TIMEOUT)] = 0.0


class ControlRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        admin = partial(ApiRoute, query=["model"], key="admin")
        flushes = "Empty the prefix cache", (FlushBody,)
        routes = [
            ApiRoute(
                "POST",
                "/abort_request",
                self.abort,
                "Abort one request, or all",
                (AbortBody,),
                query=["model"],
            ),
            admin("POST", "/pause_generation", self.pause, "Pause generation", (PauseBody,)),
            admin("POST", "/continue_generation", self.unpause, "Continue after a pause", ()),
            admin("GET POST", "/flush_cache", self.flush, *flushes, query=["model", "timeout"]),
        ]
        return Dialect(sglang_error_response, routes)

    async def abort(self, http: Request) -> Response:
        pipelines, fields = await self._read(http)
        body = parse(fields, AbortBody)
        if body.abort_all:
            require_admin(http)
            if body.rid:
                raise invalid("rid", "it cannot be combined with `abort_all`")
            confirmed(await asyncio.gather(*map(abort_all, pipelines)))
        elif body.rid:
            confirmed(await self._abort_named(pipelines, body.rid, tenant_of(http)))
        else:
            raise refusal("Give a `rid`, or `abort_all: true`.", param="rid")
        return Response()

    async def pause(self, http: Request) -> Response:
        pipelines, fields = await self._read(http)
        mode = parse(fields, PauseBody).mode

        async def pause(pipeline: Pipeline) -> list[Acks]:
            rid, route = new_request_id(), pipeline.route
            order = PauseGenerationReqInput(rid=rid, route=route, mode=mode, time=time.time())
            acks = await pipeline.broadcaster.send(order)
            return [acks, await abort_all(pipeline)] if mode == "abort" else [acks]

        all_acks = await asyncio.gather(*map(pause, pipelines))
        note = confirmed(acks for some in all_acks for acks in some)
        return JsonResponse({"message": f"Generation paused successfully.{note}", "status": "ok"})

    async def unpause(self, http: Request) -> Response:
        pipelines, _ = await self._read(http)
        note = confirmed(await _broadcast(pipelines, ContinueGenerationReqInput))
        return JsonResponse({"message": f"Generation continued successfully.{note}", "status": "ok"})

    async def flush(self, http: Request) -> Response:
        pipelines, fields = await self._read(http)
        if "timeout" in http.query_params:
            try:
                fields["timeout"] = float(http.query_params["timeout"])
            except ValueError:
                raise invalid("timeout", "expected a number of seconds") from None
        deadline = time.monotonic() + parse(fields, FlushBody).timeout
        while True:
            all_acks = await _broadcast(pipelines, FlushCacheReqInput)
            note = confirmed(all_acks)
            if not (busy := [name for acks in all_acks for name in acks.refused]):
                return PlainTextResponse(f"Cache flushed.{note}\n")
            if time.monotonic() >= deadline or await http.is_disconnected():
                raise refusal(
                    f"The cache was not flushed on {', '.join(busy)}, where requests are running. "
                    "Wait for them, or pause with the mode `retract`."
                )
            await asyncio.sleep(FLUSH_INTERVAL)

    async def _abort_named(self, pipelines: list[Pipeline], name: str, tenant: str) -> list[Acks]:
        """`name` is a response's id, that id and the index of one output of a batch, or a caller's label."""
        part = _ONE_OF_A_BATCH.fullmatch(name)
        if (found := await self._models.response(name, tenant)) is not None:
            outputs = slice(None)
        elif part and (found := await self._models.response(part[1], tenant)) is not None:
            alone = "generate" in found[0].card.tasks  # A pooling request has all of its vectors or none.
            outputs = slice(int(part[2]), int(part[2]) + 1) if alone else slice(None)
        else:
            return await abort_labelled(pipelines, name, tenant)
        pipeline, record = found
        if record.outcome is not None or pipeline not in pipelines:
            return []
        return [await _abort(pipeline, [replace(record.abort(), rids=record.sample_ids()[outputs])])]

    async def _read(self, http: Request) -> tuple[list[Pipeline], dict[str, Any]]:
        has_body = int(http.headers.get("content-length", 0)) or "transfer-encoding" in http.headers
        fields = await read_fields(http) if has_body else {}
        name = fields.get("model") or http.query_params.get("model")
        return [self._models.named(name)] if name else list(self._models), fields


async def _broadcast(
    pipelines: Sequence[Pipeline], kind: type[ContinueGenerationReqInput | FlushCacheReqInput]
) -> list[Acks]:
    orders = (one.broadcaster.send(kind(rid=new_request_id(), route=one.route)) for one in pipelines)
    return await asyncio.gather(*orders)


def confirmed(all_acks: Iterable[Acks]) -> str:
    """Raises ApiError if a live executor has not confirmed. Returns a sentence on any that died meanwhile."""
    late, silent = set[str](), set[str]()
    for acks in all_acks:
        late.update(acks.late)
        silent.update(acks.silent)
    if late:
        raise refusal(
            f"{', '.join(sorted(late))} did not confirm in {ACK_TIMEOUT:.0f} s. "
            "The order is stored, and holds.",
            status=504,
            code="unconfirmed",
        )
    return f" {', '.join(sorted(silent))} fell silent without confirming." if silent else ""


async def _abort(pipeline: Pipeline, aborts: Sequence[AbortReq]) -> Acks:
    """Log the aborts, and wait until no executor holds their samples."""
    bus = pipeline.bus
    for start in range(0, len(aborts), ABORTS_AT_ONCE):
        some = aborts[start : start + ABORTS_AT_ONCE]
        await asyncio.gather(*(fail_fast(bus, partial(bus.send, one)) for one in some))
    rids = [rid for one in aborts for rid in one.rids]
    return await pipeline.broadcaster.send(
        CheckReqInput(rid=new_request_id(), route=pipeline.route, rids=rids)
    )


async def abort_all(pipeline: Pipeline) -> Acks:
    return await _abort(pipeline, await aborts_of_all(pipeline.bus))


async def abort_labelled(pipelines: Sequence[Pipeline], label: str, tenant: str) -> list[Acks]:
    """Abort the tenant's unfinished requests with this label. If none has ever had it, abort its next."""
    namesakes = await asyncio.gather(*(find_labelled(pipeline.bus, label) for pipeline in pipelines))
    found = [[one for one in labels if may_see(tenant, one.tenant)] for labels in namesakes]
    if not any(found):
        early = EarlyAbort(key=label_key(label), expires=time.time() + EARLY_ABORT_TTL, tenant=tenant)
        for pipeline in pipelines:
            await fail_fast(pipeline.bus, partial(pipeline.bus.send, early))
            pipeline.dispatcher.early_aborts.hear(early)
    all_acks = []
    for pipeline, labels in zip(pipelines, found, strict=True):
        if aborts := await _unfinished(pipeline, labels):
            all_acks.append(await _abort(pipeline, aborts))
    return all_acks


async def _unfinished(pipeline: Pipeline, labels: list[LabelRecord]) -> list[AbortReq]:
    async def has_ended(label: LabelRecord) -> bool:
        record = pipeline.dispatcher.record_of(label.rid) or await find_record(pipeline.bus, label.rid)
        return record is not None and record.outcome is not None  # No record exists before the verdict.

    ended: list[bool] = []
    for start in range(0, len(labels), ABORTS_AT_ONCE):
        ended += await asyncio.gather(*map(has_ended, labels[start : start + ABORTS_AT_ONCE]))
    return [label.abort() for label, over in zip(labels, ended, strict=True) if not over]
