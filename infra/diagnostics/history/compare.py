"""Where two outputs of a sample first differ, however their rows were grouped or repeated.

Each aspect of an output is laid out as a sequence of values, and each value knows the offset of the token
that it came with. So text is compared by character, and a difference is still placed at a token.
"""

from collections.abc import Callable, Iterator
from itertools import zip_longest

import msgspec
from msgspec.structs import replace

from tokenbus.infra.diagnostics.history import Output, Row
from tokenbus.schemas.base import Record
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.status import Stage

Values = list[tuple[int, object]]

EXCERPT = 24
"""Characters of text that a difference shows."""
BOOKKEEPING = ("stamps", "source", "prompt_offset", "pieces")
"""They serve traces and readers of the log, and are no part of a reply."""
IMPLIED = ("forced",)
"""The tokens decide it, and release 0.1.0 did not record it."""


class Difference(Record, frozen=True, kw_only=True):
    sample: int
    offset: int
    field: str
    recorded: object
    replayed: object
    """None where there is nothing. Text goes on from the first character that differs."""


def first_difference(sample: int, recorded: Output, replayed: Output, *, whole: bool) -> Difference | None:
    """Unless `whole`, the replay may go further than what was recorded."""
    counts = _reasoning_counts(recorded).keys() & _reasoning_counts(replayed).keys()
    aspects = zip(_aspects(recorded, counts), _aspects(replayed, counts), strict=True)
    found = (differing(sample, field, old, new, whole=whole) for (field, old), (_, new) in aspects)
    return min(filter(None, found), key=lambda difference: difference.offset, default=None)


def differing(sample: int, field: str, old: Values, new: Values, *, whole: bool) -> Difference | None:
    for index, (one, other) in enumerate(
        zip_longest(old, new) if whole else zip_longest(old, new[: len(old)])
    ):
        if one is None or other is None or one[1] != other[1]:
            return Difference(
                sample=sample,
                offset=min(value[0] for value in (one, other) if value is not None),
                field=field,
                recorded=_shown(old[index : index + EXCERPT]),
                replayed=_shown(new[index : index + EXCERPT]),
            )
    return None


def _shown(values: Values) -> object:
    if not values or not isinstance(values[0][1], str):
        return values[0][1] if values else None
    return "".join(value for _, value in values if isinstance(value, str))


def _aspects(output: Output, counted: set[int]) -> Iterator[tuple[str, Values]]:
    """Causes come before their effects, and the first wins a tie."""
    rows = output.rows
    tokens = [(offset, row) for row in rows for offset in range(row.offset, row.end)]
    apart: dict[str, Values] = {
        "offsets": [(offset, offset) for offset, _ in tokens],
        "token_ids": [(offset, row.token_ids[offset - row.offset]) for offset, row in tokens],
        "finish": [(_last(row), row.extras.finish) for row in rows if row.extras.finish is not None],
        "reasoning": _characters(rows, lambda row: row.reasoning),
        "text": _characters(rows, lambda row: row.text),
        "tool_calls": [(row.offset, part) for row in rows for part in _call_parts(row.extras)],
        "reasoning_tokens": [
            (end - 1, count) for end, count in _reasoning_counts(output).items() if end in counted
        ],
        "logprobs": [
            (offset, replace(one, forced=False))
            for row in rows
            for offset, one in enumerate(row.extras.logprobs, row.offset)
        ],
        "prompt_logprobs": _prompt_logprobs(rows),
        "attempts": [(offset, row.attempt) for offset, row in tokens],
    }
    yield from apart.items()
    for field in Extras.__struct_fields__:
        if field not in apart and field not in BOOKKEEPING + IMPLIED:
            yield field, _changes(rows, field)


def _last(row: Row) -> int:
    return max(row.end - 1, row.offset)


def _characters(rows: list[Row], text_of: Callable[[Row], str]) -> Values:
    return [(row.offset, character) for row in rows for character in text_of(row)]


def _call_parts(extras: Extras) -> Iterator[object]:
    for call in extras.tool_calls:
        if call.id is not None or call.name is not None:
            yield {"index": call.index, "id": call.id, "name": call.name}
        yield from call.arguments


def _reasoning_counts(output: Output) -> dict[int, int | None]:
    """By the number of tokens so far. Only a row's end has a count."""
    return {row.end: row.reasoning_tokens for row in output.rows if row.token_ids}


def _prompt_logprobs(rows: list[Row]) -> Values:
    by_position: dict[int, object] = {}
    for row in rows:
        for position, logprobs in enumerate(row.extras.prompt_logprobs, row.extras.prompt_offset):
            by_position.setdefault(position, logprobs)
    return [(0, {"position": position, "logprobs": value}) for position, value in by_position.items()]


def _changes(rows: list[Row], field: str) -> Values:
    """The values that a sparse field takes, each once."""
    values: Values = []
    absent = getattr(Extras(), field)
    for row in rows:
        if (value := getattr(row.extras, field)) != absent and all(value != seen for _, seen in values):
            values.append((row.offset, value))
    return values


class Check(msgspec.Struct, kw_only=True):
    stage: Stage
    tokens: int = 0
    """How many recorded tokens were compared."""
    differences: list[Difference] = []
    """The first of each sample that has one."""
    skipped: str | None = None
    """Why it could not be checked."""
    notes: list[str] = []
