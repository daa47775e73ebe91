"""The page's files, and the headers that confine it: it loads only from here, and nobody may frame it."""

from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.errors import refusal

_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # With no policy allowed, the browser refuses any innerHTML.
)
HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


class Files:
    def __init__(self) -> None:
        self._files = {
            file.name: (file.read_bytes(), kind)
            for file in (files("tokenbus.gateway.inspector") / "static").iterdir()
            if (kind := _TYPES.get(file.name.rpartition(".")[2]))
        }

    async def serve(self, http: Request) -> Response:
        if (name := http.path_params.get("name", "index.html")) not in self._files:
            raise refusal("The inspector has no such file.", status=404, code="not_found")
        content, kind = self._files[name]
        return Response(content, headers=HEADERS, media_type=kind)
