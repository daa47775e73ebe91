"""An executor with this folder on its PYTHONPATH rests between steps that serve only endless requests.

A test keeps such a request open while it waits for something else. At full speed, it would take a core.
"""

import sys
import time

ENDLESS_TOKENS, UNPACED_TOKENS = 4000, 64
REST_SECONDS = 0.1


def is_endless(sequence):
    is_long = sequence.job.stop.max_tokens >= ENDLESS_TOKENS and len(sequence.output) >= UNPACED_TOKENS
    return is_long and not sequence.interrupted  # After a takeover, a test waits for tokens.


if "executor" in sys.orig_argv:
    from tokenbus.stages.executor.scheduler.scheduler import Scheduler

    def plan_and_rest(self, plan=Scheduler.plan):
        planned = plan(self)
        if self.running and all(map(is_endless, self.running)):
            time.sleep(REST_SECONDS)
        return planned

    Scheduler.plan = plan_and_rest
