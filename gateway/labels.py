"""The names that callers give their requests. They are hashed, and nothing makes them unique."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord, RequestRecord


class Label(NamedTuple):
    text: str
    prompt: int | None = None
    """The one prompt of a batch that it names."""


def labelled(request: RequestRecord, header: str | None, labels: Sequence[Label]) -> list[LabelRecord]:
    """`header` is the request's `x-request-id`, as the HTTP server decoded it."""
    if header:
        labels = [*labels, Label(header.encode("latin-1").decode(errors="replace"))]
    n = request.n
    return [
        LabelRecord(
            rid=request.rid,
            route=request.route,
            key=label_key(text),
            prompt=prompt,
            samples=(0, request.num_prompts * n) if prompt is None else (prompt * n, (prompt + 1) * n),
        )
        for text, prompt in dict.fromkeys(labels)
    ]
