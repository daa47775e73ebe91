"""A disk that a test or a benchmark may fill: a small tmpfs, in a mount namespace of its own.

It needs no root. Other processes reach it through /proc, and it ends with the process that made it.
"""

import errno
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

MIB = 2**20
HOLD = 'mount -t tmpfs -o size="$1" small "$2" && echo mounted && read _'


class SmallDisk:
    """`with SmallDisk() as disk:` gives `disk.path`. Raises OSError where namespaces are not allowed."""

    def __init__(self, size=512 * MIB):
        self.size = size

    def __enter__(self):
        self._mount_point = tempfile.TemporaryDirectory(prefix="tokenbus-disk-")
        name = self._mount_point.name
        command = ["unshare", "--map-root-user", "--mount", "sh", "-c", HOLD, "sh", str(self.size), name]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.path = Path(f"/proc/{self._holder.pid}/root{name}")
        if not self._holder.stdout.readline() or shutil.disk_usage(self.path).total != self.size:
            self.__exit__()
            raise OSError("cannot mount a file system in a namespace")
        return self

    def __exit__(self, *_):
        self._holder.communicate()
        self._mount_point.cleanup()

    @contextmanager
    def full(self):
        """Another file takes all of the disk."""
        with tempfile.TemporaryFile(dir=self.path) as filler:
            taken, piece = 0, shutil.disk_usage(self.path).free
            while piece >= 512:
                try:
                    os.posix_fallocate(filler.fileno(), taken, piece)
                    taken += piece
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    piece = min(piece // 2, max(shutil.disk_usage(self.path).free, 512))
            yield


@contextmanager
def small_disk_if_allowed(size=512 * MIB):
    """A SmallDisk, or else None."""
    with ExitStack() as stack:
        try:
            disk = stack.enter_context(SmallDisk(size))
        except OSError:
            disk = None
        yield disk
