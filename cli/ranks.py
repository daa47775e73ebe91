"""The processes of an executor with --tensor-parallel-size. A machine's first rank starts its others.

To a supervisor they are one child. When any rank is lost all exit, on every machine, and are started anew.
"""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Mapping
from typing import NoReturn

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.lifecycle import SIGNALS, report
from tokenbus.infra.process.listener import is_loopback
from tokenbus.infra.process.supervisor import Child, Supervisor
from tokenbus.infra.settings import FLAGS, Settings, to_environment, variable_of

logger = logging.getLogger(__name__)

LOCAL_RANK = "TOKENBUS_INTERNAL_LOCAL_RANK"
"""Which of its machine's ranks a process is, if not the first."""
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


class Node:
    """This process's place among the ranks. Making one imports PyTorch."""

    def __init__(self, settings: Settings) -> None:
        from tokenbus.stages.executor.parallel.ranks import Ranks

        self._settings, self.local_rank = settings, int(os.environ.get(LOCAL_RANK, 0))
        rank = settings.node_rank * settings.ranks_per_node + self.local_rank
        self.ranks = Ranks(rank, settings.tensor_parallel_size, self._exit)
        if settings.nnodes > 1:
            _check_exposure(settings)
        if self.local_rank:  # It ends with the first rank, which may have jobs to hand back.
            for number in SIGNALS:
                signal.signal(number, signal.SIG_IGN)

    def meet(
        self,
        identity: Mapping[str, str],
        device_name: str,
        env: dict[str, str],
        progress: Callable[[str], None],
    ) -> None:
        """Returns once all ranks are connected. Call it on the main thread. `env` is for those it starts."""
        from tokenbus.stages.executor.parallel.ranks import describe_platform
        from tokenbus.stages.executor.worker.device import choose_device

        settings, ranks, device = self._settings, self.ranks, choose_device(device_name)
        host, port = settings.master_addr, settings.master_port
        if ranks.rank == 0:
            host, port = (host, port) if settings.nnodes > 1 else ("127.0.0.1", 0)
            port = ranks.host(host, port)
        if self.local_rank == 0 and settings.ranks_per_node > 1:
            own = msgspec.structs.replace(settings, master_addr=host, master_port=port, probe_port=None)
            self._start_others(own, env)
        progress(f"waiting for the other ranks at {host}, port {port}")
        if ranks.rank:
            ranks.join(host, port)
        flags = {f"--{name.replace('_', '-')}": getattr(settings, name) for name in _SHARED_FLAGS}
        ranks.agree("model", {**identity, **describe_platform(device), **flags})
        ranks.connect(device)
        # Rank 0's sign of life is its heartbeat.
        ranks.keep_pulse(lambda: ranks.rank and report("alive"))

    def _start_others(self, settings: Settings, env: dict[str, str]) -> None:
        flags, supervisor = set(map(variable_of, FLAGS)), Supervisor()
        env = {name: value for name, value in os.environ.items() if name not in flags} | env
        command = [sys.executable, "-P", "-m", "tokenbus", "stage", "executor"]
        for index in range(1, settings.ranks_per_node):
            own = env | to_environment(settings) | {LOCAL_RANK: str(index)}
            supervisor.start(Child(f"rank {self.ranks.rank + index}", command, own))
        threading.Thread(target=self._watch, args=(supervisor,), name="ranks", daemon=True).start()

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
        logger.error("%s, so rank %d exits", reason, self.ranks.rank)
        os._exit(1)  # The main thread may be waiting for that rank.
