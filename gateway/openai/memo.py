"""What a chat's renderer keeps in `Sample.memo`, which the id of an event carries to any gateway.

A stream is resumed at a row of the log, but one row may give several chunks. So the memo counts the
characters that were sent ahead of their tokens, and those are left out when the row is read again.
"""

SAID = 1
"""The lowest bit: the choice has had reasoning, content or a call."""
_BITS = 31


def with_ahead(reasoning: int, content: int) -> int:
    return (max(content, 0) << _BITS | max(reasoning, 0)) << 1 | SAID


def ahead_in(memo: int) -> tuple[int, int]:
    """Characters of reasoning, and of content."""
    content, reasoning = divmod(memo >> 1, 1 << _BITS)
    return reasoning, content
