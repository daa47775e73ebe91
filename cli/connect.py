"""Takes a command to the bus that its flags name, without creating or changing anything there.

async def work(source: Source) -> int:
    bus = await source.bus()  # the one model, or --model's. Or `await source.buses()`, for all
    ...
status = run_on(target, work)
"""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

from tokenbus.cli.escape import escaped
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import Bus, BusError
from tokenbus.infra.bus.catalog import attach, models_on
from tokenbus.infra.bus.partitions import read_partitions
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import data_folder, running_broker_url
from tokenbus.infra.process.disk import is_paused
from tokenbus.infra.process.offline_broker import reading
from tokenbus.infra.settings import Settings

T = TypeVar("T")


class Source:
    def __init__(self, target: Target, *, live: bool) -> None:
        self.settings: Settings = target.settings
        """Its `nats_url` is the broker's, and may hold a secret."""
        self.live = live
        """False for a stopped server's folder: it has no workers, and nothing new will come."""
        self.wanted = target.model
        """The model of --model."""
        self._buses: dict[str, Bus] = {}
        self._open = AsyncExitStack()

    async def buses(self) -> list[Bus]:
        """A bus for each model that the broker has now, or only for that of --model. At least one."""
        return [await self._attach(name) for name in await self._models()]

    async def bus(self) -> Bus:
        names = await self._models()
        if len(names) > 1:
            raise StartupError(f"This broker has several models. Give --model with one of {_listed(names)}.")
        return await self._attach(names[0])

    async def aclose(self) -> None:
        await self._open.aclose()

    async def _models(self) -> list[str]:
        names = await models_on(self.settings)
        if not names:
            raise StartupError("This broker has no streams of tokenbus. Check --data-dir or --nats-url.")
        if self.wanted is not None and self.wanted not in names:
            raise StartupError(f"This broker has no model {_listed([self.wanted])}. It has {_listed(names)}.")
        return names if self.wanted is None else [self.wanted]

    async def _attach(self, name: str) -> Bus:
        if name not in self._buses:
            self._buses[name] = await attach(self.settings, name)
            self._open.push_async_callback(self._buses[name].close)
            await fail_fast(self._buses[name], partial(read_partitions, self._buses[name].link))
        return self._buses[name]


Opener = Callable[[Path], AbstractContextManager[str | None]]


def run_on(target: Target, work: Callable[[Source], Awaitable[T]], opener: Opener = reading) -> T:
    """Raises StartupError. Ctrl-C, SIGTERM or a closed pipe end the process quietly, after tidying up."""

    async def session(source: Source) -> T:
        try:
            return await work(source)
        finally:
            await source.aclose()

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # as in a script's background job
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with _source(target, opener) as source:
            return asyncio.run(session(source))
    except BusError as error:
        raise StartupError(f"Cannot read the bus: {error}.") from None
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains as it exits
        sys.exit(0)


@contextmanager
def _source(target: Target, opener: Opener) -> Iterator[Source]:
    settings = target.settings
    if settings.nats_url is not None:
        yield Source(target, live=True)
        return
    with opener(folder := data_folder(settings)) as private:
        if private is None and is_paused(folder):
            raise StartupError(
                f"The disk of {folder} is full, so its server has paused the broker. Free some space. "
                "Or stop the server: `tokenbus purge` can then empty the folder."
            )
        # The embedded broker takes no credentials but those in its URL.
        own = Settings(nats_url=private or running_broker_url(settings))
        yield Source(Target(own, target.model), live=private is None)


def no_request(name: str, model: str | None) -> str:
    """Say that a request was not found. `model` is given if only that model was searched."""
    return f"There is no request {_listed([name[:200]])}{f' of {_listed([model])}' if model else ''}."


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{escaped(name)}'" for name in names)
