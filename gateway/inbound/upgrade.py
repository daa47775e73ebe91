"""Serves a request that offers another protocol as plain HTTP/1.1. Java's HTTP client offers h2c by default.

The parser stops after the head of such a request. Uvicorn would serve it with no body, and read a body that
came later as the next request. So a new parser is given the head without the offer, and then the rest.
"""

from typing import Any

from httptools import HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class _Parser(HttpRequestParser):
    rest: bytes | None = None
    """What followed the head at which it stopped."""

    def __init__(self, protocol: HttpToolsProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn sets its own.

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except HttpParserUpgrade as stop:
            self.rest = data[stop.args[0] :]


class NeverUpgraded(HttpToolsProtocol):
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
