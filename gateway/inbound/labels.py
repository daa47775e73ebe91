"""The names that callers give their requests. They are hashed, and nothing makes them unique."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenbus.gateway.errors import invalid
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.records import LabelRecord, RequestRecord


class Label(NamedTuple):
    text: str
    prompt: int | None = None
    """The one prompt of a batch that it names."""
    choice: int | None = None
    """The one choice of that prompt."""


def sample_names(rid: str | list[str], prompts: int, n: int, *, batch: bool) -> list[str]:
    """What SGLang calls each sample of a request with this `rid`."""
    if isinstance(rid, list):
        return [f"{name}_{choice}" if n > 1 else name for name in rid for choice in range(n)]
    return [f"{rid}_{index}" for index in range(prompts * n)] if batch else [rid]


def labels_of(rid: str | list[str] | None, prompts: int, n: int, *, batch: bool) -> list[Label]:
    """The caller's names for a request and its parts. A list has one for each prompt."""
    if not rid:
        return []
    if isinstance(rid, str):
        given = [Label(rid)]
    elif len(rid) == prompts:
        given = [Label(name, prompt) for prompt, name in enumerate(rid)]
    else:
        raise invalid("rid", f"it is a list of length {len(rid)}, and there are {prompts} prompts")
    names = enumerate(sample_names(rid, prompts, n, batch=batch))
    taken = {label.text for label in given}
    return [*given, *(Label(name, *divmod(index, n)) for index, name in names if name not in taken)]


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
