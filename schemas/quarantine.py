"""When a request is to blame for the crashes of a stage's workers.

A crash loses all the requests that a worker runs, so it accuses none of them. A request that may have run in
SUSPECT_AFTER crashes is a suspect: its next workers run it alone, and record that in the broker first.
Surviving that clears it. Only crashes while it runs alone can fail it, and it takes several, since one may
be chance. Each stage counts the two kinds of crash in its own way, and asks here what they mean.
"""

from typing import NamedTuple

from tokenbus.schemas.base import Failure

SUSPECT_AFTER = 2
SUSPECT_AFTER_WAITING = 12
"""Crashes in which a request only waited count once there are this many: more than two guilty neighbours
cause. Otherwise one that kills its workers as they take it in would do so for ever.
"""


class Quarantine(NamedTuple):
    guilty_after: int
    """How many crashes while it runs alone fail a request."""
    message: str

    def is_suspect(self, crashes: int, waiting_crashes: int = 0) -> bool:
        return crashes >= SUSPECT_AFTER or waiting_crashes >= SUSPECT_AFTER_WAITING

    def is_guilty(self, lone_crashes: int) -> bool:
        return lone_crashes >= self.guilty_after

    @property
    def failure(self) -> Failure:
        return Failure(message=f"{self.message} See the server's log.", status=500, code="quarantined")


TOKENIZER = Quarantine(2, "This request crashes the tokenizer.")
EXECUTOR = Quarantine(3, "This request crashes the executor, even when it runs alone.")
