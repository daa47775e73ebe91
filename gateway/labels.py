"""The names that callers give their requests. They are hashed, and nothing makes them unique."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord, RequestRecord


class Label(NamedTuple):
    text: str
    prompt: int | None = None
    """The one prompt of a batch that it names."""
    choice: int | None = None
    """The one choice of that prompt."""


def labelled(request: RequestRecord, header: str | None, labels: Sequence[Label]) -> list[LabelRecord]:
    """`header` is the request's `x-request-id`, as the HTTP server decoded it."""
    if header:
        labels = [*labels, Label(header.encode("latin-1").decode(errors="replace"))]

    def samples(prompt: int | None, choice: int | None) -> tuple[int, int]:
        if prompt is None:
            return 0, request.num_prompts * request.n
        first = prompt * request.n + (choice or 0)
        return first, first + (request.n if choice is None else 1)

    return [
        LabelRecord(
            rid=request.rid,
            route=request.route,
            key=label_key(text),
            prompt=prompt,
            samples=samples(prompt, choice),
        )
        for text, prompt, choice in dict.fromkeys(labels)
    ]
