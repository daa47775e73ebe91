"""Answers an orchestrator's /live and /ready for one process, without the main thread or the broker.

/live is 503 when the process should be restarted, and /ready also while it starts, drains or has no broker.
Each connection has a thread of its own, so a slow client delays no other.
"""

import socket
import threading
import time
from collections import deque
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tokenbus.infra.process.lifecycle import Kind
from tokenbus.infra.process.listener import listen
from tokenbus.infra.settings import Settings

STUCK_AFTER = 10.0
CONNECTION_TIMEOUT = 5.0
"""Seconds after which a connection is cut, however it trickles, so that threads do not pile up."""


class Probe(ThreadingHTTPServer):
    def __init__(self, settings: Settings, port: int) -> None:
        """Starts to serve. Raises StartupError."""
        listener = listen(settings, port, "--probe-port")
        super().__init__((settings.host, port), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._state = "starting"
        self._connected = True
        self._last_report = time.monotonic()
        self._deadlines: deque[tuple[float, socket.socket]] = deque()
        threading.Thread(target=self.serve_forever, name="probe", daemon=True).start()

    def on_report(self, kind: Kind) -> None:
        """Take what the process would tell a supervisor."""
        if kind in ("connected", "disconnected"):  # no sign that its work goes on
            self._connected = kind == "connected"
            return
        self._last_report = time.monotonic()
        if kind in ("ready", "draining"):
            self._state = kind

    def answer(self, path: str) -> tuple[HTTPStatus, str]:
        if path not in ("/live", "/ready"):
            return HTTPStatus.NOT_FOUND, "ask /live or /ready"
        state = self._state
        if state == "ready" and time.monotonic() - self._last_report > STUCK_AFTER:
            state = "stuck"
        elif state == "ready" and not self._connected:
            state = "no broker"
        passes = state == "ready" if path == "/ready" else state != "stuck"
        return HTTPStatus.OK if passes else HTTPStatus.SERVICE_UNAVAILABLE, state

    def process_request(self, request: Any, client_address: Any) -> None:
        self._deadlines.append((time.monotonic() + CONNECTION_TIMEOUT, request))
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        while self._deadlines and self._deadlines[0][0] < time.monotonic():
            with suppress(OSError):  # most have been closed by now
                self._deadlines.popleft()[1].shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    server: Probe
    protocol_version = "HTTP/1.1"

    def handle(self) -> None:
        with suppress(OSError):  # a client that hangs up deserves no traceback
            super().handle()

    def do_GET(self) -> None:
        status, text = self.server.answer(self.path.partition("?")[0])
        self.send_response_only(status)
        self.send_header("content-type", "text/plain")
        self.send_header("content-length", str(len(text) + 1))
        self.send_header("connection", "close")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(f"{text}\n".encode())

    do_HEAD = do_OPTIONS = do_POST = do_GET  # load balancers differ in the method of their checks

    def log_message(self, *_: Any) -> None:
        pass
