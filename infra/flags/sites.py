"""The values of --allowed-origins and --allowed-hosts, spelt as a browser sends them."""

import re

from tokenbus.infra.errors import UsageError
from tokenbus.infra.flags.lists import entries_of
from tokenbus.infra.settings import Settings

ANY = "*"

_NAME = r"[a-z0-9_.-]+"
_ORIGIN = re.compile(rf"[a-z][a-z0-9+.-]*://({_NAME}|\[[0-9a-f:.]+\])(:[0-9]{{1,5}})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def allowed_origins(settings: Settings) -> frozenset[str]:
    origins = [entry.removesuffix("/") for entry in entries_of("--allowed-origins", settings.allowed_origins)]
    for origin in origins:
        if origin != ANY and not _ORIGIN.fullmatch(origin):
            raise UsageError(
                f"--allowed-origins takes `*` or origins such as https://app.example:3000, not {origin!r}."
            )
    return frozenset(one.removesuffix(_USUAL_PORTS.get(one.partition(":")[0], "")) for one in origins)


def allowed_hosts(settings: Settings) -> frozenset[str]:
    hosts = entries_of("--allowed-hosts", settings.allowed_hosts)
    for host in hosts:
        if host != ANY and not re.fullmatch(_NAME, host):
            raise UsageError(
                f"--allowed-hosts takes `*` or names such as llm.example, with no port, not {host!r}."
            )
    return frozenset(host.removesuffix(".") for host in hosts)
