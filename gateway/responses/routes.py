"""/v1/responses: making a response, and all that can be done with a stored one."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.blocks.render import Json, last_event, reply_with
from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound.body import parse, read_fields
from tokenbus.gateway.openai import errors
from tokenbus.gateway.openai.unsupported import refuse_unsupported
from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.adapters import model_name, with_adapter
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.responses.context import Context
from tokenbus.gateway.responses.options import UNSUPPORTED, ResponsesBody
from tokenbus.gateway.responses.render import ID_PREFIX, ResponseRenderer
from tokenbus.gateway.responses.store import Store, Stored, storing
from tokenbus.gateway.responses.tools import Toolbox
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.base import Failure
from tokenbus.schemas.records import RequestRecord

_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning.effort"}
"""The tokenizer blames fields by their names in chat."""


class Page(Struct):
    after: str | None = None
    limit: str = "20"
    order: Literal["asc", "desc"] = "desc"


class Retrieval(Struct):
    stream: Literal["true", "false", "True", "False"] = "false"


class ResponsesRoutes:
    def __init__(self, models: Models) -> None:
        self._models, self._store = models, Store(models)

    def dialect(self) -> Dialect:
        routes = [
            Route("/v1/responses", self.create, methods=["POST"]),
            Route("/v1/responses/input_tokens", self.count_tokens, methods=["POST"]),
            Route("/v1/responses/{id}", self.retrieve, methods=["GET"]),
            Route("/v1/responses/{id}", self.delete, methods=["DELETE"]),
            Route("/v1/responses/{id}/cancel", self.cancel, methods=["POST"]),
            Route("/v1/responses/{id}/input_items", self.input_items, methods=["GET"]),
        ]
        return Dialect(_error_response, routes, resumers={ID_PREFIX: self._resume})

    async def create(self, http: Request) -> Response:
        pipeline, adapter, fields, body = await self._read(http)
        items = await Context(self._store, http).items(body)
        tools = Toolbox(body.tools, items)
        prompt = await pipeline.images.load(body.prompt(items, tools))
        request, view = body.translate(pipeline.route, prompt), body.view(fields, tools)
        state = pipeline.track(
            http,
            with_adapter(request, adapter),
            ID_PREFIX,
            lifetime=body.lifetime,
            labels=body.labels(request),
        )
        if body.store:
            renderer = storing(pipeline, state, view, items)
        else:
            renderer = ResponseRenderer(view, state, model_name(state.record, pipeline.card), None)
        return reply_with(pipeline.dispatcher, renderer, stream=body.stream)

    async def count_tokens(self, http: Request) -> Response:
        pipeline, _, _, body = await self._read(http)
        items = await Context(self._store, http).items(body)
        prompt = body.prompt(items, Toolbox(body.tools, items))
        info = await pipeline.tokenize(http, await pipeline.images.load(prompt), body.thinking_options())
        return JsonResponse({"object": "response.input_tokens", "input_tokens": info.num_tokens})

    async def retrieve(self, http: Request) -> Response:
        stored = await self._store.find(http.path_params["id"])
        if parse(dict(http.query_params), Retrieval).stream.lower() == "true":
            return await _again(http, stored, stream=True)
        if "starting_after" in http.query_params:
            raise invalid("starting_after", "it needs `stream=true`")
        return JsonResponse(await self._store.current(http, stored))

    async def cancel(self, http: Request) -> Response:
        stored = await self._store.find(http.path_params["id"])
        await stored.abort()
        return JsonResponse(await self._store.current(http, stored, aborted=True))

    async def delete(self, http: Request) -> Response:
        await (await self._store.find(http.path_params["id"])).delete()
        return JsonResponse({"id": http.path_params["id"], "object": "response", "deleted": True})

    async def input_items(self, http: Request) -> Response:
        page = parse(dict(http.query_params), Page)
        if not re.fullmatch(r"[1-9][0-9]?|100", page.limit):
            raise invalid("limit", "expected a number from 1 to 100")
        items = (await self._store.find(http.path_params["id"])).items[:: 1 if page.order == "asc" else -1]
        if page.after is not None:
            ends = {item["id"]: end for end, item in enumerate(items, 1)}
            if page.after not in ends:
                raise invalid("after", "the response has no input item with this id")
            items = items[ends[page.after] :]
        data = items[: int(page.limit)]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        more = len(items) > len(data)
        return JsonResponse(
            {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}
        )

    async def _read(self, http: Request) -> tuple[Pipeline, Adapter | None, Json, ResponsesBody]:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen(fields, "generate")
        refuse_unsupported(fields, also=UNSUPPORTED)
        return pipeline, adapter, fields, parse(fields, ResponsesBody).settled()

    async def _resume(self, http: Request, _: Pipeline, record: RequestRecord, stream: bool) -> Response:
        return await _again(http, await self._store.find(ID_PREFIX + record.rid, "id"), stream=stream)


async def _again(http: Request, stored: Stored, *, stream: bool) -> Response:
    renderer = await stored.reader()
    renderer.after = last_event(http)
    return reply_with(stored.pipeline.dispatcher, renderer, stream=stream)


def _error_response(failure: Failure) -> Response:
    if failure.code not in ("invalid_value", "unsupported_parameter"):
        failure = replace(failure, param=_PARAMS.get(failure.param or "", failure.param))
    return errors.error_response(failure)
