"""A process's own answer to an orchestrator. It has a thread of its own, and does not ask the broker.

/live is 503 when the process should be restarted, and /ready also while it starts, drains or has no broker.
"""

import socket
import threading
import time
from contextlib import suppress

from tokenbus.infra.process.lifecycle import Kind
from tokenbus.infra.process.listener import listen
from tokenbus.infra.settings import Settings

STUCK_AFTER = 10.0


class Probe:
    def __init__(self, settings: Settings, port: int) -> None:
        self._state = "starting"
        self._connected = True
        self._heard = time.monotonic()
        self._listener = listen(settings, port, "--probe-port")
        threading.Thread(target=self._serve, name="probe", daemon=True).start()

    def note(self, kind: Kind) -> None:
        """Take what the process would tell a supervisor."""
        if kind in ("connected", "disconnected"):  # no sign that its work goes on
            self._connected = kind == "connected"
            return
        self._heard = time.monotonic()
        if kind in ("ready", "draining"):
            self._state = kind

    def _serve(self) -> None:
        while True:
            with suppress(OSError), self._listener.accept()[0] as connection:
                self._answer(connection)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(0.5)
        head = b""
        while b"\r\n\r\n" not in head and len(head) < 8192 and (more := connection.recv(8192)):
            head += more
        path = head.partition(b" ")[2].partition(b" ")[0].partition(b"?")[0]
        stuck = self._state == "ready" and time.monotonic() - self._heard > STUCK_AFTER
        state = "stuck" if stuck else self._state
        if state == "ready" and not self._connected:
            state = "no broker"
        if path not in (b"/live", b"/ready"):
            status, state = "404 Not Found", "ask /live or /ready"
        elif state == "ready" or (path == b"/live" and not stuck):
            status = "200 OK"
        else:
            status = "503 Service Unavailable"
        headers = f"content-type: text/plain\r\ncontent-length: {len(state) + 1}\r\nconnection: close"
        connection.sendall(f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{state}\n".encode())
