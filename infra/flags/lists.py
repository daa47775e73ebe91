"""A flag that takes several values."""

import msgspec

from tokenbus.infra.errors import UsageError


def entries_of(flag: str, value: str | None) -> list[str]:
    """A JSON list, as vLLM takes, or entries between commas."""
    text = (value or "").strip().lower()
    try:
        entries = msgspec.json.decode(text, type=list[str]) if text.startswith("[") else text.split(",")
    except msgspec.DecodeError:
        raise UsageError(f"{flag} must be a JSON list of strings, or have commas, not {value!r}.") from None
    return [entry.strip() for entry in entries if entry.strip()]
