"""Keeps the embedded broker away from a full disk, which is then only an outage like any other.

A broker whose write has failed cannot be trusted to go on: nats-server 2.9.10 deadlocks that stream, and
others switch JetStream off. So it is killed as soon as room runs short, and started again once there is room.
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tokenbus.infra.process.block_index import note_erasures

STORE = "jetstream"
STREAMS = Path(STORE, "$G", "streams")
STOP_BELOW = 8 * 2**20
ROOM_TO_RUN = 32 * 2**20
"""The free bytes that the broker needs in order to start."""
CHECK_INTERVAL = 0.5
"""Seconds between the checks that cost more than a system call."""
NO_SPACE = re.compile(rb"no space left on device|disk quota exceeded")
BACKUP = ".idx.backup"


def has_room(folder: Path) -> bool:
    """Whether the broker may start. Only a real write shows a quota, or a lack of inodes."""
    if shutil.disk_usage(folder).free < ROOM_TO_RUN:
        return False
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**20))
    except OSError as error:
        return error.errno not in (errno.ENOSPC, errno.EDQUOT)
    return True


def is_paused(folder: Path) -> bool:
    """Whether the server in this folder waits for room. A lock says so, since no file could be written."""
    with suppress(OSError):
        lock = os.open(folder / STORE, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(lock)
    return False


class DiskGuard:
    def __init__(self, folder: Path, log: Path) -> None:
        self._folder, self._log = folder, log
        self._log_read = 0
        self._pause_lock: int | None = None
        self._checked = 0.0
        self._lost_indexes: set[Path] = set()

    def obstacle(self, running: bool) -> str | None:
        """Why the broker must not run now, if so. Call it often, and also before each restart."""
        with suppress(OSError):  # the folder has been deleted, or its disk has another fault
            if self._pause_lock is None and self._is_full(running):
                self._pause_lock = os.open(self._folder / STORE, os.O_RDONLY)
                with suppress(OSError):  # a network file system may not lock a folder
                    fcntl.flock(self._pause_lock, fcntl.LOCK_EX)
            elif self._pause_lock is not None and not running and self._is_due() and has_room(self._folder):
                os.close(self._pause_lock)
                self._pause_lock = None
            if self._pause_lock is None and not running:
                mend_streams(self._folder)
                self._read_log()
        return None if self._pause_lock is None else f"the disk of {self._folder} is full"

    def _is_full(self, running: bool) -> bool:
        if not running:
            return not has_room(self._folder)
        if shutil.disk_usage(self._folder).free < STOP_BELOW:
            return True
        if not self._is_due():
            return False
        # The disk may have been full between two looks. A purge too removes an index, but only for a moment.
        before, self._lost_indexes = self._lost_indexes, _back_up_indexes(self._folder)
        return bool(before & self._lost_indexes or NO_SPACE.search(self._read_log()))

    def _read_log(self) -> bytes:
        """What the broker has logged since the last call."""
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(self._log_read)
            news, self._log_read = log.read(), log.tell()
            return news
        return b""

    def _is_due(self) -> bool:
        now = time.monotonic()
        if due := now - self._checked >= CHECK_INTERVAL:
            self._checked = now
        return due


def _back_up_indexes(folder: Path) -> set[Path]:
    """Give the index of each stream's last block a second name. Returns the indexes that are missing.

    nats-server 2.9 deletes the index when a write to the block fails. It says which messages were deleted,
    and is all that an empty stream has of its position. It is written in place, so a hard link stays current.
    Later versions have no such files.
    """
    missing, indexed = set(), False
    for stream in (folder / STREAMS).glob("*"):
        with suppress(OSError, IndexError):  # the broker adds and removes files meanwhile
            index, backup = _index_and_backup(_blocks(stream)[-1])
            if not index.exists():
                missing.add(index)
                continue
            indexed = True
            if not (backup.exists() and backup.samefile(index)):
                _remove_backups(stream)
                backup.hardlink_to(index)
    return missing if indexed else set()


def mend_streams(folder: Path) -> None:
    """Undo what crashes and failed writes have done to the files of a broker that is not running."""
    for stream in (folder / STREAMS).glob("*"):
        with suppress(OSError, IndexError):
            *earlier, last = _blocks(stream)
            index, backup = _index_and_backup(last)
            if backup.exists() and not index.exists():
                backup.rename(index)
            _remove_backups(stream)
            # Of a block that was begun and never written, the broker would take the position to be 0.
            begun = not last.stat().st_size and not (index.exists() and index.stat().st_size)
            if begun and earlier and _index_and_backup(earlier[-1])[0].exists():
                last.unlink()
                index.unlink(missing_ok=True)
        for block in _blocks(stream):
            with suppress(OSError, ValueError):  # The broker builds an index that it cannot read anew.
                note_erasures(block)


def _remove_backups(stream: Path) -> None:
    for backup in stream.glob(f"*{BACKUP}"):
        backup.unlink()


def _blocks(stream: Path) -> list[Path]:
    return sorted((stream / "msgs").glob("*.blk"), key=lambda block: int(block.stem))


def _index_and_backup(block: Path) -> tuple[Path, Path]:
    return block.with_suffix(".idx"), block.parent.with_name(block.stem + BACKUP)
