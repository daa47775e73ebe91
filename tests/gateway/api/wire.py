"""Replies as they are on the wire, held strictly to the SDKs' types, which the SDKs themselves are not."""

import json
from functools import cache

from pydantic import TypeAdapter

_adapter = cache(TypeAdapter)


def strictly(kind, value):
    _adapter(kind).validate_json(json.dumps(value), strict=True)
    return value


def events_in(text, kind=None):
    """Each event's data. Its name must be its type, and its id, if it has one, its number."""
    events = []
    for block in text.split("\n\n"):
        if block and not block.startswith(":"):
            fields = dict(line.split(": ", 1) for line in block.split("\n"))
            data = json.loads(fields["data"])
            assert fields["event"] == data["type"]
            if "id" in fields and "sequence_number" in data:
                assert int(fields["id"]) == data["sequence_number"]
            events.append(strictly(kind, data) if kind else data)
    return events
