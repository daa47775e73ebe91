"""A listening socket. `serve` binds the HTTP one, so that connections wait while a gateway restarts.

Every port but the embedded broker's, the ranks' and the transfer's is opened here, and none beyond loopback
without a key or consent.
"""

import errno
import ipaddress
import os
import socket

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings

LISTENER_FD = "TOKENBUS_INTERNAL_LISTENER_FD"
BACKLOG = 4096


def listen(settings: Settings, port: int, flag: str = "--port") -> socket.socket:
    host = settings.host
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        check_exposure(settings, str(address[0]))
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


def check_exposure(settings: Settings, address: str) -> None:
    """By the address of --host, since a name says nothing of who can reach it."""
    if not (is_loopback(address) or settings.api_key or settings.allow_unauthenticated):
        raise StartupError(
            f"--host {settings.host} can be reached from other machines, and there is no key. "
            "Set TOKENBUS_API_KEY or --api-key, or give --allow-unauthenticated."
        )


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def gateway_listener(settings: Settings) -> socket.socket:
    """The supervisor's socket, which all of its gateways share, or else a new one."""
    if LISTENER_FD in os.environ:
        return socket.socket(fileno=int(os.environ[LISTENER_FD]))
    return listen(settings, settings.port)
