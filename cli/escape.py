"""Makes text from the bus safe to print: a terminal shows all of it, and acts on none of it.

`tokenbus decode` uses this, so it imports next to nothing.
"""

import json

JOINERS = "\u200c\u200d"
"""Unprintable by Unicode's rule, but part of ordinary words and emoji."""


def escaped(text: str) -> str:
    """On one line, with controls, bidi overrides and invisible characters spelled as Python spells them."""
    if text.isprintable():
        return text
    return "".join(char if _is_plain(char) else ascii(char)[1:-1] for char in text)


def json_line(value: object) -> str:
    """JSON that reads back as `value`. JSON itself escapes only the C0 controls."""
    text = json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return "".join(char if _is_plain(char) else json.dumps(char)[1:-1] for char in text)


def _is_plain(char: str) -> bool:
    return char.isprintable() or char in JOINERS
