"""/openapi.json, built at the first request for it from the routes and the types that they decode."""

from collections.abc import Sequence
from functools import cache

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tokenbus import __version__
from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.http.app import ApiRoute, BodyTypes, Dialect
from tokenbus.gateway.http.json_body import Json
from tokenbus.schemas.base import Failure

_ABOUT = (
    "Request bodies are given in full, and replies are those of OpenAI, Anthropic and SGLang. A null field "
    "counts as absent. A body that fits its schema may still be refused, as when two fields conflict."
)
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
_PREFIXES = {"common": "OpenAI", "openai": "OpenAI", "sglang": "SGLang"}
"""Dialects use the same names for different types, so a schema's name starts with its package's."""
_TEXT = {"type": "string"}


def with_description(dialects: Sequence[Dialect]) -> list[Dialect]:
    @cache
    def description() -> bytes:

        return msgspec.json.encode(describe(served))

    async def serve(http: Request) -> Response:
        return Response(description(), media_type="application/json")

    served = [
        *dialects,
        Dialect(openai_error_response, [ApiRoute("GET", "/openapi.json", serve, "This description")]),
    ]
    return served


def describe(dialects: Sequence[Dialect]) -> Json:
    paths: dict[str, Json] = {}
    schemas: Json = {}
    for dialect in dialects:
        error = msgspec.json.decode(dialect.error_response(Failure(message="What is wrong.")).body)
        for route in dialect.routes:
            for method in sorted((route.methods or set()) - {"HEAD"}):
                entry = _operation(route, error, schemas)
                if route.key in ("admin", "inspector"):
                    entry["description"] = "An admin route: it takes the server's --admin-key."
                paths.setdefault(route.path_format, {})[method.lower()] = entry
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenbus", "version": __version__, "description": _ABOUT},
        "security": [{}, *({name: []} for name in _KEYS)],
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
    }


def _operation(route: ApiRoute, error: object, schemas: Json) -> Json:
    events = " With `stream`, server-sent events." if route.streams else ""
    entry: Json = {
        "summary": route.summary,
        "parameters": [
            *(
                {"name": one, "in": "path", "required": True, "schema": _TEXT}
                for one in route.param_convertors
            ),
            *({"name": one, "in": "query", "schema": _TEXT} for one in route.query),
        ],
        "responses": {
            "2XX": {"description": f"The reply.{events}"},
            "4XX": {"description": "A refusal.", "content": {"application/json": {"example": error}}},
            "default": {"description": "Another outcome, such as a 503 that asks to try again."},
        },
    }
    if route.path.startswith("/ui/"):
        entry["x-internal"] = True
    if forms := [_form(form, schemas) for form in route.bodies]:
        content = {"application/json": {"schema": {"anyOf": forms} if forms[1:] else forms[0]}}
        if route.uploads:
            forms[0]["properties"]["file"] = {"type": "string", "format": "binary"}
            forms[0]["required"].append("file")
            content = {"multipart/form-data": {"schema": forms[0]}}
        entry["requestBody"] = {"required": all(one["required"] for one in forms), "content": content}
    return entry


def _form(form: BodyTypes, schemas: Json) -> Json:
    """One object with the fields of all its types. What they refer to is added to `schemas`."""
    properties: Json = {"model": _TEXT}
    required: list[str] = []
    for shape in form:
        package = shape.__module__.split(".")[3]
        if package == "batches":  # There, each line names its model.
            del properties["model"]
        prefix = _PREFIXES.get(package, package.title())
        _, found = msgspec.json.schema_components(
            [shape],
            ref_template=f"#/components/schemas/{prefix}{{name}}",
            schema_hook=lambda _: {"description": "Any value."},  # for `object`
        )
        own = found.pop(shape.__name__)
        properties |= own["properties"]
        required += own.get("required", [])
        schemas |= {prefix + name: schema for name, schema in found.items()}
    return {"type": "object", "properties": properties, "required": required}
