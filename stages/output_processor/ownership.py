"""Which executor holds a sample, and how many of those that held it before have crashed.

A holder that is superseded without having released the sample has crashed. Progress clears the counts.
`schemas.quarantine` says what they mean.
"""

import msgspec

from tokenbus.schemas import quarantine
from tokenbus.schemas.control import HolderEvent


class Custody(msgspec.Struct, kw_only=True):
    first_attempt: int
    attempt: int
    """Only this attempt's rows count."""
    progress: int = 0
    """How far the sample had come when this attempt began."""
    latest: HolderEvent | None = None
    crashes: int = 0
    lone_crashes: int = 0

    @property
    def suspect(self) -> bool:
        return quarantine.EXECUTOR.is_suspect(self.crashes)

    @property
    def guilty(self) -> bool:
        return quarantine.EXECUTOR.is_guilty(self.lone_crashes)

    def pass_to(self, attempt: int, progress: int) -> None:
        if self.latest == "alone":
            self.lone_crashes = 0 if progress > self.progress else self.lone_crashes + 1
        elif progress > self.progress:
            self.crashes = self.lone_crashes = 0
        elif self.latest != "released":
            self.crashes += 1
        self.attempt, self.progress, self.latest = attempt, progress, None

    def note(self, attempt: int, event: HolderEvent) -> None:
        if attempt == self.attempt:
            self.latest = event
            if event == "survived":
                self.crashes = self.lone_crashes = 0
