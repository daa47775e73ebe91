"""The bodies and replies of /v1/files and /v1/batches."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.json_body import Json, parse
from tokenbus.schemas.batches import BatchRecord, FileRecord, Listed
from tokenbus.schemas.model import Task

L = TypeVar("L", bound=Listed)

MAX_SECONDS = 30 * 86400
"""The longest that a file is kept, and that a batch may take."""
TASKS: dict[str, Task] = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), "generate"),
    "/v1/embeddings": "embed",
    **dict.fromkeys(("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"), "score"),
}
"""The routes that a line may call."""
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=1, le=MAX_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


class FileForm(Struct):
    """An upload's fields, besides the file."""

    purpose: Literal["batch"]
    expires_after: ExpiresAfter | None = None


class BatchBody(Struct):
    input_file_id: str
    endpoint: str | None = None
    completion_window: str = "24h"
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter | None = None

    def task(self) -> Task | None:
        if self.endpoint is not None and self.endpoint not in TASKS:
            raise invalid("endpoint", f"expected one of {', '.join(f'`{one}`' for one in TASKS)}")
        return TASKS.get(self.endpoint or "")

    def window_seconds(self) -> int:
        parts = re.fullmatch(r"([1-9][0-9]{0,6})([smhd])", self.completion_window)
        if parts is None or (seconds := int(parts[1]) * _UNITS[parts[2]]) > MAX_SECONDS:
            raise invalid("completion_window", "expected a time such as `24h`, of at most `30d`")
        return seconds


class Paging(Struct):
    after: str = ""
    limit: str = ""
    order: Literal["asc", "desc"] = "desc"


def page_of(
    records: Sequence[L], query: Mapping[str, str], render: Callable[[L], Json], *, default: int, most: int
) -> Json:
    paging = parse(dict(query), Paging)
    if (
        not re.fullmatch(r"[0-9]{0,5}", paging.limit)
        or not 0 < (limit := int(paging.limit or default)) <= most
    ):
        raise invalid("limit", f"expected a number from 1 to {most}")
    ascends, after = paging.order == "asc", paging.after
    left = [one for one in records if not after or (one.id > after if ascends else one.id < after)]
    shown = sorted(left, key=lambda one: one.id, reverse=not ascends)[:limit]
    return {
        "object": "list",
        "data": [*map(render, shown)],
        "first_id": shown[0].id if shown else None,
        "last_id": shown[-1].id if shown else None,
        "has_more": len(left) > limit,
    }


def file_object(file: FileRecord) -> Json:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.created_at,
        "expires_at": file.created_at + file.keep_seconds,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


def status_of(batch: BatchRecord) -> str:
    if batch.outcome and batch.ended_at:
        return batch.outcome
    if batch.cancelling_at:
        return "cancelling"
    return "finalizing" if batch.outcome else "in_progress" if batch.in_progress_at else "validating"


def batch_object(batch: BatchRecord) -> Json:
    status, failure, tokens = status_of(batch), batch.failure, batch.tokens
    files = {file.id: file.id for file in batch.files if batch.ended_at}
    error = failure and {"code": failure.code, "message": failure.message, "param": None, "line": None}
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint or "",
        "input_file_id": batch.input_file,
        "completion_window": batch.completion_window,
        "status": status,
        "errors": error and {"object": "list", "data": [error]},
        "output_file_id": files.get(batch.output_file),
        "error_file_id": files.get(batch.error_file),
        "created_at": batch.created_at,
        "in_progress_at": batch.in_progress_at,
        "expires_at": batch.expires_at,
        "cancelling_at": batch.cancelling_at,
        "finalizing_at": batch.finalizing_at,
        **{
            f"{outcome}_at": batch.ended_at if status == outcome else None
            for outcome in ("completed", "failed", "expired", "cancelled")
        },
        "request_counts": {"total": batch.total, "completed": batch.completed, "failed": batch.failed},
        "usage": {
            "input_tokens": tokens.input,
            "input_tokens_details": {"cached_tokens": tokens.cached},
            "output_tokens": tokens.output,
            "output_tokens_details": {"reasoning_tokens": tokens.reasoning},
            "total_tokens": tokens.input + tokens.output,
        },
        "metadata": batch.metadata,
    }
