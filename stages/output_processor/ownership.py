"""Which executor holds a sample, and whether the sample is to blame for those that held it before.

A holder that is superseded without having released the sample has crashed. After two such crashes
without progress the sample is a suspect, and its next holders run it alone for a few steps. Surviving
that clears it. Only crashes alone and without progress can fail it, and it takes several,
as one may be chance.
"""

import msgspec

from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import HolderEvent

SUSPECT_AFTER = 2
GUILTY_AFTER = 3

POISON = Failure(
    message="This request crashes the executor, even when it runs alone. See the server's log.",
    status=500,
    code="quarantined",
)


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
        return self.crashes >= SUSPECT_AFTER

    @property
    def guilty(self) -> bool:
        return self.lone_crashes >= GUILTY_AFTER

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
