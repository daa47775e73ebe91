"""Keeps web pages of other origins out.

A browser lets any page send requests to any address that it can reach, loopback included, and adds the
Basic password that it remembers. It also says where each came from, which is what is judged here. Other
clients say nothing of the kind, and pass.

A page can also point its own DNS name at this server, and so become the same origin. Only the Host header
gives that away.
"""

import ipaddress
from dataclasses import dataclass
from typing import Self

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from tokenbus.infra.settings import ANY, Settings
from tokenbus.schemas.base import Failure

_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")
"""Nobody can register a name under these. Containers call their host and their services by them."""


@dataclass(frozen=True)
class OriginCheck:
    origins: frozenset[str] = frozenset()
    hosts: frozenset[str] = frozenset({ANY})

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Hosts are checked whatever the server listens on: a container's 0.0.0.0 is often a laptop's
        loopback.
        """
        hosts = settings.allowed_hosts
        if not hosts and settings.api_key:
            hosts = frozenset({ANY})
        return cls(settings.allowed_origins, hosts | {settings.host.lower()})

    def check(self, headers: Headers, *, admin: bool, only_reads: bool) -> Failure | None:
        """The reason to refuse this request, or None."""
        if not self._answers_to(name := _name_in(headers.get("host", ""))):
            message = (
                f"This server does not answer to the name `{name:.200}`, since a web page could have "
                "pointed it here. If the name is yours, start the server with it in --allowed-hosts."
            )
            return Failure(message=message, status=403, code="host_not_allowed")
        if not _is_foreign(headers, only_reads=only_reads):
            return None
        if not admin and self.allows(headers):
            return None
        origin = headers.get("origin")
        who = f"a web page at `{origin:.200}`" if origin else "a web page, or may have"
        advice = (
            "Admin routes are closed to other origins. Call this one from a program, such as curl."
            if admin
            else "If the page is yours, start the server with its origin in --allowed-origins."
        )
        return Failure(
            message=f"This request came from {who}. {advice}", status=403, code="origin_not_allowed"
        )

    def allows(self, headers: Headers) -> bool:
        return "origin" in headers and (ANY in self.origins or headers["origin"] in self.origins)

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """The application for allowed origins: it answers their preflights, and lets their pages read
        replies.
        """
        return CORSMiddleware(
            app,
            allow_origins=self.origins,
            allow_methods=[ANY],
            allow_headers=[ANY],
            allow_private_network=True,
            expose_headers=[ANY],
        )

    def _answers_to(self, name: str) -> bool:
        """A stranger can point only a public DNS name here. Such a name has a dot, and is no address."""
        if ANY in self.hosts or name in self.hosts or "." not in name or name.endswith(_PRIVATE_SUFFIXES):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _name_in(host: str) -> str:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return name.lower().removesuffix(".")


def _is_foreign(headers: Headers, *, only_reads: bool) -> bool:
    if site := headers.get("sec-fetch-site"):
        followed_link = only_reads and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not followed_link
    # Browsers send that only over HTTPS and to loopback. A page cannot forge a proxy's header unasked.
    if origin := headers.get("origin"):
        return origin.partition("://")[2] not in (headers.get("host"), headers.get("x-forwarded-host"))
    # An image or a link has no Origin either. Its page cannot read the reply, or disguise the browser.
    return not only_reads and "accept-language" in headers and _is_browser(headers)


def _is_browser(headers: Headers) -> bool:
    return headers.get("user-agent", "").startswith("Mozilla/")
