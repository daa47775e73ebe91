"""The flags that say which bus to look at. Every command imports this, so the rest loads on demand."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from tokenbus.cli.flags import flag_of, hide_secrets, parse_settings
from tokenbus.infra.errors import UsageError
from tokenbus.infra.redaction import redact
from tokenbus.infra.settings import Settings, variable_of

AsJson = Annotated[bool, typer.Option("--json", help="Write JSON, for scripts.")]

PLACES = {
    "data_dir": "A server's folder, running or stopped. Default: ~/.local/state/tokenbus/PORT.",
    "port": "The server's port, which names its default folder. Default: 8000.",
    "nats_url": "A NATS server, in place of a folder.",
}
CREDENTIALS = {
    "nats_creds": "A .creds file, with a NATS user's JWT and seed.",
    "nats_ca": "Use TLS, and trust the certificates in this PEM file.",
    "nats_cert": "A PEM client certificate for the broker.",
    "nats_key": "Its key, unless that is in the same file.",
}
FLAGS = PLACES | {"model": "The served name of a model, where the broker has several."} | CREDENTIALS


class Target(NamedTuple):
    settings: Settings
    model: str | None


def with_target(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the shared flags. It takes them as one keyword, `target`."""

    @functools.wraps(command)
    def wrapped(**given: Any) -> None:
        target = _target({name: given.pop(name) for name in FLAGS})
        command(target=target, **given)

    own = [one for one in inspect.signature(command).parameters.values() if one.name != "target"]
    parameters = own + [_parameter(name, text) for name, text in FLAGS.items()]
    wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapped.__annotations__ = {one.name: one.annotation for one in parameters}
    return wrapped


def _parameter(name: str, text: str) -> inspect.Parameter:
    metavar = "N" if name == "port" else "TEXT"
    option = typer.Option(
        None, flag_of(name), help=text, metavar=metavar, show_default=False, rich_help_panel="Which bus"
    )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option, annotation=str | None)


def _target(flags: dict[str, str | None]) -> Target:
    model = flags.pop("model")
    places = [name for name in PLACES if flags[name] is not None]
    if len(places) > 1:
        raise UsageError(f"Give only one of {' and '.join(map(flag_of, places))}.")
    if (url := flags["nats_url"]) and url != redact(url):
        hide_secrets(flags)
    # A place that is given by a flag beats any that a variable names.
    for name in CREDENTIALS if places else flags:
        if flags[name] is None:
            flags[name] = os.environ.get(variable_of(name)) or None
    return Target(parse_settings(flags), model)
