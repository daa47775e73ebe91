"""Opens a connection to the broker: credentials, TLS, and reconnecting for ever and promptly."""

import logging
import math
import ssl
import time
from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote, urlsplit

import nats.aio.client
import nats.errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.transport import TcpTransport

from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.disk import NO_SPACE
from tokenbus.infra.redaction import redact
from tokenbus.infra.settings import Settings
from tokenbus.infra.tasks import cancellable

logger = logging.getLogger(__name__)

PING_INTERVAL = 1
UNANSWERED_PINGS = 3
DISK_FULL_FOR = 3.0
"""Seconds after a write has failed for lack of room. Writers try again far more often."""
UNREACHABLE = "cannot be reached. Start it with `nats-server -js`, or check --nats-url."


class UnreachableError(StartupError):
    """No broker has answered, so the settings may well be right."""


class _Transport(TcpTransport):
    """Drops what is written to a closed socket, as asyncio does, so that `drain` reports the loss.

    uvloop raises RuntimeError instead. That would fail a publish for good, or end nats-py's reconnecting.
    """

    def write(self, payload: bytes) -> None:
        self.writelines([payload])

    def writelines(self, payload: list[bytes]) -> None:
        if self._io_writer is not None and not self._io_writer.is_closing():
            self._io_writer.writelines(payload)


vars(nats.aio.client)["TcpTransport"] = _Transport  # nats-py has no option for it.


class Connection(Client):
    def __init__(self) -> None:
        super().__init__()
        self.before_request: dict[str, Callable[[], Awaitable[None]]] = {}
        """By subject: what must succeed before a message is sent there to be stored."""
        self._no_space_time = -math.inf

    @property
    def disk_full(self) -> bool:
        """Whether the broker has just refused a write, because its disk is full."""
        return time.monotonic() - self._no_space_time < DISK_FULL_FOR

    async def open(self, settings: Settings, name: str, on_reconnect: Callable[[], Awaitable[None]]) -> None:
        """Raises StartupError."""
        if (url := settings.nats_url) is None:
            raise StartupError("A stage needs a broker. Give --nats-url, or a running server's --data-dir.")
        errors: dict[type, Exception] = {}

        async def note(error: Exception) -> None:
            errors[type(error)] = error
            logger.debug("broker connection: %r", error)

        tls, credentials = _tls_context(settings), _credentials_file(settings)
        servers = [server.strip() for server in url.split(",")]
        try:
            await self.connect(
                servers,
                name=name,
                tls=tls,
                user_credentials=credentials,
                error_cb=note,
                reconnected_cb=on_reconnect,
                reconnect_time_wait=0.1,  # type: ignore[arg-type]
                max_reconnect_attempts=2,
                ping_interval=PING_INTERVAL,
                max_outstanding_pings=UNANSWERED_PINGS,
                **_login(servers),
            )
        except (nats.errors.Error, OSError, ValueError):
            problem = self._diagnose(list(errors.values()))
            kind = UnreachableError if problem == UNREACHABLE else StartupError
            raise kind(f"The NATS server at {redact(url)} {problem}") from None
        # Set only now, so that a broker that was never there is an error and not a wait.
        self.options["max_reconnect_attempts"] = -1

    def _diagnose(self, errors: list[Exception]) -> str:
        for error in errors:
            if "authorization" in str(error).lower():
                return "refused the credentials. Put the right ones in --nats-url or --nats-creds."
            if isinstance(error, ssl.SSLCertVerificationError):
                return f"has a certificate that is not trusted ({error.verify_message}). Check --nats-ca."
            if isinstance(error, nats.errors.SecureConnWantedError):
                return "does not offer TLS. Turn it on there, or do without tls:// and --nats-ca."
        if self._server_info.get("tls_verify"):
            return "wants a client certificate that it trusts. Check --nats-cert and --nats-key."
        return UNREACHABLE

    async def request(self, subject: str, *args: Any, **options: Any) -> Msg:
        if (check := self.before_request.get(subject)) is not None:
            await check()
        reply = await cancellable(super().request(subject, *args, **options))
        if reply.data.startswith(b'{"error"') and NO_SPACE.search(reply.data):
            if not self.disk_full:
                logger.error("the broker's disk is full. Free some space, and restart a broker of your own")
            self._no_space_time = time.monotonic()
        return reply

    # Fixes to nats-py, as is `cancellable` above. Each has a test, which fails if its internals move.

    async def flush(self, *args: Any, **options: Any) -> None:
        await cancellable(super().flush(*args, **options))

    async def _flush_pending(self, force_flush: bool = False) -> Any:
        return await cancellable(super()._flush_pending(force_flush))

    async def _attempt_reconnect(self) -> None:
        """nats-py would wait for the old socket's unsent bytes, for as long as the peer is unreachable."""
        if (writer := getattr(self._transport, "_io_writer", None)) is not None:
            writer.transport.abort()
        await super()._attempt_reconnect()

    async def _process_err(self, err_msg: str) -> None:
        """nats-py would close for good on most errors from the server, such as a revoked password."""
        if "permissions violation" in err_msg:
            logger.error("the broker says: %s", err_msg)
        elif "maximum payload" in err_msg:  # the same publish would be retried for ever
            await super()._process_err(err_msg)
        else:
            logger.warning("the broker says: %s", err_msg)
            await self._process_op_err(nats.errors.Error(err_msg))


def _login(servers: list[str]) -> dict[str, Any]:
    """The first credentials among the URLs serve for all. nats-py would not percent-decode them."""
    for server in servers:
        parts = urlsplit(server if "://" in server else f"nats://{server}")
        if parts.password is not None:
            return {"user": unquote(parts.username or ""), "password": unquote(parts.password)}
        if parts.username:
            return {"token": unquote(parts.username)}
    return {}


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.nats_ca or settings.nats_cert or settings.nats_key):
        return None
    try:
        context = ssl.create_default_context(cafile=settings.nats_ca)
    except OSError as error:
        raise StartupError(f"--nats-ca must be a file of PEM certificates ({error.strerror}).") from None
    if settings.nats_cert or settings.nats_key:
        try:
            context.load_cert_chain(settings.nats_cert or "", settings.nats_key, password="")
        except OSError as error:
            raise StartupError(
                f"--nats-cert and --nats-key must be a PEM certificate and its plain key ({error.strerror})."
            ) from None
    return context


def _credentials_file(settings: Settings) -> str | None:
    if settings.nats_creds is None:
        return None
    try:
        content = settings.nats_creds.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read --nats-creds {settings.nats_creds} ({error.strerror}).") from None
    if b"BEGIN NATS USER JWT" not in content or b"BEGIN USER NKEY SEED" not in content:
        raise StartupError("--nats-creds must be a .creds file, with a user's JWT and seed.")
    if find_spec("nkeys") is None:
        raise StartupError("--nats-creds needs the nkeys package. Run `pip install 'nats-py[nkeys]'`.")
    return str(settings.nats_creds)
