"""Who may call what.

With --api-key, every route but /health and the inspector's files needs a key. With either key set, admin
routes need --admin-key, which opens all other routes too.
"""

import base64
import binascii
import hashlib
import hmac
from typing import Literal

from starlette.requests import Request
from starlette.types import Scope

from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.schemas.base import Failure

Key = Literal["none", "api", "admin"]
"""Which key a route needs."""

_REFUSED = Failure(
    message="The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
    status=401,
    code="invalid_api_key",
)
_NOT_ADMIN = Failure(
    message="This route needs the server's --admin-key. Send it as `Authorization: Bearer KEY`.",
    status=401,
    code="invalid_admin_key",
)
_CLOSED = Failure(
    message="This route needs --admin-key, and the server was started without one.",
    status=403,
    code="admin_key_not_set",
)


class Keys:
    def __init__(self, api_key: str | None, admin_key: str | None) -> None:
        self._api, self._admin = (key and _digest(key.encode()) for key in (api_key, admin_key))

    def check(self, scope: Scope, *, key: Key) -> Failure | None:
        """The reason to refuse this request, or None."""
        admin = key == "admin"
        if key == "none" or not (self._api or (admin and self._admin)):
            return None
        offered = [_digest(one) for one in _offered(dict(scope["headers"]), basic=admin)]
        if self._admin and any(hmac.compare_digest(one, self._admin) for one in offered):
            return None
        if admin:
            return _NOT_ADMIN if self._admin else _CLOSED
        if self._api and any(hmac.compare_digest(one, self._api) for one in offered):
            return None
        return _REFUSED


def require_admin(http: Request) -> None:
    """For a route that is an admin route only with certain bodies. Raises ApiError."""
    keys: Keys = http.state.keys
    origin_check: OriginCheck = http.state.origin_check
    foreign = origin_check.check(http.headers, admin=True, only_reads=False)
    if failure := foreign or keys.check(http.scope, key="admin"):
        raise ApiError(failure)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time taken to compare them says nothing about the key's."""
    return hashlib.sha256(key).digest()


def _offered(headers: dict[bytes, bytes], *, basic: bool) -> list[bytes]:
    """Anthropic's clients send `x-api-key`, and a script may give the admin key as a Basic password."""
    scheme, _, value = headers.get(b"authorization", b"").partition(b" ")
    keys = [headers.get(b"x-api-key", b"")]
    if scheme.lower() == b"bearer":
        keys.append(value.strip())
    elif basic and scheme.lower() == b"basic":
        try:
            keys.append(base64.b64decode(value).partition(b":")[2])
        except binascii.Error:
            return keys
    return keys
