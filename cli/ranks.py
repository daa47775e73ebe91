"""The processes of an executor with --tensor-parallel-size. A machine's first rank starts its others.

To a supervisor they are one child. When any rank is lost all exit, on every machine, and are started anew.
On one machine they have a standby, whose first rank likewise starts the others, and promotes them.
"""

import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.lifecycle import SIGNALS, report
from tokenbus.infra.process.listener import is_loopback
from tokenbus.infra.process.standby import Channel, Memory
from tokenbus.infra.process.supervisor import Child, Supervisor
from tokenbus.infra.settings import FLAGS, Settings, to_environment, variable_of

if TYPE_CHECKING:
    from tokenbus.stages.executor.parallel.ranks import Ranks

logger = logging.getLogger(__name__)

LOCAL_RANK = "TOKENBUS_INTERNAL_LOCAL_RANK"
"""Which of its machine's ranks a process is, if not the first."""
LOOPBACK = "127.0.0.1"
_PARENT_DEATH_SECONDS = 1
_SHARED_FLAGS = ("tensor_parallel_size", "nnodes", "enforce_eager")


def is_follower(settings: Settings) -> bool:
    return settings.node_rank > 0 or LOCAL_RANK in os.environ


def _check_exposure(settings: Settings) -> None:
    try:
        is_local = is_loopback(str(socket.getaddrinfo(settings.master_addr, None)[0][4][0]))
    except (OSError, UnicodeError):  # Node 0's name may not exist yet.
        is_local = False
    if not (is_local or settings.allow_unauthenticated):
        raise StartupError(
            f"With --master-addr {settings.master_addr} the ranks listen beyond loopback, and their ports "
            "take no key. Keep others off that network, and give --allow-unauthenticated."
        )


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"Cannot listen on {host}, port {port} ({error}). Give a --master-addr of this machine, "
            "and a free --master-port."
        ) from None
    if ipaddress.ip_address(listener.getsockname()[0]).is_unspecified:
        listener.close()
        raise StartupError(f"--master-addr {host} is no one address. Give the one that the nodes reach.")
    return listener


class Node:
    """This process's place among the ranks. Make it and `start` it on the main thread."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.local_rank = settings, int(os.environ.get(LOCAL_RANK, 0))
        self._rank = settings.node_rank * settings.ranks_per_node + self.local_rank
        self._listener: socket.socket | None = None
        self._channels: list[Channel] = []
        if settings.nnodes > 1:
            _check_exposure(settings)
        if self.local_rank:  # It ends with the first rank, which may have jobs to hand back.
            for number in SIGNALS:
                signal.signal(number, signal.SIG_IGN)

    @cached_property
    def ranks(self) -> "Ranks":
        from tokenbus.stages.executor.parallel.ranks import Ranks  # It imports PyTorch.

        return Ranks(self._rank, self._settings.tensor_parallel_size, self._exit)

    def start(self, env: dict[str, str], memory: Memory | None = None) -> None:
        """As a machine's first rank, start its others, with `env` added to their variables.

        With the ranks' `memory` they are standbys. If that is empty, they share what they load.
        """
        settings = self._settings
        if self._rank == 0:
            host, port = (
                (settings.master_addr, settings.master_port) if settings.nnodes > 1 else (LOOPBACK, 0)
            )
            self._listener = _listen(host, port)
            port = self._listener.getsockname()[1]
            settings = self._settings = msgspec.structs.replace(settings, master_addr=host, master_port=port)
        if self.local_rank or settings.ranks_per_node == 1:
            return
        flags, supervisor = set(map(variable_of, FLAGS)), Supervisor()
        env = {name: value for name, value in os.environ.items() if name not in flags} | env
        env |= to_environment(msgspec.structs.replace(settings, probe_port=None))
        command = [sys.executable, "-P", "-m", "tokenbus", "stage", "executor"]
        for index in range(1, settings.ranks_per_node):
            child = Child(f"rank {self._rank + index}", command, env | {LOCAL_RANK: str(index)})
            if memory is not None:
                child.shares_memory, child.memory = True, memory[index : index + 1]
            supervisor.start(child)
            assert child.process is not None
            report("rank", str(child.process.pid))
            self._channels += [child.channel] if child.channel else []
        threading.Thread(target=self._watch, args=(supervisor,), name="ranks", daemon=True).start()

    def meet(self, identity: Mapping[str, str], device_name: str, progress: Callable[[str], None]) -> None:
        """Returns once all ranks are connected."""
        from tokenbus.stages.executor.parallel.ranks import describe_platform
        from tokenbus.stages.executor.worker.device import choose_device

        settings, ranks, device = self._settings, self.ranks, choose_device(device_name)
        progress(f"waiting for the other ranks at {settings.master_addr}, port {settings.master_port}")
        if self._listener:
            ranks.host(self._listener)
        else:
            ranks.join(settings.master_addr, settings.master_port)
        flags = {f"--{name.replace('_', '-')}": getattr(settings, name) for name in _SHARED_FLAGS}
        ranks.agree("model", {**identity, **describe_platform(device), **flags})
        ranks.connect(device)
        # Rank 0's sign of life is its heartbeat.
        ranks.keep_pulse(lambda: ranks.rank and report("alive"))

    def others_memory(self) -> Memory:
        """Waits until the ranks that this one started have loaded. One that cannot share has no files."""
        return [[file for files in channel.receive_memory() for file in files] for channel in self._channels]

    def promote_others(self) -> None:
        for channel in self._channels:
            channel.promote()

    def _watch(self, supervisor: Supervisor) -> NoReturn:
        """Pass on why a rank cannot start. Until the ranks have met, nothing else would notice its end."""
        while True:
            dead = [child for child in supervisor.children if child.exit_code is not None]
            for _, kind, text in supervisor.reports():
                if kind == "failed":
                    if not report("failed", text):
                        print("error:", text, file=sys.stderr, flush=True)
                    os._exit(1)
            for child in dead:
                self._exit(f"{child.name} {child.exit_reason}")

    def _exit(self, reason: str) -> NoReturn:
        if self.local_rank:  # If the first rank has ended, which may be no error, Linux now ends this one.
            time.sleep(_PARENT_DEATH_SECONDS)
        logger.error("%s, so rank %d exits", reason, self._rank)
        os._exit(1)  # The main thread may be waiting for that rank.
