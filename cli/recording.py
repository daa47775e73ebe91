"""A request's history as a file. The format is a promise, which docs/debugging.md describes.

Readers ignore fields that they do not know, so one may be added. Anything else needs a new VERSION.
"""

import codecs
import hashlib
import os
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from tokenbus import __version__
from tokenbus.cli.escape import escaped
from tokenbus.infra.diagnostics.history import BOUNDARIES, History
from tokenbus.infra.errors import StartupError
from tokenbus.schemas import codec
from tokenbus.schemas.validation import flaw_of

T = TypeVar("T", bound=msgspec.Struct)

FORMAT = "tokenbus-recording"
VERSION = 1
CALLERS_HASHES = {"cache_salt": None, "routing_key": None, "tenant": ""}
"""Fields left out of a recording: they link it to the caller's other requests, and no replay needs them."""


class NoRecordingError(StartupError):
    """There is no such file, or it is of another kind."""


class _Heading(msgspec.Struct):
    format: str = ""
    version: int = 0


class _Recording(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = VERSION
    written_by: str = ""
    sha256: str | None = None
    history: msgspec.Raw


def write(history: History, path: Path) -> None:
    """Only its owner can read the file, and it appears whole or not at all. Raises StartupError."""
    body = msgspec.json.encode(_without_hashes(history))
    lines = msgspec.Raw(body.replace(b'{"position":', b'\n{"position":'))  # in a string, " is \"
    recording = _Recording(written_by=f"tokenbus {__version__}", sha256=_digest(body), history=lines)
    try:
        if path == Path("-") or (path.exists() and not path.is_file()):
            raise StartupError(f"--export needs the name of a file, and {path} is something else.")
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".tokenbus-") as folder:
            draft = Path(folder, path.name)
            draft.touch(mode=0o600)
            with draft.open("wb") as file:
                file.write(msgspec.json.encode(recording) + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except OSError as error:
        raise StartupError(f"Cannot write {path} ({error.strerror}).") from None


def read(path: Path) -> History:
    """Raises StartupError."""
    try:
        content = path.read_bytes().removeprefix(codecs.BOM_UTF8)  # as some editors save it
    except OSError as error:
        raise NoRecordingError(f"Cannot read {path} ({error.strerror}).") from None
    if FORMAT.encode() not in content:
        raise NoRecordingError(f"{path} is not a recording. `tokenbus replay ID --export FILE` writes one.")
    try:
        heading = msgspec.json.decode(content, type=_Heading)
        if heading.format != FORMAT or heading.version < 1:
            raise ValueError("its format and version are missing")
        if heading.version > VERSION:
            raise StartupError(
                f"{path} is a recording of version {heading.version}, and this tokenbus reads up to "
                f"{VERSION}. Upgrade tokenbus."
            )
        recording = msgspec.json.decode(content, type=_Recording)
        if recording.sha256 not in (None, _digest(bytes(recording.history))):
            raise ValueError("its checksum is wrong; if you have edited it, remove `sha256`")
        history = msgspec.json.decode(recording.history, type=History)
        _check(history)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise StartupError(f"{path} is damaged ({escaped(str(error))}).") from None
    return history


def _digest(body: bytes) -> str:
    return hashlib.sha256(msgspec.json.format(body, indent=-1)).hexdigest()


def _check(history: History) -> None:
    """Check what the types cannot. Raises ValueError."""
    for message in filter(None, (history.record, history.prompts)):
        if flaw := flaw_of(message):
            raise ValueError(f"its {type(message).__name__} is unsound: {flaw}")
    for log in BOUNDARIES:
        if log.name not in history.logs:
            raise ValueError(f"it lacks the {log.name} log")
        for entry in history.logs[log.name]:
            if not isinstance(codec.decode(codec.encode(entry.message)), log.carries):
                raise ValueError(f"position {entry.position} does not belong in the {log.name} log")


def _without_hashes(history: History) -> History:
    history = replace(history, record=replace(history.record, tenant=""))
    if (prompts := history.prompts) is None:
        return history
    request = _unhashed(prompts.request)
    if terms := getattr(request, "terms", None):
        request = replace(request, terms=[*map(_unhashed, terms)])
    return replace(history, prompts=replace(prompts, request=request, jobs=[*map(_unhashed, prompts.jobs)]))


def _unhashed(holder: T) -> T:
    return replace(holder, **{name: blank for name, blank in CALLERS_HASHES.items() if hasattr(holder, name)})
