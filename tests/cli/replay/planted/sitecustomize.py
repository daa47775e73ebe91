"""Faults for a server that has this folder on its PYTHONPATH. A request calls one up by its limits."""

import os
import sys
import time
from pathlib import Path

if "output-processor" in sys.orig_argv:
    from tokenbus.stages.output_processor.sample_state import LiveSample

    accept = LiveSample.accept

    def accept_wrongly(self, config, offset, *rest):
        tokens, extras = accept(self, config, offset, *rest)
        if self.max_tokens == 41 and offset == 5:
            return [tokens[0] + 1], extras
        if self.max_tokens == 43 and offset >= 3:
            return [], None
        return tokens, extras

    LiveSample.accept = accept_wrongly

if "detokenizer" in sys.orig_argv:
    from tokenbus.stages.detokenizer.stage import DecodeStatus

    decode = DecodeStatus.decode

    def misdecode(self, *given):
        reasoning, answer, extras = decode(self, *given)
        return reasoning, "" if self.parser.min_tokens == 2 and self.offsets.offset == 8 else answer, extras

    DecodeStatus.decode = misdecode

if "executor" in sys.orig_argv:
    from tokenbus.stages.executor.scheduler.scheduler import Scheduler

    plan = Scheduler.plan

    def dawdle(self):
        if Path(os.environ["SLOW_WHILE"]).exists():
            time.sleep(0.05)
        return plan(self)

    Scheduler.plan = dawdle
