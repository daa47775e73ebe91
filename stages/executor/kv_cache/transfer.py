"""Moves a prompt's cache from one executor's main memory to another's, as the body of an HTTP reply.

The port gives out nothing but a cache that is on offer, once, for that offer's secret. The body is raw bytes,
which land in buffers that the receiver has sized by itself. Both sides run on threads of their own, and hold
the GIL only between reads or writes.
"""

import errno
import ipaddress
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Protocol

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.pools import CacheTicket

SOCKET_TIMEOUT = 3.0
"""Seconds without progress, after which the other side counts as frozen."""
MIN_RATE = 2**22
"""Bytes a second. A slower transfer is given up."""
PIECE_BYTES = 4 * 2**20
MAX_STRANGERS = 32
"""The most open connections that have shown no secret. One more cuts the oldest."""


class Bulk(Protocol):
    def buffers(self) -> Sequence[memoryview]:
        """Its bytes, in order. It may wait until they are there."""


class TransferServer(ThreadingHTTPServer):
    def __init__(self, host: str, port: int) -> None:
        """Starts to serve. Port 0 takes a free one. Raises StartupError."""
        listener = _listen(host, port)
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._offers: dict[str, Bulk] = {}
        self._strangers: dict[socket.socket, None] = {}
        threading.Thread(target=self.serve_forever, name="transfer", daemon=True).start()

    def offer(self, cache: Bulk) -> CacheTicket:
        host, port = self.socket.getsockname()[:2]
        self._offers[secret := secrets.token_urlsafe(32)] = cache
        return CacheTicket(host=host, port=port, secret=secret)

    def withdraw(self, ticket: CacheTicket) -> None:
        self._offers.pop(ticket.secret, None)

    def redeem(self, secret: str, connection: socket.socket) -> Bulk | None:
        if (cache := self._offers.pop(secret, None)) is not None:
            self._strangers.pop(connection, None)
        return cache

    def process_request(self, request: Any, client_address: Any) -> None:
        self._strangers[request] = None
        for stranger in list(self._strangers)[:-MAX_STRANGERS]:
            with suppress(OSError):
                stranger.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        self._strangers.pop(request, None)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: TransferServer

    def handle(self) -> None:
        self.connection.settimeout(SOCKET_TIMEOUT)
        with suppress(OSError):  # The receiver has hung up or frozen, and will prefill by itself.
            super().handle()

    def do_GET(self) -> None:
        secret = self.headers.get("authorization", "").removeprefix("Bearer ")
        cache = self.server.redeem(secret, self.connection)
        buffers = () if cache is None else cache.buffers()
        self.send_response_only(HTTPStatus.UNAUTHORIZED if cache is None else HTTPStatus.OK)
        self.send_header("content-length", str(sum(map(len, buffers))))
        self.end_headers()
        for piece in _pieces(buffers):
            self.wfile.write(piece)

    def log_message(self, *_: Any) -> None:
        pass


def fetch(ticket: CacheTicket, into: Bulk, cancelled: threading.Event) -> str | None:
    """Fill the buffers, or return what went wrong. An exception's traceback would keep them alive."""
    size = sum(map(len, buffers := into.buffers()))
    deadline = time.monotonic() + SOCKET_TIMEOUT + size / MIN_RATE
    try:
        with closing(HTTPConnection(ticket.host, ticket.port, timeout=SOCKET_TIMEOUT)) as connection:
            connection.request("GET", "/", headers={"authorization": f"Bearer {ticket.secret}"})
            with connection.getresponse() as reply:
                if reply.status != HTTPStatus.OK or reply.length != size:
                    return f"its port answered {reply.status}, with {reply.length} bytes"
                for piece in _pieces(buffers):
                    if time.monotonic() > deadline:
                        return "the transfer is too slow"
                    if cancelled.is_set() or reply.readinto(piece) != len(piece):
                        return "the transfer was cut short"
    except (OSError, HTTPException, ValueError) as error:
        return f"{error!r} from {ticket.host}, port {ticket.port}"
    return None


def _pieces(buffers: Sequence[memoryview]) -> Iterator[memoryview]:
    for buffer in buffers:
        for start in range(0, len(buffer), PIECE_BYTES):
            yield buffer[start : start + PIECE_BYTES]


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise StartupError(
                f"--transfer-host {host} is no one address. Give the one that decode executors reach."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
            raise StartupError(
                f"Cannot listen on port {port} ({error}). Give another --transfer-port."
            ) from None
        raise StartupError(
            f"{host} is not an address of this machine. Give another --transfer-host."
        ) from None
