"""Takes one program out of a package of the system's package manager, into the user's cache.

Unpacking needs no root and, unlike installing, starts no system service. A program appears in the cache
whole or not at all.
"""

import fcntl
import os
import platform
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from tokenbus.infra.settings import cache_folder

TIMEOUT = 300
"""Seconds for each command."""


class Unavailable(Exception):
    """The message says why, as part of a sentence."""


def program_folder() -> Path:
    """Machines of different kinds may share a home folder."""
    return cache_folder() / "bin" / platform.machine()


def unpack_program(package: str, program: str, say: Callable[[str], None] = print) -> Path:
    """The program's path. Of several processes that ask at once, one gets it and the others wait."""
    manager = next((name for name in _UNPACKERS if shutil.which(name)), None)
    if manager is None:
        raise Unavailable(f"this system has none of {', '.join(_UNPACKERS)}")
    target = program_folder().absolute() / program
    work = target.with_name(f".{program}.unpacking")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_name(f".{program}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.access(target, os.X_OK):
                say(f"Getting {program} with {manager}, into {target.parent}")
                shutil.rmtree(work, ignore_errors=True)  # A process that was killed has left it.
                work.mkdir()
                try:
                    _UNPACKERS[manager](package, work)
                    _publish(program, work, target)
                finally:
                    shutil.rmtree(work, ignore_errors=True)
    except OSError as error:
        raise Unavailable(f"{error.filename or target.parent}: {error.strerror}") from None
    return target


def _publish(program: str, work: Path, target: Path) -> None:
    if (found := next(work.glob(f"usr/*bin/{program}"), None)) is None:
        raise Unavailable("the package does not have it")
    _run(work, str(found), "--version")  # It may lack a library, or the disk may forbid programs.
    with found.open("rb") as file:
        os.fsync(file.fileno())
    found.replace(target)


def _unpack_deb(package: str, work: Path) -> None:
    try:
        _run(work, "apt-get", "-qq", "download", package)
    except Unavailable:
        # The system's package lists may be absent or stale, and only root can update those.
        (work / "lists/partial").mkdir(parents=True)
        (work / "cache").mkdir()
        apt = ("apt-get", "-qq", "-o", f"Dir::State::Lists={work}/lists", "-o", f"Dir::Cache={work}/cache")
        warnings = _run(work, *apt, "update")
        if not any((work / "lists").glob("*Packages*")):  # It exits 0 even if it has reached no mirror.
            raise Unavailable(f"apt-get has no package lists: {_reason(warnings)}") from None
        _run(work, *apt, "download", package)
    for archive in work.glob("*.deb"):
        _run(work, "dpkg", "--extract", archive.name, ".")


def _unpack_rpm(package: str, work: Path) -> None:
    _run(work, "dnf", "--quiet", "download", package)
    for archive in work.glob(f"*.{platform.machine()}.rpm"):
        _run(work, "sh", "-c", 'rpm2cpio "$0" | cpio -id --quiet', archive.name)


def _unpack_bottle(package: str, work: Path) -> None:
    """A bottle has its files below PACKAGE/VERSION."""
    _run(work, "brew", "fetch", "--force-bottle", package)
    unpack = 'mkdir usr && tar -xf "$(brew --cache --force-bottle "$0")" -C usr --strip-components 2'
    _run(work, "sh", "-c", unpack, package)


_UNPACKERS = {"apt-get": _unpack_deb, "dnf": _unpack_rpm, "brew": _unpack_bottle}


def _run(folder: Path, *command: str) -> str:
    """Returns its standard error."""
    name = Path(command[0]).name
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{name} did not finish in {TIMEOUT} s") from None
    if done.returncode:
        raise Unavailable(f"{name} failed: {_reason(done.stderr)}")
    return done.stderr


def _reason(output: str) -> str:
    """apt marks its errors, and puts the cause before the consequences."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return next((line for line in lines if line.startswith("E:")), lines[0] if lines else "no reason given")
