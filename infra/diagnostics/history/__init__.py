"""What the logs hold about one request, read back after the fact. Nothing here publishes.

found = await find(buses, "chatcmpl-…")   # or `recent(buses, 50)`; several, if callers shared a label
history = await gather(*found[0])         # its messages at every boundary
tokens = tokens_of(history, history.record.sample_ids()[0])
"""

from tokenbus.infra.diagnostics.history.find import WHY_NOT_FOUND, Found, find, recent
from tokenbus.infra.diagnostics.history.gather import gather
from tokenbus.infra.diagnostics.history.output import Output, Row, outputs
from tokenbus.infra.diagnostics.history.request import Entry, History
from tokenbus.infra.diagnostics.history.tokens import Token, tokens_of

__all__ = [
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
    "recent",
    "tokens_of",
]
