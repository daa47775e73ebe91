"""`tokenbus serve`: the broker and the five stages, from the first check to the last exit.

What can fail cheaply is checked before anything is downloaded or started. Until the server is ready,
any failure ends it with one line; from then on, a process that dies is restarted.
"""

import asyncio
import http.client
import json
import logging
import os
import re
import shlex
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import aclosing, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from subprocess import TimeoutExpired
from threading import Thread

import msgspec
from rich.console import Console

from tokenbus.cli.fit_context import fit_context
from tokenbus.cli.flag_values import STAGES
from tokenbus.cli.requirements import require_torch
from tokenbus.cli.stage import CHECKPOINT, REPLICA, follow_data_folder, standby_obstacle
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.catalog import attach
from tokenbus.infra.bus.exits import announce_exits
from tokenbus.infra.bus.identity import differences, has_unfinished_work
from tokenbus.infra.bus.partitions import describe_partitions
from tokenbus.infra.bus.state import change_adapters, pause_warning, read_pause, read_update, restore_named
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import EmbeddedBroker, data_folder, get_nats_server, running_broker_url
from tokenbus.infra.process.inspector_key import inspector_link, with_inspector_key
from tokenbus.infra.process.lifecycle import RELOAD_EXIT_CODE, Holdings
from tokenbus.infra.process.listener import LISTENER_FD, is_loopback, listen
from tokenbus.infra.process.supervisor import Child, Supervisor, interrupt_on_signals
from tokenbus.infra.runtime.reaper import end_plain_requests
from tokenbus.infra.settings import FLAGS, Settings, to_environment, variable_of
from tokenbus.schemas.orders import PauseGenerationReqInput
from tokenbus.schemas.status import Stage
from tokenbus.stages.model.checkpoint import fetch, fetch_weights
from tokenbus.stages.model.pooling_config import read_pooling_config

logger = logging.getLogger(__name__)

REPEAT_AFTER = 5.0
"""Seconds before a log gets another line of progress that differs only in its numbers."""
STOP_TIMEOUT = 5.0
"""Seconds that a process has to exit before it is killed."""


class Progress:
    """Shows what start-up is doing: one changing line on a terminal, and a few lines in a log.

    It draws only when told to, so it does not fight with a download's own progress bar.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._last_kind = ""
        self._last_time = 0.0

    def show(self, text: str) -> None:
        if self._console.is_terminal:
            self._draw(text[: self._console.width - 1])
            return
        kind, now = re.sub(r"\d+", "", text), time.monotonic()
        if kind != self._last_kind or now - self._last_time > REPEAT_AFTER:
            self._last_kind, self._last_time = kind, now
            self._console.print(text)

    def close(self) -> None:
        if self._console.is_terminal:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text}\x1b[K", end="\r", file=self._console.file, flush=True)


def run_server(settings: Settings, client: Thread | None = None) -> None:
    """A `client` is started once the server is ready, and the server stops when it ends."""
    require_torch()
    interrupt_on_signals()
    began = time.monotonic()
    console = Console(highlight=False, markup=False, soft_wrap=True)
    if settings.node_rank:
        _run_node(settings, console)
        return
    counts = settings.replicas | {"executor": len(settings.executor_modes)}
    replicas = {stage: counts.get(stage, 1) for stage in STAGES}
    listener = listen(settings, settings.port) if replicas["gateway"] else None
    with listener or nullcontext(), suppress(KeyboardInterrupt), Supervisor() as supervisor:
        folder = _fetch(settings, console)  # first, so that a mistyped name creates no streams
        before_broker = time.time()
        if settings.nats_url is None and listener:
            get_nats_server(console.print)
            settings = msgspec.structs.replace(settings, nats_url=_start_broker(supervisor, settings))
        embedded = list(supervisor.children)
        if listener:
            settings = with_inspector_key(settings)
        unfinished, pause = asyncio.run(_prepare_bus(settings))
        if settings.fits_context:
            settings = fit_context(settings, folder)
            console.print(f"Using --max-model-len {settings.max_model_len}")
        if embedded and unfinished:
            asyncio.run(_check_old_work(settings, folder, for_one_batch=client is not None))
            asyncio.run(_end_old_plain_requests(settings, before_broker))
        supervisor.on_exits = partial(_announce, settings, supervisor)
        gateways: list[Child] = []
        workers: list[Child] = []
        for stage, count in replicas.items():
            for index in range(count):
                own = _with_probe(settings, len(gateways) + len(workers))
                child = supervisor.start(_replica(stage, index, count, own, folder, listener))
                (gateways if stage == "gateway" else workers).append(child)
        with closing(Progress(console)) as progress:
            _wait_until_ready(supervisor, progress, lambda: not gateways or _is_healthy(settings))
        with suppress(KeyboardInterrupt):
            if client:
                client.start()
            else:
                _welcome(console, settings, folder, time.monotonic() - began)
            if listener and not settings.api_key and not is_loopback(listener.getsockname()[0]):
                console.print(_exposure(settings), style="bold yellow")
            if pause is not None:
                console.print(pause_warning(pause), style="bold yellow")
            while client is None or client.is_alive():
                supervisor.tend()
        # Gateways go first, since they need the rest to finish their replies. A second signal kills.
        if listener:
            listener.close()
        supervisor.stop(gateways, settings.drain_timeout + STOP_TIMEOUT)
        supervisor.stop(workers, STOP_TIMEOUT)
        supervisor.stop(embedded, STOP_TIMEOUT)


def supervise_executor(settings: Settings) -> None:
    """`tokenbus stage executor`, which supervises the executor if that has a standby or takes updates."""
    require_torch()
    interrupt_on_signals()
    settings = follow_data_folder(msgspec.structs.replace(settings, replicas={}, data_parallel_size=1))
    with suppress(KeyboardInterrupt), Supervisor() as supervisor:
        executor = _replica("executor", 0, 1, settings, fetch(settings, weights=False), None)
        del executor.env[REPLICA]
        supervisor.on_exits = partial(_announce, settings, supervisor)
        supervisor.start(executor)
        try:
            with closing(Progress(Console(highlight=False, markup=False, soft_wrap=True))) as progress:
                _wait_until_ready(supervisor, progress, lambda: True)
        except StartupError as error:
            assert executor.process is not None
            with suppress(TimeoutExpired):
                error.exit_code = max(executor.process.wait(STOP_TIMEOUT), 1)
            raise
        try:
            print("The executor is ready.", flush=True)
            while True:
                supervisor.tend()
        except KeyboardInterrupt:
            supervisor.stop([executor], STOP_TIMEOUT)


def _run_node(settings: Settings, console: Console) -> None:
    """A further machine of an executor has only some of its ranks, and no use for the bus."""
    with suppress(KeyboardInterrupt), Supervisor() as supervisor:
        supervisor.start(_replica("executor", 0, 1, settings, _fetch(settings, console), None))
        with closing(Progress(console)) as progress:
            _wait_until_ready(supervisor, progress, lambda: True)
        console.print(f"Ready: node {settings.node_rank} follows {settings.master_addr}", style="bold green")
        while True:
            supervisor.tend()


def _fetch(settings: Settings, console: Console) -> Path:
    if not Path(settings.model).expanduser().is_dir():
        console.print(f"Fetching {settings.model}")
    return fetch(settings, weights=False)


def _announce(settings: Settings, supervisor: Supervisor, exits: list[Holdings]) -> None:
    url = settings.nats_url or running_broker_url(settings)
    asyncio.run(announce_exits(msgspec.structs.replace(settings, nats_url=url), exits, supervisor.holdings))


def _start_broker(supervisor: Supervisor, settings: Settings) -> str:
    broker = EmbeddedBroker(settings)
    # The broker shares the lock, so the folder stays locked for as long as anything writes to it.
    child = Child("broker", broker.command, {}, cwd=broker.folder, log=broker.log, keep_fds=(broker.lock,))
    try:
        supervisor.start(child)
    except OSError as error:
        raise StartupError(f"Cannot run {broker.command[0]} ({error.strerror}). Install it again.") from None
    while not broker.answers():
        if child.exit_code is not None:
            raise StartupError(f"nats-server {child.exit_reason} while starting. See {broker.log}.")
        time.sleep(0.01)
    child.ready, child.answers, child.obstacle = True, broker.answers, broker.disk.obstacle
    return broker.url


async def _prepare_bus(settings: Settings) -> tuple[bool, PauseGenerationReqInput | None]:
    async with aclosing(await _connect(settings)) as bus:
        if settings.lora_modules:
            await bus.link.retry(partial(change_adapters, bus, restore_named))
        return await has_unfinished_work(bus), await read_pause(bus)


async def _connect(settings: Settings) -> Bus:
    if settings.nats_url is not None:
        return await Bus.connect(settings, "serve", refit=True)
    # The workers are not given the URL. They look it up, and so follow a server that is started again.
    settings = msgspec.structs.replace(settings, nats_url=running_broker_url(settings))
    try:
        await (await attach(settings, settings.served_name)).close()
    except StartupError:
        raise StartupError(
            f"Without a gateway this server joins another, and none answers in {data_folder(settings)}. "
            "Start that first, or give its --port, --data-dir or --nats-url."
        ) from None
    return await Bus.connect(settings, "serve", refit=True)


async def _check_old_work(settings: Settings, folder: Path, *, for_one_batch: bool) -> None:
    """Another model's work cannot be finished, and only the operator may discard it.

    A server may change its template and defaults between requests, but not within one file of results.
    """
    from tokenbus.stages.model.config import load_card
    from tokenbus.stages.model.fingerprint import describe_model, describe_prompting, describe_weights
    from tokenbus.stages.model.vocab import Vocab

    vocab = Vocab.load(folder)
    identity = describe_model(folder, vocab, load_card(settings, folder, vocab))
    identity |= describe_partitions(settings)
    if for_one_batch:
        identity |= describe_prompting(settings, folder)
    async with aclosing(await Bus.connect(settings, "serve")) as bus:
        differing = await differences(bus, identity)
        update, _ = await bus.link.retry(partial(read_update, bus))
    if not differing and update is None:  # After an update, the executors judge the weights.
        fetch_weights(settings, folder)
        async with aclosing(await Bus.connect(settings, "serve")) as bus:
            differing = await differences(bus, describe_weights(settings, folder))
    if differing:
        raise StartupError(
            f"{data_folder(settings)} holds unfinished requests, and this server differs from theirs in its "
            f"{' and '.join(differing)}. Start as before until they end, give another --data-dir, "
            "or delete that folder to discard them and all stored responses."
        )


async def _end_old_plain_requests(settings: Settings, before_broker: float) -> None:
    """No earlier gateway can come back, since each start of the embedded broker has a new token."""
    async with aclosing(await Bus.connect(settings, "serve")) as bus:
        await end_plain_requests(bus, before_broker)


def _with_probe(settings: Settings, number: int) -> Settings:
    port = settings.probe_port
    return msgspec.structs.replace(settings, probe_port=port and port + number)


def _replica(
    stage: Stage, index: int, count: int, settings: Settings, folder: Path, listener: socket.socket | None
) -> Child:
    if stage != "gateway":
        # A worker has no use for the keys, but its probe may listen wherever the server does.
        exposed = settings.allow_unauthenticated or settings.api_key is not None
        settings = msgspec.structs.replace(
            settings, api_key=None, admin_key=None, inspector_key=None, allow_unauthenticated=exposed
        )
    if stage == "executor":
        settings = settings.of_executor(index)
    flags = set(map(variable_of, FLAGS))
    env = {name: value for name, value in os.environ.items() if name not in flags}
    env |= to_environment(settings) | {CHECKPOINT: str(folder), REPLICA: f"{index}/{count}"}
    # -P: a module in the working directory must not stand in for one of ours.
    command = [sys.executable, "-P", "-m", "tokenbus", "stage", stage]
    pool = (
        f"{settings.disaggregation_mode} "
        if stage == "executor" and settings.disaggregation_mode != "null"
        else ""
    )
    child = Child(pool + (stage if count == 1 else f"{stage} {index}"), command, env)
    if stage == "gateway" and listener:
        env[LISTENER_FD], child.keep_fds = str(listener.fileno()), (listener.fileno(),)
    if stage == "executor" and settings.standby and not standby_obstacle(settings):
        child.standby = Child(f"standby of the {child.name}", command, env)
    return child


def _wait_until_ready(supervisor: Supervisor, progress: Progress, is_healthy: Callable[[], bool]) -> None:
    while not (all(child.ready for child in supervisor.children) and is_healthy()):
        # Look before reading, so that a child's last words are read before its death is reported.
        dead = [child for child in supervisor.children if child.exit_code is not None]
        for child in supervisor.children:
            if child.obstacle and (obstacle := child.obstacle(child not in dead)):
                raise StartupError(
                    f"Cannot start, since {obstacle}. Free some space, or give another --data-dir."
                )
        for child, kind, text in supervisor.reports():
            if kind == "failed":
                raise StartupError(text)
            if kind == "progress":
                progress.show(f"{child.name}: {text}")
        for child in dead:
            if child.exit_code == RELOAD_EXIT_CODE:
                supervisor.reload(child)
                continue
            if child.exit_code == -signal.SIGKILL:
                raise StartupError(
                    f"The {child.name} was killed while loading, most likely for lack of memory. "
                    "Free some memory, lower --max-model-len, or serve a smaller model."
                )
            raise StartupError(
                f"The {child.name} {child.exit_reason} while starting. See {child.log or 'above'}."
            )


def _is_healthy(settings: Settings) -> bool:
    try:
        with closing(http.client.HTTPConnection(settings.own_address, timeout=1)) as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


def _example(settings: Settings, folder: Path) -> tuple[str, dict[str, object]]:
    if (pooler := read_pooling_config(settings, folder)) is None:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    if len(pooler.labels) == 1:
        return "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
    return "/v1/classify" if pooler.labels else "/v1/embeddings", {"input": "Hello!"}


def _exposure(settings: Settings) -> str:
    may = "use the model" if settings.admin_key else "use the model and steer the server"
    return f"There is no --api-key, so whoever can reach port {settings.port} can {may}."


def _welcome(console: Console, settings: Settings, folder: Path, seconds: float) -> None:
    url, model = f"http://{settings.own_address}", settings.served_name
    if settings.replicas.get("gateway") == 0:
        console.print(f"Ready in {seconds:.1f} s: the broker's gateways serve {model}", style="bold green")
        return
    path, fields = _example(settings, folder)
    body = json.dumps({"model": model, **fields})
    token = "KEY" if "\n" in (settings.api_key or "") else "$TOKENBUS_API_KEY"
    key = f' -H "Authorization: Bearer {token}"' if settings.api_key else ""
    console.print(f"Ready in {seconds:.1f} s: serving {model} at {url}", style="bold green")
    console.print(f"Watch it: {inspector_link(settings)}")
    console.print(
        f"Try it:\n  curl {url}{path} -H 'Content-Type: application/json'{key} \\\n    -d {shlex.quote(body)}"
    )
