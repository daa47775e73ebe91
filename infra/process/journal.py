"""Where a supervised worker notes its leases on jobs, so that its supervisor can end them when it dies.

The journal is a ring in memory that both share, so a note costs no system call and outlives SIGKILL. A note
that is torn or overwritten only leaves its lease to run out.
"""

import functools
import math
import mmap
import os
import struct
import time

JOURNAL_FD = "TOKENBUS_INTERNAL_JOURNAL_FD"

_NOTE = struct.Struct("d?247p")
"""When, by the machine's monotonic clock, whether the lease is held from then on, and its subject."""
_SIZE = 4096 * _NOTE.size


class Journal:
    def __init__(self, fd: int) -> None:
        self._ring, self._at = mmap.mmap(fd, _SIZE), 0

    def note(self, lease: str, *, held: bool) -> None:
        _NOTE.pack_into(self._ring, self._at, time.monotonic(), held, lease.encode())
        self._at = (self._at + _NOTE.size) % _SIZE


@functools.cache
def _own() -> Journal | None:
    return Journal(int(os.environ[JOURNAL_FD])) if JOURNAL_FD in os.environ else None


def note_lease(lease: str, *, held: bool) -> None:
    """Call it when a lease is taken or renewed, and when it is ended or passed on."""
    if journal := _own():
        journal.note(lease, held=held)


def new_journal() -> int:
    os.ftruncate(fd := os.memfd_create("tokenbus-leases"), _SIZE)
    return fd


def read_leases(fd: int) -> dict[str, float]:
    """As in `Holdings`."""
    notes = sorted(_NOTE.iter_unpack(os.pread(fd, _SIZE, 0)), key=lambda note: note[0])
    return {lease.decode(errors="replace"): at if held else -math.inf for at, held, lease in notes if lease}
