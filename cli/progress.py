"""Shows what start-up is doing: one changing line on a terminal, and a few lines in a log."""

import re
import time

from rich.console import Console

REPEAT_AFTER = 5.0


class Progress:
    """It draws only when told to, so it does not fight with a download's own progress bar."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._last_kind = ""
        self._last_time = 0.0

    def show(self, text: str) -> None:
        if self._console.is_terminal:
            self._draw(text[: self._console.width - 1])
            return
        kind, now = re.sub(r"\d+", "", text), time.monotonic()
        if kind != self._last_kind or now - self._last_time > REPEAT_AFTER:
            self._last_kind, self._last_time = kind, now
            self._console.print(text)

    def close(self) -> None:
        if self._console.is_terminal:
            self._draw("")

    def _draw(self, text: str) -> None:
        print(f"\r{text}\x1b[K", end="\r", file=self._console.file, flush=True)
