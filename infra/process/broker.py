"""The embedded broker: a real nats-server on loopback, in a private folder that one server holds."""

import fcntl
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.disk import STORE, DiskGuard, has_room, mend_streams
from tokenbus.infra.process.system_package import Unavailable, program_folder, unpack_program
from tokenbus.infra.settings import Settings

URL_FILE = "broker.url"
LOCK_FILE = "lock"
INSPECTOR_KEY_FILE = "inspector.key"
CONTENTS = {"jetstream", "broker.conf", "broker.log", URL_FILE, LOCK_FILE, INSPECTOR_KEY_FILE}

# The streams have limits of their own. Without max_file_store, the broker would refuse to create them
# unless all of their limits together fitted the free disk.
CONFIG = """\
listen: "127.0.0.1:{port}"
authorization {{ token: "{token}", timeout: 30 }}
jetstream {{ store_dir: ".", max_file_store: 1024GB{sync} }}
"""
SYNC_ALWAYS = ", sync_interval: always"
SYNCS_FROM = (2, 10)
ASK_JETSTREAM = (
    'CONNECT {{"auth_token":"{token}","verbose":false}}\r\nSUB reply 1\r\nPUB $JS.API.INFO reply 0\r\n\r\n'
)


def find_nats_server() -> str | None:
    """Debian puts it in /usr/sbin, which is on few users' PATH."""
    folders = [os.environ.get("PATH", os.defpath), f"{sys.prefix}/bin", "/usr/sbin", "/usr/local/sbin"]
    found = shutil.which("nats-server", path=os.pathsep.join([*folders, str(program_folder())]))
    return found and str(Path(found).absolute())


def get_nats_server(say: Callable[[str], None] = print) -> str:
    """The machine's own, or else one from its package manager."""
    try:
        return find_nats_server() or str(unpack_program("nats-server", "nats-server", say))
    except Unavailable as reason:
        raise StartupError(
            f"nats-server is not installed, and getting it failed ({reason}). "
            "Put it on PATH, from your system's packages or https://nats.io/download, or give --nats-url."
        ) from None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def data_folder(settings: Settings) -> Path:
    if settings.data_dir is not None:
        return settings.data_dir.absolute()
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state, "tokenbus", str(settings.port))


def running_broker_url(settings: Settings) -> str | None:
    """The URL, with its credential, of the broker that was last started in the data folder."""
    try:
        return (data_folder(settings) / URL_FILE).read_text().strip()
    except OSError:
        return None


def embedded_folder(settings: Settings) -> Path | None:
    """The data folder, if `nats_url` is that of the broker in it."""
    embedded = settings.nats_url is not None and settings.nats_url == running_broker_url(settings)
    return data_folder(settings) if embedded else None


def wait_for_another_broker(settings: Settings) -> None:
    """Returns once a server has started in the data folder with a broker other than `nats_url`."""
    while running_broker_url(settings) in (None, "", settings.nats_url):
        time.sleep(0.5)


class EmbeddedBroker:
    """Locks and prepares the folder. The caller runs `command` in it."""

    def __init__(self, settings: Settings) -> None:
        binary = find_nats_server()
        if binary is None:
            raise StartupError(
                "nats-server is not installed. Get it with `apt install nats-server`, your system's "
                "equivalent, or from https://nats.io/download. Or give --nats-url."
            )
        if settings.sync_writes:
            _require_sync(binary)
        self.folder = data_folder(settings)
        self.log = self.folder / "broker.log"
        self.port = free_port()
        token = secrets.token_hex(24)
        self.url = f"nats://{token}@127.0.0.1:{self.port}"
        self._question = ASK_JETSTREAM.format(token=token).encode()
        self.disk = DiskGuard(self.folder, self.log)
        config = CONFIG.format(port=self.port, token=token, sync=SYNC_ALWAYS if settings.sync_writes else "")
        self.command = [binary, "--config", str(self.folder / "broker.conf")]
        try:
            self.lock = self._take_folder()
            mend_streams(self.folder)
            _write_private(self.folder / "broker.conf", config)
            _write_private(self.folder / URL_FILE, self.url + "\n")
            _write_private(self.log, "")
        except BlockingIOError:
            raise StartupError(f"Another server is using {self.folder}. Give another --data-dir.") from None
        except OSError as error:
            raise StartupError(
                f"Cannot keep data in {self.folder} ({error.strerror}). Give another --data-dir."
            ) from None

    def _take_folder(self) -> int:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not has_room(self.folder):
            raise StartupError(
                f"The disk of {self.folder} is full. Free some space, or give another --data-dir."
            )
        # A folder with other things in it, or a volume that root made, is not ours to close.
        if (
            self.folder.stat().st_uid == os.getuid()
            and {one.name for one in self.folder.iterdir()} <= CONTENTS
        ):
            self.folder.chmod(0o700)
        streams = self.folder / STORE
        streams.mkdir(mode=0o700, exist_ok=True)
        if streams.lstat().st_uid != os.getuid():
            raise StartupError(
                f"{streams} belongs to another user. Run as that user, or give another --data-dir."
            )
        streams.chmod(0o700)  # a copy or a restored backup may have lost its mode
        lock = os.open(self.folder / LOCK_FILE, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return lock

    def answers(self) -> bool:
        """Whether JetStream answers. A broker that has switched it off still greets a new connection."""
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=0.25) as connection:
                if not connection.recv(4096).startswith(b"INFO"):
                    return False
                connection.sendall(self._question)
                return connection.recv(4096).startswith(b"MSG")
        except OSError:
            return False


def _require_sync(binary: str) -> None:
    try:
        said = subprocess.run([binary, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError as error:
        raise StartupError(f"Cannot run {binary} ({error.strerror}). Install it again.") from None
    if (version := re.search(r"(\d+)\.(\d+)\S*", said)) and (int(version[1]), int(version[2])) < SYNCS_FROM:
        raise StartupError(
            f"--sync-writes needs nats-server 2.10 or later, and {binary} is {version[0]}. "
            "Put a newer one on PATH, from https://nats.io/download."
        )


def _write_private(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
