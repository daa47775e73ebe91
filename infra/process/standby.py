"""The line between a supervisor and an executor that may have a standby, and a standby's wait.

An executor that has loaded its model hands the supervisor the files that stand for its memory. The supervisor
only keeps them open, and passes them to each standby. It promotes a standby once the kernel has reported the
exit of all of the executor's ranks. So no two processes run on the memory, and no other process must survive.
"""

import gc
import os
import select
import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Self, TypeVar

from tokenbus.infra.process.lifecycle import report

T = TypeVar("T")
Memory = list[list[int]]
"""The files that stand for an executor's memory, by rank."""

CHANNEL_FD = "TOKENBUS_INTERNAL_CHANNEL_FD"
NO_STANDBY = "The %s has no standby, and will be restarted if it dies: %s"
"""For the log, with the executor's name and a reason."""
MOST_FILES = 253
"""Linux's limit for one message."""
NICENESS = 10
ACTIVE, COLD, WARM = b"stage\0executor", b"standby\0(cold)", b"standby\0(warm)"
"""The end of the command line that `ps` shows. It is overwritten in place, so all have one length."""


class Channel:
    def __init__(self, end: socket.socket) -> None:
        self.end = end

    @classmethod
    def pair(cls) -> tuple[Self, Self]:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return cls(ours), cls(theirs)

    @classmethod
    def inherited(cls) -> Self | None:
        return cls(socket.socket(fileno=int(os.environ[CHANNEL_FD]))) if CHANNEL_FD in os.environ else None

    def send_memory(self, memory: Memory) -> None:
        """A supervisor sends every process this first. Without files, it is to load the model."""
        for files in memory:
            socket.send_fds(self.end, [b"rank"], files)
        self.end.send(b"end")

    def receive_memory(self) -> Memory:
        """Nothing, if the sender has died. Its files may close long before its exit is reported."""
        memory = []
        with suppress(ConnectionResetError):  # It has left a message unread.
            while (received := socket.recv_fds(self.end, 16, MOST_FILES))[0] == b"rank":
                memory.append(received[1])
            if received[0] == b"end":
                return memory
        for file in chain(*memory):
            os.close(file)
        return []

    def promote(self) -> None:
        with suppress(OSError):  # It has died too.
            self.end.send(b"go")

    def has_message(self, timeout: float | None = 0) -> bool:
        poller = select.poll()
        poller.register(self.end, select.POLLIN)
        return bool(poller.poll(None if timeout is None else 1000 * timeout))

    def is_promoted(self, timeout: float | None = 0) -> bool:
        if not self.has_message(timeout):
            return False
        if not self.end.recv(16, socket.MSG_PEEK):  # The supervisor is gone, and the executor may not be.
            os._exit(1)
        return True


def stand_by(channel: Channel, prepare: Callable[[], T], on_promotion: Callable[[], None]) -> T:
    """Returns what `prepare` does, once that is done and this process is the executor.

    Only a privileged process may raise a priority. So `prepare` gets a thread whose priority is lowered, and
    the calling thread keeps its own.
    """
    if channel.is_promoted():
        on_promotion()
        return prepare()
    _retitle(ACTIVE, COLD)
    oom_score = _swap_oom_score("1000")  # If memory runs out, the kernel kills this process first.
    with ThreadPoolExecutor(1, "standby", initializer=os.nice, initargs=(NICENESS,)) as pool:
        prepared = pool.submit(prepare)
        while not (prepared.done() or channel.is_promoted(0.05)):
            pass
        if prepared.done():
            prepared.result()
            pool.shutdown()
            gc.freeze()  # so that the collection before its first step is short
            _retitle(COLD, WARM)
            report("standby")
            channel.is_promoted(None)
        for title in (COLD, WARM):
            _retitle(title, ACTIVE)
        _swap_oom_score(oom_score)
        _restore_priorities()
        on_promotion()
        return prepared.result()


def _restore_priorities() -> None:
    own = os.getpriority(os.PRIO_PROCESS, threading.get_native_id())
    for thread in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, int(thread.name), own)


def _swap_oom_score(score: str) -> str:
    with suppress(OSError):
        before = (file := Path("/proc/self/oom_score_adj")).read_text()
        file.write_text(score)
        return before
    return "0"


def _retitle(old: bytes, new: bytes) -> None:
    """So that whoever looks for the executor by its command line, to watch or kill it, finds only that."""
    with suppress(OSError, ValueError, IndexError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        arguments = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45])
        memory.seek(arguments + Path("/proc/self/cmdline").read_bytes().rindex(old))
        if memory.read(len(old)) == old:
            memory.seek(-len(old), os.SEEK_CUR)
            memory.write(new)
