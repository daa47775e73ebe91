"""/v1/responses: making a response, and all that can be done with a stored one."""

import re
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.common.content_blocks import block_reply, resume_blocks
from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.api.common.options import refuse_unsupported
from tokenbus.gateway.api.common.streams import Resumer
from tokenbus.gateway.api.common.submit import is_private, submit, tokenize
from tokenbus.gateway.api.responses.items import Toolbox
from tokenbus.gateway.api.responses.protocol import UNSUPPORTED, ResponsesBody
from tokenbus.gateway.api.responses.render import ID_PREFIX, ResponseRenderer
from tokenbus.gateway.api.responses.store import Context, Store, Stored, store_input
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.json_body import Json, JsonResponse, parse, read_fields
from tokenbus.gateway.models.adapters import model_name, with_adapter
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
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
    def __init__(self, models: ModelRegistry) -> None:
        self._models, self._store = models, Store(models)

    def dialect(self) -> Dialect:
        body, stored = (ResponsesBody,), "/v1/responses/{id}"
        retrieval, paging = (*Retrieval.__struct_fields__, "starting_after"), Page.__struct_fields__
        counts = "Count a response's input tokens"
        routes = [
            ApiRoute("POST", "/v1/responses", self.create, "Create a response", body, streams=True),
            ApiRoute("POST", "/v1/responses/input_tokens", self.count_tokens, counts, body),
            ApiRoute("GET", stored, self.retrieve, "Read a stored response", query=retrieval, streams=True),
            ApiRoute("DELETE", stored, self.delete, "Delete a stored response"),
            ApiRoute("POST", f"{stored}/cancel", self.cancel, "Cancel a stored response"),
            ApiRoute(
                "GET", f"{stored}/input_items", self.input_items, "List a response's input", query=paging
            ),
        ]
        return Dialect(_error_response, routes)

    def resumers(self) -> dict[str, Resumer]:
        return {ID_PREFIX: self._resume}

    async def create(self, http: Request) -> Response:
        pipeline, adapter, fields, body = await self._read(http)
        items = await Context(self._store, http).items(body)
        tools = Toolbox(body.tools, items)
        prompt = await pipeline.images.load(body.prompt(items, tools))
        # Even where nothing is kept, a response that outlives its client must be found while it runs.
        stores = body.lifetime != "plain" or not is_private(pipeline, http)
        request, view = (
            with_adapter(body.translate(pipeline.route, prompt), adapter),
            body.view(fields if stores else fields | {"store": False}, tools),
        )
        labels = body.labels(request)
        async with submit(
            pipeline, http, request, ID_PREFIX, lifetime=body.lifetime, labels=labels
        ) as opened:
            state = opened.state
            keep = (
                await store_input(pipeline, state, view, items) if stores and not state.reads_back else None
            )
            renderer = ResponseRenderer(view, state, model_name(state.record, pipeline.card), keep)
            return block_reply(opened, renderer, stream=body.stream)

    async def count_tokens(self, http: Request) -> Response:
        pipeline, _, _, body = await self._read(http)
        items = await Context(self._store, http).items(body)
        prompt = body.prompt(items, Toolbox(body.tools, items))
        info = await tokenize(pipeline, http, await pipeline.images.load(prompt), body.thinking_options())
        return JsonResponse({"object": "response.input_tokens", "input_tokens": info.num_tokens})

    async def retrieve(self, http: Request) -> Response:
        stored = await self._store.find(http, http.path_params["id"])
        if parse(dict(http.query_params), Retrieval).stream.lower() == "true":
            return await _again(http, stored, stream=True)
        if "starting_after" in http.query_params:
            raise invalid("starting_after", "it needs `stream=true`")
        return JsonResponse(await self._store.current(http, stored))

    async def cancel(self, http: Request) -> Response:
        stored = await self._store.find(http, http.path_params["id"])
        await stored.abort()
        return JsonResponse(await self._store.current(http, stored, aborted=True))

    async def delete(self, http: Request) -> Response:
        await (await self._store.find(http, http.path_params["id"])).delete()
        return JsonResponse({"id": http.path_params["id"], "object": "response", "deleted": True})

    async def input_items(self, http: Request) -> Response:
        page = parse(dict(http.query_params), Page)
        if not re.fullmatch(r"[1-9][0-9]?|100", page.limit):
            raise invalid("limit", "expected a number from 1 to 100")
        items = (await self._store.find(http, http.path_params["id"])).items[
            :: 1 if page.order == "asc" else -1
        ]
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
        refuse_unsupported(fields, UNSUPPORTED)
        return pipeline, adapter, fields, parse(fields, ResponsesBody).normalized()

    async def _resume(self, http: Request, _: Pipeline, record: RequestRecord, stream: bool) -> Response:
        return await _again(http, await self._store.find(http, ID_PREFIX + record.rid, "id"), stream=stream)


async def _again(http: Request, stored: Stored, *, stream: bool) -> Response:
    return await resume_blocks(http, stored.pipeline, await stored.reader(), stream=stream)


def _error_response(failure: Failure) -> Response:
    if failure.code not in ("invalid_value", "unsupported_parameter"):
        failure = replace(failure, param=_PARAMS.get(failure.param or "", failure.param))
    return openai_error_response(failure)
