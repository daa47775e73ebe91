"""With an API key, every route but /health needs it."""

import hashlib
import hmac
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenbus.schemas.base import Failure

_REFUSED = Failure(
    message="The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
    status=401,
    code="invalid_api_key",
)


class RequireKey:
    def __init__(self, app: ASGIApp, key: str, render: Callable[[Failure], Response]) -> None:
        self._app, self._render = app, render
        self._digest = hashlib.sha256(key.encode()).digest()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = scope["path"] == "/health" or self._has_key(scope)
        app = self._app if allowed else self._render(_REFUSED)
        await app(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # Digests have one length, so the time taken says nothing about the key's.
        matches = hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest)
        return matches and scheme.lower() == b"bearer"
