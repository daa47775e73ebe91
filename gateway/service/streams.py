"""/v1/streams/{id}: resuming and steering a response, whatever its dialect and whichever gateway took it."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Renderers, Resumers
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.outbound.event_ids import place_of
from tokenbus.gateway.outbound.events import NumberedEvents, Recapping
from tokenbus.gateway.outbound.reply import JsonResponse, StreamedReply, WholeReply
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.schemas.control import EndThinkingReq
from tokenbus.schemas.records import RequestRecord


class StreamRoutes:
    def __init__(self, models: Models, renderers: Renderers, resumers: Resumers) -> None:
        self._models, self._renderers, self._resumers = models, renderers, resumers

    def routes(self) -> list[Route]:
        return [
            Route("/v1/streams/{id}", self.resume, methods=["GET"]),
            Route("/v1/streams/{id}", self.abort, methods=["DELETE"]),
            Route("/v1/streams/{id}/end_thinking", self.end_thinking, methods=["POST"]),
        ]

    async def resume(self, http: Request) -> Response:
        pipeline, record = await self._response(http)
        if record.lifetime == "plain":
            raise _not_found("This response cannot be resumed, since its request had no `resumable: true`.")
        streamed = http.query_params.get("stream", "true")
        if streamed not in ("true", "false"):
            raise invalid("stream", "expected `true` or `false`")
        last_id = http.headers.get("last-event-id")
        if streamed == "false" and last_id:
            raise invalid("Last-Event-ID", "it cannot be combined with `stream=false`")
        if (resumer := self._resumers.get(record.id_prefix)) is not None:
            return await resumer(http, pipeline, record, streamed == "true")
        state = await pipeline.read_back(record)
        renderer = self._renderers[record.id_prefix](record, state, pipeline.card)
        if streamed == "false":
            return WholeReply(pipeline.dispatcher, state, renderer)
        if not last_id:
            return StreamedReply(pipeline.dispatcher, state, renderer)
        place = place_of(record.secret, last_id)
        if place.closed:  # All that it can lack is the last event, whatever the outcome was.
            rest = NumberedEvents(state, renderer, record.secret, place).done()
            return Response(rest, media_type="text/event-stream") if rest else Response(status_code=204)
        if isinstance(renderer, Recapping):
            renderer.skip_to(place.marks)
        else:
            state.carry_on(place.position, place.marks)
        return StreamedReply(pipeline.dispatcher, state, renderer, place)

    async def abort(self, http: Request) -> Response:
        pipeline, record = await self._response(http)
        if record.outcome is None:
            await fail_fast(pipeline.bus, lambda: pipeline.bus.send(record.abort()))
        return JsonResponse({"id": http.path_params["id"], "status": "ok"})

    async def end_thinking(self, http: Request) -> Response:
        pipeline, record = await self._response(http)
        if pipeline.card.markers is None:
            raise refusal("This model has no thinking markers. Set --reasoning-start and --reasoning-end.")
        if record.outcome is not None:
            raise _not_found("This response has ended.")
        order = EndThinkingReq(rid=record.rid, route=record.route, rids=record.sample_ids())
        await fail_fast(pipeline.bus, lambda: pipeline.bus.send(order))
        return JsonResponse({"id": http.path_params["id"], "status": "ok"})

    async def _response(self, http: Request) -> tuple[Pipeline, RequestRecord]:
        if (found := await self._models.response(http.path_params["id"])) is None:
            raise _not_found("There is no response with this id, or it is no longer kept.")
        return found


def _not_found(message: str) -> ApiError:
    return refusal(message, status=404, param="id", code="not_found")
