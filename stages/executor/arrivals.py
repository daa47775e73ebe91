"""The order in which sequences of one priority are served: as they came, but together by `routing_key`.

Places are numbered with gaps. A sequence takes the place behind the last of its key, if that group is
recent and has room, so nobody is overtaken more than a bounded number of times.
"""

GROUP = 32
"""The most sequences that are served together for their key."""
REACH = 64
"""How many groups may have come since, for one to be joined still."""


class Arrivals:
    def __init__(self) -> None:
        self._groups = 0
        self._last: dict[str, int] = {}
        """The last place of each recent key, oldest group first."""

    def place(self, key: str | None) -> int:
        if key is not None and (last := self._last.get(key)) is not None:
            if (last + 1) % GROUP and self._groups - last // GROUP <= REACH:
                self._last[key] = last + 1
                return last + 1
            del self._last[key]
        place = self._groups * GROUP
        self._groups += 1
        if key is not None:
            self._last[key] = place
            if len(self._last) > REACH:
                del self._last[next(iter(self._last))]
        return place
