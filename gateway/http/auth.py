"""Who may call what, and as which tenant.

With --api-key, every route but /health and the inspector's files needs a key. With either flag set, admin
routes need --admin-key, which opens all other routes too. The inspector's data always needs a key: the admin
key, or else one that was made for the inspector and opens nothing else.
"""

import base64
import binascii
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from starlette.requests import Request
from starlette.types import Scope

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.schemas.base import Failure
from tokenbus.schemas.tenants import ADMIN, ANONYMOUS

Key = Literal["none", "api", "admin", "inspector"]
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
_NOT_SIGNED_IN = Failure(
    message="The inspector needs its key. Open the link that the server printed when it started.",
    status=401,
    code="invalid_admin_key",
)
_CLOSED = Failure(
    message="This route needs --admin-key, and the server was started without one.",
    status=403,
    code="admin_key_not_set",
)


BATCH_LINE = "tokenbus.batch_line"
"""The key of a `BatchLine` in an ASGI scope. No client can set it."""


@dataclass
class BatchLine:
    """Stands in for the API key of a call that the gateway makes to itself, for a line of a batch."""

    tenant: str
    on_accepted: Callable[[], None]
    state: ReqState | None = None

    def was_aborted(self) -> bool:
        samples = self.state.samples if self.state else ()
        return any(sample.finish and sample.finish.reason == "abort" for sample in samples)


class Keys:
    def __init__(
        self, tenants: Mapping[str, str], admin_key: str | None = None, inspector_key: str | None = None
    ) -> None:
        """`tenants` has the name of each API key."""
        self.tenants = list(tenants.values())
        self._tenants = {_digest(key.encode()): tenant for key, tenant in tenants.items()}
        self._admin, self._inspector = (key and _digest(key.encode()) for key in (admin_key, inspector_key))

    def check(self, scope: Scope, *, key: Key) -> str | Failure:
        """The caller's tenant, or the reason to refuse the request."""
        if key == "none":
            return ANONYMOUS
        if key == "api" and isinstance(line := scope.get(BATCH_LINE), BatchLine):
            return line.tenant
        offered = [_digest(one) for one in _offered(dict(scope["headers"]), basic=key != "api")]
        if self._admin in offered:
            return ADMIN
        if key == "api":
            known = (self._tenants[one] for one in offered if one in self._tenants)
            return next(known, _REFUSED) if self._tenants else ANONYMOUS
        if self._admin:
            return _NOT_ADMIN
        if key == "admin":
            return _CLOSED if self._tenants else ANONYMOUS
        if self._inspector:
            return ADMIN if self._inspector in offered else _NOT_SIGNED_IN
        return _CLOSED


def tenant_of(http: Request) -> str:
    tenant: str = http.state.tenant
    return tenant


def all_tenants(http: Request) -> list[str]:
    """The names of the server's API keys, in the order in which the keys were given."""
    keys: Keys = http.state.keys
    return keys.tenants


def require_admin(http: Request) -> None:
    """For a route that is an admin route only with certain bodies. Raises ApiError."""
    keys: Keys = http.state.keys
    origin_check: OriginCheck = http.state.origin_check
    foreign = origin_check.check(http.headers, admin=True, only_reads=False)
    if isinstance(failure := foreign or keys.check(http.scope, key="admin"), Failure):
        raise ApiError(failure)


def _digest(key: bytes) -> bytes:
    """Only digests are compared, so the time that takes says nothing about a key."""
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
