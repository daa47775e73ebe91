"""How many drafts a step makes: the number that gives the most tokens for the time.

The tokens follow from the measured rate of acceptance. The time is estimated from the sizes of the model and
the drafter, and from the step's rows: more rows are almost free until their arithmetic takes as long as
reading the weights.
"""

from collections.abc import Callable

StepTime = Callable[[int, int, int], float]
"""From a step's rows, its passes of the drafter and the rows of each pass, to its time in any unit."""

MARGIN = 1.05
"""Drafts must gain this much, since the time is an estimate."""
MEMORY = 32
"""The rate is an average over about this many steps with drafts."""
IDLE_MEMORY = 256
"""Without drafts, the rate drifts up over about this many steps, until drafts are tried again."""
MOST_EVIDENCE = 4
"""A step counts as this many drafts at most, so that a large batch is forgotten as soon as a small one."""


class DraftPolicy:
    def __init__(self, most: int, step_time: StepTime) -> None:
        self.most, self._step_time = most, step_time
        self._checked = self._accepted = 0.0

    @property
    def acceptance(self) -> float:
        """The chance that a draft is right if those before it are. It is 1 until there is evidence."""
        return (self._accepted + 1) / (self._checked + 1)

    def record(self, checked: int, accepted: int) -> None:
        """Take a step's drafts. Those after a sequence's first wrong one are not `checked`."""
        kept = 1 - 1 / (MEMORY if checked else IDLE_MEMORY)
        weight = MOST_EVIDENCE / max(checked, MOST_EVIDENCE)
        self._checked = self._checked * kept + checked * weight
        self._accepted = self._accepted * kept + accepted * weight

    def choose(self, sequences: int, drafting: int, spare_rows: int) -> int:
        """The drafts for each of `drafting` among a step's `sequences`."""
        best, best_speed = 0, MARGIN * sequences / self._step_time(sequences, 0, 0)
        tokens, acceptance = float(sequences), self.acceptance
        for drafts in range(1, min(self.most, -(-spare_rows // drafting)) + 1):
            tokens += drafting * acceptance**drafts
            speed = tokens / self._step_time(sequences + drafting * drafts, drafts, drafting)
            if speed > best_speed:
                best, best_speed = drafts, speed
        return best
