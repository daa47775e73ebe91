"""Uvicorn's HTTP protocol with a limit on a request's head, which httptools would buffer without end."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenbus.gateway.limits import MAX_HEAD_BYTES

_EXPLANATION = b"The request's URL and headers are larger than %d KiB." % (MAX_HEAD_BYTES // 2**10)
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
) % (len(_EXPLANATION), _EXPLANATION)


class BoundedHeads(HttpToolsProtocol):
    _pending = 0
    """Bytes since the parser last had something for the application. Trailers count too."""

    def data_received(self, data: bytes) -> None:
        self._pending += len(data)
        super().data_received(data)
        if self._pending > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_REFUSAL)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._pending = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)
