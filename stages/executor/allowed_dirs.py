"""Opens the files at a caller's path, and only where the operator has allowed that."""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple


class AllowedDirs(NamedTuple):
    folders: Sequence[Path] | None
    """Resolved. None allows any."""
    flag: str
    error: type[Exception]
    """Is raised with a clause about the folder."""

    def resolve(self, path: Path) -> Path:
        """Without links and `..`. The refusal is the same whether or not something is there."""
        try:
            resolved = Path(os.path.realpath(path))
        except ValueError:
            raise self.error("its path is not a valid one") from None
        if self.folders is not None and not any(map(resolved.is_relative_to, self.folders)):
            raise self.error(f"it is outside the folders of {self.flag}")
        return resolved

    def open(self, path: Path) -> BinaryIO:
        """Also raises OSError."""
        # A named pipe would block, and a link may have been put there since the path was resolved.
        descriptor = os.open(self.resolve(path), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise self.error(f"its {path.name} is not a regular file")
        return os.fdopen(descriptor, "rb")
