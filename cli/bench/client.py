"""A bare HTTP client: a connection a request, and a callback for each piece of the reply.

General clients spend more on an event than a fast server does, and would measure themselves.
"""

import asyncio
import ssl
import time
from collections.abc import Callable
from functools import cache
from typing import TypeVar
from urllib.parse import quote, urlsplit

import httptools
import msgspec

from tokenbus.cli.bench import BenchError

T = TypeVar("T")

SILENCE_TIMEOUT = 300
"""Seconds that a server may stay silent."""
EXCERPT = 400


class Endpoint:
    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url)
            self._tls = parts.scheme == "https"
            self._port = parts.port or (443 if self._tls else 80)
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
                raise ValueError
        except ValueError:
            raise BenchError("--base-url must look like http://127.0.0.1:8000.") from None
        if api_key and not api_key.isprintable():
            raise BenchError("--api-key has a control character.")
        self._host, self._origin = parts.hostname, f"{parts.scheme}://{parts.netloc}"
        self._root = quote(parts.path.rstrip("/").removesuffix("/v1"), safe="/%:@")
        self._headers = f"host: {parts.netloc}\r\nconnection: close\r\ncontent-type: application/json\r\n"
        if api_key:
            self._headers += f"authorization: Bearer {api_key}\r\n"

    async def send(self, path: str, body: bytes, receive: Callable[[bytes], None]) -> None:
        """POST the body, or GET if it is empty. `receive` sees only a reply whose status is 200."""
        loop, path = asyncio.get_running_loop(), self._root + path
        method = "POST" if body else "GET"
        head = f"{method} {path} HTTP/1.1\r\n{self._headers}content-length: {len(body)}\r\n\r\n"
        try:
            transport, reply = await loop.create_connection(
                lambda: _Reply(receive), self._host, self._port, ssl=_tls_context() if self._tls else None
            )
            try:
                transport.write(head.encode() + body)
                await reply.end()
            finally:
                transport.abort()
        except (OSError, UnicodeError, httptools.HttpParserError, BenchError) as error:
            raise BenchError(f"{self._origin}{path}: {error}") from None

    async def ask(self, path: str, body: object, kind: type[T]) -> T:
        reply = bytearray()
        await self.send(path, b"" if body is None else msgspec.json.encode(body), reply.extend)
        try:
            return msgspec.json.decode(reply, type=kind)
        except msgspec.DecodeError as error:
            raise BenchError(f"{self._origin}{self._root}{path}: unexpected reply: {error}") from None


def excerpt(data: bytes) -> str:
    """A server's words, made fit for one line of a terminal."""
    return "".join(char if char.isprintable() else " " for char in data[:EXCERPT].decode(errors="replace"))


@cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()


class _Reply(asyncio.Protocol):
    """The `on_` methods are the parser's callbacks."""

    def __init__(self, receive: Callable[[bytes], None]) -> None:
        self._receive = receive
        self._parser = httptools.HttpResponseParser(self)
        self._status = 0
        self._refusal = b""
        self._heard = time.monotonic()
        self._ended: asyncio.Future[BaseException | None] = asyncio.Future()

    async def end(self) -> None:
        while not self._ended.done():
            if (left := self._heard + SILENCE_TIMEOUT - time.monotonic()) <= 0:
                raise BenchError(f"the server was silent for {SILENCE_TIMEOUT} s")
            await asyncio.wait([self._ended], timeout=left)
        if error := self._ended.result():
            raise error
        if self._status != 200:
            raise BenchError(f"HTTP {self._status}: {excerpt(self._refusal)}" if self._status else "no reply")

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            self._finish(error.__context__ or error)
        except httptools.HttpParserError as error:
            self._finish(error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(exc)

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        if self._status == 200:
            self._receive(data)
        else:
            self._refusal = (self._refusal + data)[:EXCERPT]

    def on_message_complete(self) -> None:
        self._finish(None)

    def _finish(self, error: BaseException | None) -> None:
        if not self._ended.done():
            self._ended.set_result(error)
