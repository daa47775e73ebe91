"""Keeps keys and credentials out of what a process shows: its log, its errors and its settings."""

import logging
import os
import re
from urllib.parse import unquote

from tokenbus.infra.settings import Settings

HIDDEN = "<hidden>"
KEYS = ("api_key", "admin_key")
URLS = ("nats_url", "otlp_traces_endpoint")
"""The settings that may hold a credential."""
SHORTEST = 8
"""A shorter secret is likely a common word, which its gaps in a log would give away."""

_SECRET_NAME = re.compile(r"(^|_)(key|creds|secret|password|headers)$")
_URL_NAME = re.compile(r"_(url|endpoint)$")
_SECRET_VARIABLE = re.compile(r"HF_TOKEN|OTEL_\w+_HEADERS")
_SCHEME = re.compile(r"\s*(\w+://)")
_NEXT_URL = re.compile(r",(?=\s*\w+://)")


def redact(urls: str) -> str:
    """Scheme, host and port. Credentials can be in any other part, and can hold any character."""

    def bare(url: str) -> str:
        scheme = _SCHEME.match(url)
        rest = url[scheme.end() :] if scheme else url
        if re.search(r"[/?#].*@", rest):  # there is no telling a password from a query
            return HIDDEN
        return (scheme[1] if scheme else "") + re.split(r"[/?#]", rest.rpartition("@")[2])[0]

    return ",".join(map(bare, _NEXT_URL.split(urls)))


def without_secrets(settings: Settings) -> dict[str, object]:
    """A secret is known by its name, so that a new setting is covered too."""
    return {
        name: redact(value) if isinstance(value, str) and _URL_NAME.search(name) else value
        for name, value in settings.as_flags().items()
        if not _SECRET_NAME.search(name)
    }


class RedactingFormatter(logging.Formatter):
    """Our own messages hold no secret. A library's may: OpenTelemetry quotes a header that it cannot read."""

    def __init__(self, settings: Settings, pattern: str, datefmt: str | None = None) -> None:
        super().__init__(pattern, datefmt)
        found = {form for secret in _secrets(settings) for form in (secret, unquote(secret))}
        self._secrets = sorted((one for one in found if len(one) >= SHORTEST), key=len, reverse=True)

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return text


def start_logging(process: str, settings: Settings) -> None:
    handler, pattern = logging.StreamHandler(), f"%(asctime)s {process} %(levelname)s %(message)s"
    handler.setFormatter(RedactingFormatter(settings, pattern, "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tokenbus").setLevel(logging.INFO)


def _secrets(settings: Settings) -> list[str]:
    found = [*settings.api_keys, settings.admin_key or "", settings.inspector_key or ""]
    for name in URLS:
        for url in _NEXT_URL.split(getattr(settings, name) or ""):
            found += [url.rpartition("@")[0].rpartition(":")[2].lstrip("/"), url.partition("?")[2]]
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name):  # the last word of each entry, as in `name=Bearer TOKEN`
            found += [re.split(r"[\s:=]|%20", entry.strip().rstrip("="))[-1] for entry in value.split(",")]
    return found
