"""Times as people give them on a command line, and as they like to read them."""

import re
from contextlib import suppress
from datetime import datetime, time, timedelta

from tokenbus.infra.errors import UsageError
from tokenbus.schemas.validation import LATEST_TIME

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
EARLIEST_EPOCH = 10**9
"""A smaller number is more likely a duration without its unit."""


def parse_moment(flag: str, text: str, now: float) -> float:
    """Seconds since the epoch, from "10m" (ago), "14:02" (the latest), an ISO date, or such seconds."""
    if ago := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smhd])", text):
        return max(now - float(ago[1]) * SECONDS[ago[2]], 0.0)
    if re.fullmatch(r"[0-9]{1,11}(\.[0-9]+)?", text):
        if float(text) >= EARLIEST_EPOCH:
            return float(text)
    else:
        with suppress(ValueError, OverflowError):
            return min(max(datetime.fromisoformat(text).timestamp(), 0.0), LATEST_TIME)
        with suppress(ValueError):
            of_day = time.fromisoformat(text.zfill(5) if len(text) == 4 else text)
            today = datetime.combine(datetime.fromtimestamp(now, of_day.tzinfo).date(), of_day)
            return (today - timedelta(days=today.timestamp() > now)).timestamp()
    raise UsageError(f"{flag} must be a time such as 90s, 10m, 14:02 or 2030-01-31T14:02, not {text!r}.")


def check_moments(**flags: str | None) -> None:
    """Refuse a misspelling at once. The values must wait for the broker's clock."""
    for name, text in flags.items():
        if text is not None:
            parse_moment(f"--{name}", text, EARLIEST_EPOCH)


def clock(moment: float, *, precise: bool = False) -> str:
    """Local time, with the date unless that is today."""
    local = datetime.fromtimestamp(moment)
    text = local.isoformat(" ", "milliseconds" if precise else "seconds")
    return text.partition(" ")[2] if local.date() == datetime.now().date() else text
