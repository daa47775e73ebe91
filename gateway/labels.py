"""The names that callers give their requests. They are hashed, and nothing makes them unique."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenbus.schemas.base import BaseReq
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord


class Label(NamedTuple):
    text: str
    prompt: int | None = None
    """The one prompt of a batch that it names."""


def labelled(request: BaseReq, header: str | None, labels: Sequence[Label]) -> list[LabelRecord]:
    """`header` is the request's `x-request-id`, as the HTTP server decoded it."""
    if header:
        labels = [*labels, Label(header.encode("latin-1").decode(errors="replace"))]
    return [
        LabelRecord(rid=request.rid, route=request.route, key=label_key(text), prompt=prompt)
        for text, prompt in dict.fromkeys(labels)
    ]
