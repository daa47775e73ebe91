"""Stop strings in a streamed text. Only a tail that could begin one is held back."""

import msgspec


class StopStrings(msgspec.Struct, kw_only=True):
    strings: list[str]
    include: bool
    """Whether the text ends after a stop string, instead of before it."""
    held: str = ""
    exempt: int = 0
    """A stop string does not count if it ends within this many characters of the start of `held`."""
    matched: str | None = None

    def push(self, text: str, waiting: str, *, armed: bool) -> str:
        """Take new text, and return what can be sent. Sets `matched` if a stop string has ended the text.

        `waiting` follows `text` and can complete a stop string, but will itself be pushed later.
        """
        text = self.held + text
        window = text + waiting
        if not armed:
            self.exempt = len(window)
        elif (found := self._first_match(window)) is not None:
            start, self.matched = found
            self.held = ""
            return window[: start + len(self.matched) if self.include else start]
        sent = self._undecided_from(text)
        self.held, self.exempt = text[sent:], max(self.exempt - sent, 0)
        return text[:sent]

    def release(self) -> str:
        """Return the held text. For a point that no stop string can span, such as the end."""
        held, self.held, self.exempt = self.held, "", 0
        return held

    def _first_match(self, text: str) -> tuple[int, str] | None:
        """The one that starts first, so that no part of another is sent. Of those, the shortest."""
        found = [
            (start, string)
            for string in self.strings
            if string in text and (start := text.find(string, max(self.exempt - len(string) + 1, 0))) >= 0
        ]
        return min(found, default=None)

    def _undecided_from(self, text: str) -> int:
        """Where the longest tail that could begin a stop string starts."""
        first = len(text)
        for string in self.strings:
            start = max(len(text) - len(string), -1)
            while (start := text.find(string[0], start + 1, first)) >= 0:
                if string.startswith(text[start:]):
                    first = start
        return first
