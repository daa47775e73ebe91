"""/v1/streams/{id}: resuming and steering a response, whatever its dialect and whichever gateway took it."""

import re
import time
from collections.abc import Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dispatcher import Dispatcher
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.event_ids import place_of
from tokenbus.gateway.events import NumberedEvents, Renderer
from tokenbus.gateway.feeds import DISCARDED
from tokenbus.gateway.reply import JsonResponse, StreamedReply, WholeReply
from tokenbus.gateway.state import ReqState
from tokenbus.infra.bus import TEXT, Bus
from tokenbus.infra.bus.records import find_record, message_at, promptly
from tokenbus.schemas.control import EndThinkingReq
from tokenbus.schemas.ids import REQUEST_ID_LENGTH
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import TIMED_OUT, RequestRecord
from tokenbus.schemas.requests import TokenizerVerdict

Dialects = Mapping[str, Callable[[RequestRecord, ReqState], Renderer]]
"""By the prefix of their response ids."""

_RESPONSE_ID = re.compile(rf"(.*)([0-9a-f]{{{REQUEST_ID_LENGTH}}})")


class StreamRoutes:
    def __init__(self, bus: Bus, dispatcher: Dispatcher, card: ModelCard, dialects: Dialects) -> None:
        self._bus, self._dispatcher, self._card, self._dialects = bus, dispatcher, card, dialects

    def routes(self) -> list[Route]:
        return [
            Route("/v1/streams/{id}", self.resume, methods=["GET"]),
            Route("/v1/streams/{id}", self.abort, methods=["DELETE"]),
            Route("/v1/streams/{id}/end_thinking", self.end_thinking, methods=["POST"]),
        ]

    async def resume(self, request: Request) -> Response:
        record = await self._record(request)
        if record.lifetime == "plain":
            raise _not_found("This response cannot be resumed, since its request had no `resumable: true`.")
        streamed = request.query_params.get("stream", "true")
        if streamed not in ("true", "false"):
            raise invalid("stream", "expected `true` or `false`")
        state = ReqState(record, record)
        state.position = record.first_position
        state.on_verdict(await self._verdict(record))
        renderer = self._dialects[record.dialect](record, state)
        if record.outcome is None and time.time() > record.deadline:
            self._bus.post(record.abort(TIMED_OUT))  # Nobody else watches a dead gateway's queued request.
        last_id = request.headers.get("last-event-id")
        if streamed == "false":
            if last_id:
                raise invalid("Last-Event-ID", "it cannot be combined with `stream=false`")
            return WholeReply(self._dispatcher, state, renderer)
        if not last_id:
            return StreamedReply(self._dispatcher, state, renderer)
        place = place_of(record.secret, last_id)
        if place.closed:  # All that it can lack is the last event, whatever the outcome was.
            rest = NumberedEvents(state, renderer, record.secret, place).done()
            return Response(rest, media_type="text/event-stream") if rest else Response(status_code=204)
        state.carry_on(place.position, place.marks)
        return StreamedReply(self._dispatcher, state, renderer, place)

    async def abort(self, request: Request) -> Response:
        record = await self._record(request)
        if record.outcome is None:
            await promptly(self._bus, lambda: self._bus.send(record.abort()))
        return JsonResponse({"id": request.path_params["id"], "status": "ok"})

    async def end_thinking(self, request: Request) -> Response:
        if self._card.markers is None:
            raise refusal("This model has no thinking markers. Set --reasoning-start and --reasoning-end.")
        record = await self._record(request)
        if record.outcome is not None:
            raise _not_found("This response has ended.")
        order = EndThinkingReq(rid=record.rid, route=record.route, rids=record.sample_ids())
        await promptly(self._bus, lambda: self._bus.send(order))
        return JsonResponse({"id": request.path_params["id"], "status": "ok"})

    async def _record(self, request: Request) -> RequestRecord:
        record = None
        if parts := _RESPONSE_ID.fullmatch(request.path_params["id"]):
            record = self._dispatcher.record_of(parts[2]) or await find_record(self._bus, parts[2])
        if parts is None or record is None or record.accepted_time is None or record.dialect != parts[1]:
            raise _not_found("There is no response with this id, or it is no longer kept.")
        return record

    async def _verdict(self, record: RequestRecord) -> TokenizerVerdict:
        verdict = await message_at(self._bus, TEXT, record.verdict_position)
        if not isinstance(verdict, TokenizerVerdict) or verdict.rid != record.rid:
            raise ApiError(DISCARDED)
        return verdict


def _not_found(message: str) -> ApiError:
    return refusal(message, status=404, param="id", code="not_found")
