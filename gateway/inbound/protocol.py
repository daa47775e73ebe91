"""Uvicorn's HTTP protocol with the two limits that it lacks.

It would buffer a request's head without end, and wait for ever for a client that has stopped reading.
"""

import asyncio

from tokenbus.gateway.inbound.upgrade import NeverUpgraded
from tokenbus.gateway.limits import MAX_HEAD_BYTES, MAX_UNREAD_SECONDS

_EXPLANATION = b"The request's URL and headers are larger than %d KiB." % (MAX_HEAD_BYTES // 2**10)
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
) % (len(_EXPLANATION), _EXPLANATION)


class BoundedProtocol(NeverUpgraded):
    _pending = 0
    """Bytes since the parser last had something for the application. Trailers count too."""
    _unread: asyncio.TimerHandle | None = None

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

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(None)

    def resume_writing(self) -> None:
        self._stop_watching()
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_watching()
        super().connection_lost(exc)

    def _watch_reader(self, unsent_before: int | None) -> None:
        if (unsent := self.transport.get_write_buffer_size()) == unsent_before:
            self.transport.abort()
        else:
            self._unread = self.loop.call_later(MAX_UNREAD_SECONDS, self._watch_reader, unsent)

    def _stop_watching(self) -> None:
        if self._unread is not None:
            self._unread.cancel()
