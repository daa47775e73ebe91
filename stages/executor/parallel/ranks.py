"""How the ranks of an executor find each other and talk. All of it goes through torch.distributed.

Tensors travel by NCCL between GPUs, and by gloo between CPUs. Rank 0's orders and the ranks' pulse always
travel by gloo, as bytes: nothing is unpickled. No rank outlives another, since it could not go on alone.
"""

import ipaddress
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NoReturn

import torch
from torch import distributed
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from tokenbus import __version__
from tokenbus.infra.errors import StartupError

PULSE_SECONDS = 0.25
SILENCE = timedelta(seconds=30)
"""A rank that is frozen or cut off for this long is lost. One that exits is missed at the next pulse."""
_FOREVER = timedelta(days=3650)
"""Another rank may download for hours, and an idle executor gives no orders."""


def describe_platform(device: torch.device) -> dict[str, str]:
    """What must be alike for two ranks to compute the same bits."""
    on_gpu = device.type == "cuda"
    kind = torch.cuda.get_device_name(device) if on_gpu else torch.backends.cpu.get_cpu_capability()
    return {
        "kind of device": kind,
        "version of PyTorch": torch.__version__,
        "version of tokenbus": __version__,
    }


class Ranks:
    def __init__(self, rank: int, size: int, on_loss: Callable[[str], NoReturn]) -> None:
        """`on_loss` is given the reason, on any thread, once another rank is gone."""
        self.rank, self.size = rank, size
        self._on_loss = on_loss

    def host(self, listener: socket.socket) -> None:
        """Open the rendezvous, as rank 0. Left to itself, the store would listen on every address."""
        self._address, port = listener.getsockname()[:2]
        self._store = TCPStore(
            self._address,
            port,
            is_master=True,
            timeout=_FOREVER,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def join(self, host: str, port: int) -> None:
        """Wait for rank 0's rendezvous. This rank will listen on the address from which it reached that."""
        while True:
            try:
                with socket.create_connection((host, port), timeout=5) as probe:
                    self._address, master = probe.getsockname()[0], probe.getpeername()[0]
                self._store = TCPStore(master, port, timeout=SILENCE)
            except UnicodeError:
                raise StartupError(f"--master-addr {host} is not a name or an address.") from None
            except (OSError, RuntimeError):  # Even node 0's name may not exist until it has started.
                time.sleep(PULSE_SECONDS)
            else:
                self._store.set_timeout(_FOREVER)
                return

    def agree(self, topic: str, facts: Mapping[str, object]) -> None:
        """Wait for every rank, and refuse to go on with one whose facts are not these."""
        own = {name: str(value) for name, value in facts.items()}
        for rank, theirs in enumerate(self.exchange(topic, own)):
            if differing := [name for name in own | theirs if own.get(name) != theirs.get(name)]:
                raise StartupError(
                    f"Ranks {min(rank, self.rank)} and {max(rank, self.rank)} differ in their "
                    f"{' and '.join(differing)}. Start every node alike."
                )

    def exchange(self, topic: str, value: object) -> Iterator[Any]:
        """Every rank's value, in order. It is for start-up, and a topic serves once."""
        with self._watched():
            self._store.set(f"{topic}/{self.rank}", json.dumps(value))
            for rank in range(self.size):
                yield json.loads(self._store.get(f"{topic}/{rank}"))

    def connect(self, device: torch.device) -> None:
        """Connect to every other rank. All must have come, which `agree` waits for."""
        with self._watched():
            self._pulse = self._gloo("pulse", SILENCE)
            self._orders = self._tensors = self._gloo("orders", _FOREVER)
        if device.type == "cuda":
            if ipaddress.ip_address(self._address).is_loopback:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            store = PrefixStore("tensors", self._store)
            distributed.init_process_group(
                "nccl", store=store, rank=self.rank, world_size=self.size, device_id=device
            )
            self._tensors = distributed.group.WORLD

    def keep_pulse(self, on_beat: Callable[[], object]) -> None:
        """From now on, a rank's loss is noticed even while the others are idle or loading."""

        def beat() -> None:
            with self._watched():
                while True:
                    self._pulse.allreduce([torch.zeros(1)]).wait()
                    on_beat()
                    time.sleep(PULSE_SECONDS)

        threading.Thread(target=beat, name="pulse", daemon=True).start()

    def send(self, order: bytes) -> None:
        """From rank 0, to all the others."""
        self._broadcast(torch.tensor([len(order)]))
        self._broadcast(torch.frombuffer(bytearray(order), dtype=torch.uint8))

    def receive(self) -> bytearray:
        self._broadcast(length := torch.tensor([0]))
        order = bytearray(int(length))
        self._broadcast(torch.frombuffer(order, dtype=torch.uint8))
        return order

    def all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        """Every rank's tensor. They have one shape."""
        gathered = list(own.new_empty(self.size, *own.shape))
        self._finish(self._tensors.allgather([gathered], [own]))
        return gathered

    def all_reduce(self, own: torch.Tensor) -> None:
        """Sum in place. That is exact only where all ranks but one have zero."""
        self._finish(self._tensors.allreduce([own]))

    def _broadcast(self, tensor: torch.Tensor) -> None:
        self._finish(self._orders.broadcast([tensor]))

    def _finish(self, work: Any) -> None:
        """With NCCL it is the stream that waits, and not the host."""
        with self._watched():
            work.wait()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # as are all of torch.distributed's errors
            self._on_loss(f"another rank is lost ({' '.join(str(error).split())[:200]})")

    def _gloo(self, name: str, timeout: timedelta) -> Any:
        # `init_process_group` would listen on whatever address the machine's name has.
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices, options._timeout = [gloo.create_device(hostname=self._address)], timeout
        return gloo(PrefixStore(name, self._store), self.rank, self.size, options)
