"""A listening socket. `serve` binds the HTTP one, so that connections wait while a gateway restarts."""

import errno
import os
import socket

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings

LISTENER_FD = "TOKENBUS_INTERNAL_LISTENER_FD"
BACKLOG = 4096


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            problem = f"Port {port} on {host} is already in use. Stop what uses it, or give another {flag}."
        elif code == errno.EACCES:
            problem = f"This user may not listen on port {port}. Give a {flag} above 1023."
        else:
            problem = f"{host} is not an address of this machine. Give another --host, such as 127.0.0.1."
        raise StartupError(problem) from None


def gateway_listener(settings: Settings) -> socket.socket:
    """The supervisor's socket, which all of its gateways share, or else a new one."""
    if LISTENER_FD in os.environ:
        return socket.socket(fileno=int(os.environ[LISTENER_FD]))
    return listen(settings.host, settings.port)
