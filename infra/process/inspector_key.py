"""The key that keeps other users of the machine out of the inspector, where there is no --admin-key."""

import errno
import fcntl
import logging
import os
import re
import secrets
from pathlib import Path

from msgspec.structs import replace

from tokenbus.infra.process.broker import INSPECTOR_KEY_FILE, data_folder
from tokenbus.infra.settings import Settings

logger = logging.getLogger(__name__)

KEY_BYTES = 24
_KEY = re.compile(rb"[0-9a-f]{%d}" % (2 * KEY_BYTES))


def with_inspector_key(settings: Settings) -> Settings:
    """The key is kept in the data folder. Where that fails, it lasts until the process ends."""
    if settings.admin_key or settings.inspector_key:
        return settings
    key, path = secrets.token_hex(KEY_BYTES), data_folder(settings) / INSPECTOR_KEY_FILE
    try:
        key = _kept(path, key)
    except OSError as error:
        logger.warning("the inspector's key will change at the next start: %s: %s", path, error.strerror)
    return replace(settings, inspector_key=key)


def inspector_link(settings: Settings) -> str:
    """It signs in, unless the key is the operator's own."""
    fragment = f"#key={settings.inspector_key}" if settings.inspector_key else ""
    return f"http://{settings.own_address}/ui{fragment}"


def _kept(path: Path, new: str) -> str:
    """The key in the file. One that is damaged, or that other users could read, gives way to `new`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+b") as file:
        if (status := os.fstat(file.fileno())).st_uid != os.getuid():
            raise PermissionError(errno.EPERM, "It belongs to another user")
        fcntl.flock(file, fcntl.LOCK_EX)  # Gateways may share the folder.
        if _KEY.fullmatch(old := file.read().strip()) and not status.st_mode & 0o077:
            return old.decode()
        os.fchmod(file.fileno(), 0o600)
        file.seek(0)
        file.write(f"{new}\n".encode())
        file.truncate()
    return new
