"""Loads and unloads adapters, by SGLang's routes and by vLLM's.

Only executors read files. A load first has each of them check the folder, and enters the set only if they
all found the same adapter there. So a bad one leaves no trace.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from tokenbus.gateway.api.admin.control import confirmed
from tokenbus.gateway.api.common.errors import failure_response, openai_error_response, sglang_error_body
from tokenbus.gateway.api.common.options import UNSET, refuse_unsupported
from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.models.broadcast import ACK_TIMEOUT
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.infra.bus.state import change_adapters
from tokenbus.schemas.adapters import (
    MAX_ADAPTERS,
    MAX_NAME_LENGTH,
    Adapter,
    AdapterSet,
    ReadAdapterReqInput,
    SyncAdaptersReqInput,
    is_adapter_name,
)
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id

Action = Callable[[Pipeline, dict[str, Any]], Awaitable[str]]


class UnloadBody(Struct):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: Annotated[str, Meta(min_length=1, max_length=512)]
    load_inplace: bool = False
    """Replace the adapter of that name."""


class AdapterRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def dialects(self) -> list[Dialect]:
        def routes(prefix: str, serve: Callable[[Action, Request], Awaitable[Response]]) -> list[ApiRoute]:
            return [
                ApiRoute(
                    "POST",
                    f"{prefix}/{verb}_lora_adapter",
                    partial(serve, action),
                    f"{verb.title()} a LoRA adapter",
                    (body,),
                    key="admin",
                )
                for verb, action, body in [("load", self._load, LoadBody), ("unload", _unload, UnloadBody)]
            ]

        return [
            Dialect(_error_response, routes("", self._as_sglang)),
            Dialect(openai_error_response, routes("/v1", self._as_vllm)),
        ]

    async def _as_sglang(self, action: Action, http: Request) -> Response:
        pipeline, _ = await self._act(action, http)
        paths = {one.name: one.path for one in pipeline.adapters.loaded.adapters}
        return JsonResponse({"success": True, "error_message": "", "loaded_adapters": paths})

    async def _as_vllm(self, action: Action, http: Request) -> Response:
        return PlainTextResponse(f"Success: {(await self._act(action, http))[1]}")

    async def _act(self, action: Action, http: Request) -> tuple[Pipeline, str]:
        fields = await read_fields(http)
        pipeline = self._models.named(fields.get("model"), "generate")
        async with pipeline.adapters.changing:
            done = await action(pipeline, fields)
            order = SyncAdaptersReqInput(rid=new_request_id(), route=pipeline.route)
            return pipeline, done + confirmed([await pipeline.broadcaster.send(order)])

    async def _load(self, pipeline: Pipeline, fields: dict[str, Any]) -> str:
        refuse_unsupported(fields, {"pinned": UNSET})
        body = parse(fields, LoadBody)
        name = body.lora_name
        if not is_adapter_name(name):
            raise invalid("lora_name", f"expected 1 to {MAX_NAME_LENGTH} printable characters and no colon")
        if self._models.get(name):
            raise invalid("lora_name", "a model has that name")
        adapter = Adapter(name=name, path=body.lora_path, digest=await _read(pipeline, body))

        def add(old: AdapterSet) -> AdapterSet:
            if old.get(name) and not body.load_inplace:
                raise invalid("lora_name", f"`{name}` is loaded. Unload it first, or pass `load_inplace`")
            if len((new := old.changed(name, adapter)).adapters) > MAX_ADAPTERS:
                raise refusal(f"A model can have {MAX_ADAPTERS} adapters. Unload one first.")
            return new

        await _change(pipeline, add)
        return f"the adapter `{name}` is loaded."


async def _unload(pipeline: Pipeline, fields: dict[str, Any]) -> str:
    name = pipeline.adapters.named(parse(fields, UnloadBody).lora_name, "lora_name").name
    await _change(pipeline, lambda old: old.changed(name))
    return f"the adapter `{name}` is unloaded."


async def _read(pipeline: Pipeline, body: LoadBody) -> str:
    """The digest that the executors agree on."""
    if any(one.settings.get("enable_lora") is False for one in pipeline.membership.executors()):
        raise refusal("This server was started without --enable-lora.", code="lora_disabled")
    order = ReadAdapterReqInput(rid=new_request_id(), route=pipeline.route, path=body.lora_path)
    acks, problem = await pipeline.broadcaster.send(order), f"Cannot load the adapter `{body.lora_name}`"
    if acks.refused:
        message = f"{problem}: {acks.details[acks.refused[0]]}."
        raise refusal(message, param="lora_path", code="invalid_adapter")
    if acks.late:
        message = f"{problem}: {', '.join(acks.late)} did not read it in {ACK_TIMEOUT:.0f} s."
        raise refusal(message, status=504, code="unconfirmed")
    if not (digests := set(acks.details.values())):
        raise refusal(f"{problem}: no executor is ready.", status=503, code="model_unavailable")
    if len(digests) > 1:
        message = f"{problem}: the executors have different files at that path."
        raise refusal(message, status=409, param="lora_path", code="invalid_adapter")
    return digests.pop()


async def _change(pipeline: Pipeline, change: Callable[[AdapterSet], AdapterSet]) -> None:
    pipeline.adapters.note(*await fail_fast(pipeline.bus, partial(change_adapters, pipeline.bus, change)))


def _error_response(failure: Failure) -> Response:
    body = {"success": False, "error_message": failure.message} | sglang_error_body(failure)
    return failure_response(body, failure)
