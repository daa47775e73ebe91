"""`tokenbus requirements`: what this installation needs, for `pip install -r`.

An extra can add a requirement but not take one away, so a host without torch installs with --no-deps and
asks here for the rest. That is why this imports only the standard library. pyproject.toml stays the one list.
"""

import argparse
import re
from importlib.metadata import requires
from importlib.util import find_spec

from tokenbus.infra.errors import StartupError

EXECUTOR_ONLY = ("torch", "triton")


def requirements(words: list[str]) -> None:
    """List the packages that tokenbus needs, for pip install -r."""
    parser = argparse.ArgumentParser("tokenbus requirements", description=requirements.__doc__)
    parser.add_argument("--light", action="store_true", help="Leave out what only an executor needs.")
    parser.add_argument("--extra", choices=["otel"], action="append", default=[], help="Add an extra's.")
    options = parser.parse_args(words)
    for entry in requires("tokenbus") or ():
        requirement, *extra = re.split(r'(?:;| and) extra == "(.+)"$', entry)
        if extra and extra[0] not in options.extra:
            continue
        if not (options.light and re.split(r"[^\w.-]", requirement)[0] in EXECUTOR_ONLY):
            print(requirement)


def require_torch() -> None:
    """Called before anything is started or downloaded. It does not import torch."""
    if find_spec("torch") is None:
        raise StartupError(
            "An executor needs torch, which is not installed. Add it with `tokenbus requirements | pip "
            "install -r /dev/stdin`, or run only the other stages here, with `tokenbus stage`."
        )
