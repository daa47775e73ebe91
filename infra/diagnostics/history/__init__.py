"""What the logs hold about one request, read back after the fact. Nothing here publishes.

found = await find(buses, "chatcmpl-…")   # or `recent(buses, 50)`; several, if callers shared a label
history = await gather(*found[0])         # its messages at every boundary
tokens = tokens_of(history, history.record.sample_ids()[0])
"""

from tokenbus.infra.diagnostics.history.find import WHY_NOT_FOUND, Found, find, recent
from tokenbus.infra.diagnostics.history.request import (
    BOUNDARIES,
    Entry,
    History,
    Output,
    Row,
    outputs,
    rows_of,
)
from tokenbus.infra.diagnostics.history.scan import gather, part_about
from tokenbus.infra.diagnostics.history.tokens import Token, tokens_of

__all__ = [
    "BOUNDARIES",
    "WHY_NOT_FOUND",
    "Entry",
    "Found",
    "History",
    "Output",
    "Row",
    "Token",
    "find",
    "gather",
    "outputs",
    "part_about",
    "recent",
    "rows_of",
    "tokens_of",
]
