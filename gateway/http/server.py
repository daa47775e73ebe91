"""Uvicorn, with the limits that its HTTP protocol lacks, and a shutdown that drains open replies."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import uvicorn
from httptools import HttpParserUpgrade, HttpRequestParser
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenbus.gateway.limits import MAX_HEAD_BYTES, MAX_UNREAD_SECONDS
from tokenbus.infra.process.listener import BACKLOG

_EXPLANATION = b"The request's URL and headers are larger than %d KiB." % (MAX_HEAD_BYTES // 2**10)
_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: text/plain\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
) % (len(_EXPLANATION), _EXPLANATION)

IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and proxies keep an idle connection, so that they close it first."""

LAST_REQUEST_SECONDS = 0.1
"""Time for a connection that was just accepted to send its request, which would otherwise be dropped."""

PAUSED_DRAIN_SECONDS = 5.0

FLUSH_TIMEOUT = 1.0
"""Time for error events to be written, and then again for the last aborts and records to be stored."""


class _Parser(HttpRequestParser):
    rest: bytes | None = None
    """The bytes after the head at which the parser stopped."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn sets its own.

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except HttpParserUpgrade as stop:
            self.rest = data[stop.args[0] :]


class NeverUpgraded(HttpToolsProtocol):
    """Serves a request that offers another protocol as plain HTTP/1.1. Java's client offers h2c by default.

    The parser stops after the head of such a request. Uvicorn would serve it with no body, and read a body
    that came later as the next request. So a new parser is given the head without the offer, then the rest.
    """

    parser: _Parser

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parser = _Parser(self)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        while self.parser.rest is not None:
            again = self._head_without_offer() + self.parser.rest
            self.parser = _Parser(self)
            super().data_received(again)

    def on_headers_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_headers_complete()
        elif b"upgrade" not in dict(self.headers):
            raise ValueError("CONNECT asks for a tunnel")  # Uvicorn answers 400, and closes.

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _head_without_offer(self) -> bytes:
        start = b"%b %b HTTP/%b" % (
            self.parser.get_method(),
            self.url,
            self.parser.get_http_version().encode(),
        )
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([start, *headers, b"", b""])


class BoundedProtocol(NeverUpgraded):
    """Uvicorn would buffer a head without end, and wait for ever for a client that has stopped reading."""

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


class HttpServer(uvicorn.Server):
    def __init__(
        self, app: ASGIApp, drain_timeout: float, give_up: Callable[[], None], paused: Callable[[], bool]
    ) -> None:
        config = uvicorn.Config(
            app,
            http=BoundedProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        )
        super().__init__(config)
        self._drain_timeout, self._give_up, self._paused = drain_timeout, give_up, paused

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await asyncio.sleep(LAST_REQUEST_SECONDS)
        drained = asyncio.create_task(super().shutdown(sockets))
        brief = min(self._drain_timeout, PAUSED_DRAIN_SECONDS)
        await asyncio.wait([drained], timeout=brief)
        if not self._paused():
            await asyncio.wait([drained], timeout=self._drain_timeout - brief)
        self._give_up()
        await asyncio.wait([drained], timeout=FLUSH_TIMEOUT)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await drained

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would raise the signal again once it has stopped, and the exit would not be clean."""
        return nullcontext()
