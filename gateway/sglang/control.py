"""SGLang's routes that steer a server. Each acts on the model that it names, or else on all."""

import asyncio
import re
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.inbound.auth import require_admin
from tokenbus.gateway.inbound.body import parse, read_fields
from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.aborts import abort, abort_all, abort_labelled
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pipelines.steering import PATIENCE, Tally
from tokenbus.gateway.sglang.errors import error_response
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.orders import ContinueGenerationReqInput, FlushCacheReqInput, PauseGenerationReqInput

FLUSH_INTERVAL = 0.1
MAX_FLUSH_TIMEOUT = 3600

_ONE_OF_A_BATCH = re.compile(r"(.*)_([0-9]{1,5})")


class AbortBody(Struct):
    rid: str = ""
    abort_all: bool = False


class PauseBody(Struct):
    mode: Literal["abort", "retract", "in_place"] = "abort"


class FlushBody(Struct):
    timeout: Annotated[float, Meta(ge=0, le=MAX_FLUSH_TIMEOUT)] = 0.0


class ControlRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        steering = [
            Route("/pause_generation", self.pause, methods=["POST"]),
            Route("/continue_generation", self.carry_on, methods=["POST"]),
            Route("/flush_cache", self.flush, methods=["GET", "POST"]),
        ]
        return Dialect(error_response, [Route("/abort_request", self.abort, methods=["POST"])], steering)

    async def abort(self, http: Request) -> Response:
        pipelines, fields = await self._read(http)
        body = parse(fields, AbortBody)
        if body.abort_all:
            require_admin(http)
            if body.rid:
                raise invalid("rid", "it cannot be combined with `abort_all`")
            confirmed(await asyncio.gather(*map(abort_all, pipelines)))
        elif body.rid:
            confirmed(await self._abort_named(pipelines, body.rid))
        else:
            raise refusal("Give a `rid`, or `abort_all: true`.", param="rid")
        return Response()

    async def pause(self, http: Request) -> Response:
        pipelines, fields = await self._read(http)
        mode = parse(fields, PauseBody).mode

        async def pause(pipeline: Pipeline) -> list[Tally]:
            rid, route = new_request_id(), pipeline.route
            order = PauseGenerationReqInput(rid=rid, route=route, mode=mode, time=time.time())
            tally = await pipeline.steering.give(order)
            return [tally, await abort_all(pipeline)] if mode == "abort" else [tally]

        tallies = await asyncio.gather(*map(pause, pipelines))
        note = confirmed(tally for some in tallies for tally in some)
        return JsonResponse({"message": f"Generation paused successfully.{note}", "status": "ok"})

    async def carry_on(self, http: Request) -> Response:
        pipelines, _ = await self._read(http)
        note = confirmed(await _give(pipelines, ContinueGenerationReqInput))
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
            tallies = await _give(pipelines, FlushCacheReqInput)
            note = confirmed(tallies)
            if not (busy := [name for tally in tallies for name in tally.refused]):
                return PlainTextResponse(f"Cache flushed.{note}\n")
            if time.monotonic() >= deadline or await http.is_disconnected():
                raise refusal(
                    f"The cache was not flushed on {', '.join(busy)}, where requests are running. "
                    "Wait for them, or pause with the mode `retract`."
                )
            await asyncio.sleep(FLUSH_INTERVAL)

    async def _abort_named(self, pipelines: list[Pipeline], name: str) -> list[Tally]:
        """A response's id, that id and the index of one output of a batch, or a caller's label."""
        part = _ONE_OF_A_BATCH.fullmatch(name)
        if (found := await self._models.response(name)) is not None:
            outputs = slice(None)
        elif part and (found := await self._models.response(part[1])) is not None:
            alone = "generate" in found[0].card.tasks  # A pooling request has all of its vectors or none.
            outputs = slice(int(part[2]), int(part[2]) + 1) if alone else slice(None)
        else:
            return await abort_labelled(pipelines, name)
        pipeline, record = found
        if record.outcome is not None or pipeline not in pipelines:
            return []
        return [await abort(pipeline, [replace(record.abort(), rids=record.sample_ids()[outputs])])]

    async def _read(self, http: Request) -> tuple[list[Pipeline], dict[str, Any]]:
        has_body = int(http.headers.get("content-length", 0)) or "transfer-encoding" in http.headers
        fields = await read_fields(http) if has_body else {}
        name = fields.get("model") or http.query_params.get("model")
        return [self._models.named(name)] if name else list(self._models), fields


async def _give(
    pipelines: Sequence[Pipeline], kind: type[ContinueGenerationReqInput | FlushCacheReqInput]
) -> list[Tally]:
    orders = (one.steering.give(kind(rid=new_request_id(), route=one.route)) for one in pipelines)
    return await asyncio.gather(*orders)


def confirmed(tallies: Iterable[Tally]) -> str:
    """Raises ApiError if a live executor has not. Returns a sentence on those that died meanwhile, if any."""
    late, silent = set[str](), set[str]()
    for tally in tallies:
        late.update(tally.late)
        silent.update(tally.silent)
    if late:
        raise refusal(
            f"{', '.join(sorted(late))} did not confirm in {PATIENCE:.0f} s. The order is stored, and holds.",
            status=504,
            code="unconfirmed",
        )
    return f" {', '.join(sorted(silent))} fell silent without confirming." if silent else ""
