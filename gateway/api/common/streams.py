"""/v1/streams/{id}: resuming or ending a response, whatever its dialect and whichever gateway took it."""

from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.common.progress import Progress
from tokenbus.gateway.api.common.reply import StreamedReply, WholeReply
from tokenbus.gateway.api.common.submit import follow, read_back
from tokenbus.gateway.dispatch.resume import parse_event_id
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.http.app import ApiRoute
from tokenbus.gateway.http.auth import tenant_of
from tokenbus.gateway.http.json_body import JsonResponse
from tokenbus.gateway.http.sse import NumberedEvents, Renderer, StatefulRenderer
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.schemas.control import EndThinkingReq
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import RequestRecord

Resumer = Callable[[Request, Pipeline, RequestRecord, bool], Awaitable[Response]]
"""Replies with an earlier request's output. The flag asks for a stream."""


class StreamRoutes:
    def __init__(self, models: ModelRegistry, resumers: Mapping[str, Resumer]) -> None:
        """`resumers` are by the prefix of their dialect's response ids."""
        self._models, self._resumers, self._progress = models, resumers, Progress()

    def routes(self) -> list[ApiRoute]:
        return [
            ApiRoute(
                "GET",
                "/v1/streams/{id}",
                self.resume,
                "Resume a response",
                query=["stream", "wait"],
                streams=True,
            ),
            ApiRoute("DELETE", "/v1/streams/{id}", self.abort, "Abort a response"),
            ApiRoute(
                "POST", "/v1/streams/{id}/end_thinking", self.end_thinking, "Close a response's thinking"
            ),
        ]

    async def resume(self, http: Request) -> Response:
        pipeline, record = await self._response(http)
        if record.lifetime == "plain":
            raise _not_found("This response cannot be resumed, since its request had no `resumable: true`.")
        waits = _switch(http, "wait", default=True)
        streamed = _switch(http, "stream", default=waits)
        if not streamed and http.headers.get("last-event-id"):
            raise invalid("Last-Event-ID", "it cannot be combined with `stream=false`")
        if not waits:
            if streamed:
                raise invalid("wait", "`false` cannot be combined with `stream=true`")
            if record.outcome is None and not await self._progress.has_ended(
                http, pipeline, record, due=False
            ):
                return JsonResponse({"id": record.response_id, "status": "in_progress"}, 202)
        return await self._resumers[record.id_prefix](http, pipeline, record, streamed)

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
        if (found := await self._models.response(http.path_params["id"], tenant_of(http))) is None:
            raise _not_found("There is no response with this id, or it is no longer kept.")
        return found


def resumer_by_event_id(make_renderer: Callable[[ReqState, ModelCard], Renderer]) -> Resumer:
    """For a dialect whose event ids hold a `ResumePoint`."""

    async def resume(http: Request, pipeline: Pipeline, record: RequestRecord, stream: bool) -> Response:
        state = await read_back(pipeline, record)
        renderer, point = make_renderer(state, pipeline.card), None
        if last_id := http.headers.get("last-event-id"):
            point = parse_event_id(record.secret, last_id)
            if point.closed:  # All that the client can lack is the last event, whatever the outcome was.
                rest = NumberedEvents(state, renderer, record.secret, point).done()
                return Response(rest, media_type="text/event-stream") if rest else Response(status_code=204)
            if isinstance(renderer, StatefulRenderer):
                renderer.skip_to(point.marks)
            else:
                state.resume_at(point.position, point.marks)
        async with follow(pipeline, state, http.receive) as opened:
            return StreamedReply(opened, renderer, point) if stream else WholeReply(opened, renderer)

    return resume


def _switch(http: Request, name: str, *, default: bool) -> bool:
    if (given := http.query_params.get(name)) not in (None, "true", "false"):
        raise invalid(name, "expected `true` or `false`")
    return default if given is None else given == "true"


def _not_found(message: str) -> ApiError:
    return refusal(message, status=404, param="id", code="not_found")
