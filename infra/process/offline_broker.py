"""Opens a stopped server's folder, with a private broker that lasts as long as a command.

A broker deletes what has aged out as soon as it starts. So a reader's broker runs in a scratch folder,
on streams without limits whose files are links to the real ones, or copies of those that it may write.
The folder stays locked meanwhile, so that no server starts on it.
"""

import asyncio
import fcntl
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

from tokenbus.infra.bus.catalog import attach
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import LOCK_FILE, EmbeddedBroker
from tokenbus.infra.process.disk import STREAMS
from tokenbus.infra.process.supervisor import Child, Supervisor
from tokenbus.infra.settings import Settings

PURGED = "__msgs__"
"""Where the broker moves a purged stream's files, to delete them at its leisure."""
UNLIMITED = {"max_age": 0, "max_bytes": -1, "max_msgs": -1}
STOP_TIMEOUT = 30.0


@contextmanager
def reading(folder: Path) -> Iterator[str | None]:
    """The URL of a broker with all that the folder holds, or None if a server is running there."""
    with _locked(folder, fcntl.LOCK_SH) as stopped:
        if not stopped:
            yield None
            return
        with tempfile.TemporaryDirectory(prefix="tokenbus-") as name:
            scratch = Path(name)
            try:
                streams = [meta.parent for meta in sorted((folder / STREAMS).glob("*/meta.inf"))]
                # A stream's settings have a checksum, so it is the broker that must write them.
                with _broker(scratch) as url:
                    asyncio.run(_declare_unlimited(url, streams))
                for stream in streams:
                    _mirror(stream, scratch / STREAMS / stream.name)
            except (OSError, ValueError) as error:
                raise StartupError(f"Cannot read the streams in {folder} ({error}).") from None
            with _broker(scratch) as url:
                yield url


@contextmanager
def changing(folder: Path) -> Iterator[str | None]:
    """`reading`, but on the folder's own files."""
    with _locked(folder, fcntl.LOCK_EX) as stopped:
        if not stopped:
            yield None
            return
        with tempfile.TemporaryDirectory(prefix="tokenbus-") as name:
            Path(name, "jetstream").symlink_to(folder / "jetstream")
            with _broker(Path(name)) as url:
                yield url
        for purged in (folder / STREAMS).glob(f"*/{PURGED}"):
            shutil.rmtree(purged, ignore_errors=True)


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[bool]:
    """Hold the folder's lock. Yields False if a server has it."""
    try:
        if not (folder / "jetstream").is_dir():
            raise StartupError(f"No server has kept data in {folder}. Give --data-dir, --port or --nats-url.")
        # A copy of the streams has no lock, and a reader may not be allowed to make one.
        absent = mode == fcntl.LOCK_SH and not (folder / LOCK_FILE).exists()
        lock = os.open(folder, os.O_RDONLY) if absent else os.open(folder / LOCK_FILE, os.O_CREAT, 0o600)
    except OSError as error:
        raise StartupError(f"Cannot open {folder} ({error.strerror}).") from None
    try:
        if _take(lock, mode):
            yield True
        elif mode == fcntl.LOCK_EX and _take(lock, fcntl.LOCK_SH):
            raise StartupError(f"Another command is reading {folder}. Try again when it has ended.")
        else:
            yield False
    finally:
        os.close(lock)


def _take(lock: int, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _broker(folder: Path) -> Iterator[str]:
    broker = EmbeddedBroker(Settings(data_dir=folder))
    child = Child("broker", broker.command, {}, cwd=folder, log=broker.log)
    with Supervisor() as supervisor:
        try:
            supervisor.start(child)
            while not broker.answers():
                if child.exit_code is not None:
                    last_words = broker.log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise StartupError(f"nats-server {child.exit_reason} while starting: {last_words}")
                time.sleep(0.005)
            yield broker.url
        finally:
            supervisor.stop([child], STOP_TIMEOUT)
            os.close(broker.lock)


async def _declare_unlimited(url: str, streams: list[Path]) -> None:
    configs = [json.loads((stream / "meta.inf").read_bytes()) | UNLIMITED for stream in streams]
    async with aclosing(await attach(Settings(nats_url=url), "")) as bus:
        for config in configs:
            config.pop("Created", None)
            subject = f"$JS.API.STREAM.CREATE.{config.get('name')}"
            reply = await bus.link.nc.request(subject, json.dumps(config).encode(), STOP_TIMEOUT)
            if error := json.loads(reply.data).get("error"):
                raise ValueError(error.get("description"))


def _mirror(stream: Path, copy: Path) -> None:
    for part in ("msgs", "obs"):
        shutil.rmtree(copy / part, ignore_errors=True)
        if (stream / part).is_dir():
            shutil.copytree(
                stream / part,
                copy / part,
                ignore=shutil.ignore_patterns("*.blk"),
                copy_function=shutil.copyfile,
            )
            for made in (copy / part, *(copy / part).rglob("*/")):
                made.chmod(0o700)  # the original may be read-only
    blocks = sorted((stream / "msgs").glob("*.blk"), key=lambda block: int(block.stem))
    for block in blocks[:-1]:
        (copy / "msgs" / block.name).symlink_to(block)
    for block in blocks[-1:]:  # the one that the broker appends to, or cuts a torn write off
        shutil.copyfile(block, copy / "msgs" / block.name)
