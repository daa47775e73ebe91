"""The files and batches of /v1/files and /v1/batches. They lie on the bus, so any gateway can serve them."""

import re
import secrets
import time
from typing import Literal

from tokenbus.schemas.base import Failure, Message, Record

FILE_PREFIX, BATCH_PREFIX = "file-", "batch_"
ID = re.compile(rf"({FILE_PREFIX}|{BATCH_PREFIX})[0-9a-f]{{24}}")
MAX_BATCH_LINES = 1_000_000

BatchOutcome = Literal["completed", "failed", "expired", "cancelled"]


def new_id(prefix: str) -> str:
    """Ids sort by age, so a page of a list can follow an item that has since been deleted."""
    return f"{prefix}{time.time_ns() // 1000:014x}{secrets.token_hex(5)}"


class Listed(Message, frozen=True, kw_only=True):
    """What the record of a file and that of a batch share. Times are whole seconds since the epoch."""

    id: str
    tenant: str
    created_at: int
    keep_seconds: int
    """How long a file is kept after it is created, or a batch and its results after it has ended."""
    size: int = 0
    """The bytes of a file, or of the results of a batch that have no files yet."""


class FileRecord(Listed, frozen=True, kw_only=True, tag="FileRecord"):
    """Stored once the file's contents are complete."""

    filename: str
    purpose: Literal["batch", "batch_output"]
    end: int
    """The position of its last `FilePiece`. A gateway that has lost a batch may still write more."""
    omitted: list[int] = []
    """In a batch's error file, the lines that also have a result in its output file."""


class FileKey(Message, frozen=True, kw_only=True, tag="FileKey"):
    """A file's pieces are sealed with this, so overwriting it erases them."""

    secret: bytes


class TokenCounts(Record, frozen=True):
    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0

    def __add__(self, other: "TokenCounts") -> "TokenCounts":
        return TokenCounts(
            self.input + other.input,
            self.cached + other.cached,
            self.output + other.output,
            self.reasoning + other.reasoning,
        )


class LineResult(Record, frozen=True):
    """Describes one line of an output or error file."""

    line: int
    """The number of the input's line, from 1."""
    size: int
    tokens: TokenCounts


class FilePiece(Message, frozen=True, kw_only=True, tag="FilePiece"):
    """A part of one write to a file. A write counts once all of its pieces are stored."""

    write: str
    index: int
    count: int
    sealed: bytes
    results: list[LineResult] = []
    """In the last piece of a write to an output or error file: what the write holds."""


class BatchRecord(Listed, frozen=True, kw_only=True, tag="BatchRecord"):
    """Stored again with every change, by compare-and-set."""

    input_file: str
    output_file: str
    error_file: str
    endpoint: str | None
    """None lets each line name its own."""
    models: list[str]
    """The models that were served when it was created. The first is for lines that name none."""
    completion_window: str
    expires_at: int
    metadata: dict[str, str] | None = None
    owner: str = ""
    """The route of the gateway that runs it. Another takes over when that gateway's heartbeats stop."""
    total: int = 0
    completed: int = 0
    failed: int = 0
    tokens: TokenCounts = TokenCounts()
    in_progress_at: int | None = None
    cancelling_at: int | None = None
    finalizing_at: int | None = None
    outcome: BatchOutcome | None = None
    """It is fixed at `finalizing_at`, with the counts and `files`."""
    failure: Failure | None = None
    files: list[FileRecord] = []
    ended_at: int | None = None
    """From then on, its `files` have records of their own."""
