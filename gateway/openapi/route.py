"""/openapi.json. Nothing is imported or built for it until somebody asks."""

from collections.abc import Sequence
from functools import cache

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.openai.errors import error_response


def with_description(dialects: Sequence[Dialect]) -> list[Dialect]:
    @cache
    def description() -> bytes:
        from tokenbus.gateway.openapi.describe import describe

        return msgspec.json.encode(describe(served))

    async def serve(http: Request) -> Response:
        return Response(description(), media_type="application/json")

    served = [*dialects, Dialect(error_response, [Route("/openapi.json", serve)])]
    return served
