"""Runs the server's own output stages on a request's recorded input. No bus is involved.

Each stage gets the input that it had, not what the replay of the stage before gives. So a fault shows in the
stage that has it, and in no other.
"""

import logging
from collections.abc import Callable
from typing import NamedTuple

from tokenbus.cli.replay.compare import first_difference
from tokenbus.cli.replay.model import model_of
from tokenbus.cli.replay.report import Check
from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.history import Entry, History, Output, outputs
from tokenbus.infra.runtime.partition import DISCARDED, Logic
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import Stage
from tokenbus.stages.decoding.offsets import OVERLOADED
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.output_processor.stage import OutputProcessor

CIRCUMSTANCES = (OVERLOADED.code, DISCARDED.code)
"""A stage ends a sample with these because of other traffic, which a replay does not have."""


class _Stage(NamedTuple):
    name: Stage
    logic: Callable[[Vocab, ModelCard], Logic]
    reads: Log
    writes: Log


STAGES = (
    _Stage("output-processor", OutputProcessor, SAMPLED, TOKENS),
    _Stage("detokenizer", Detokenizer, TOKENS, TEXT),
)


def rerun(history: History, tokenizer: str | None) -> list[Check]:
    """Raises StartupError if the model's tokenizer is not to be had."""
    logging.getLogger("tokenbus.stages").setLevel(logging.CRITICAL)  # a bad row's finish says as much
    checks, model = [], None
    for stage in STAGES:
        check = Check(stage=stage.name)
        if lost := [log.name for log in (stage.reads, stage.writes) if log.name in history.discarded]:
            check.skipped = f"the {lost[0]} log has discarded some or all of this request's rows"
        elif history.logs[stage.reads.name] or history.logs[stage.writes.name]:
            model = model or model_of(history, tokenizer)
            _check(check, history, stage, stage.logic(*model))
        else:
            check.notes.append("Nothing of this request has reached it.")
        checks.append(check)
    return checks


def _check(check: Check, history: History, stage: _Stage, logic: Logic) -> None:
    made = []
    for entry in history.logs[stage.reads.name]:
        try:
            messages = logic.handle(entry.message, entry.position, entry.time)
        except Exception as error:  # The server would go on to the next message too.
            check.notes.append(f"It raised {error!r} at position {entry.position} of its input.")
            continue
        written = (message for message in messages if isinstance(message, stage.writes.carries))
        made += [Entry(position=entry.position, time=entry.time, message=message) for message in written]

    recorded, replayed = outputs(history.logs[stage.writes.name]), outputs(made)
    handled, pending = history.handled.get(stage.reads.name, 0), 0
    for index, rid in enumerate(history.record.sample_ids()):
        old, new = recorded[rid], replayed[rid]
        whole = old.finish is not None
        if old.finish != new.finish and (cause := _circumstance(old)):
            check.notes.append(f"Sample {index} is compared up to its failure ({cause}).")
            old, whole = _before(old, old.rows[-1].position), False
        elif not whole and _owes(old, due := _before(new, handled + 1)):
            new, whole = due, True
        else:
            pending += not whole
        check.tokens += len(old.token_ids)
        if difference := first_difference(index, old, new, whole=whole):
            check.differences.append(difference)
    if pending:
        check.notes.append(f"It has not finished {pending} of the samples, which are compared so far.")


def _circumstance(output: Output) -> str | None:
    failure = output.finish and output.finish.failure
    return failure.code if failure and failure.code in CIRCUMSTANCES else None


def _before(output: Output, position: int) -> Output:
    earlier = Output()
    for row in output.rows:
        if row.position < position:
            earlier.add(row)
    return earlier


def _owes(recorded: Output, due: Output) -> bool:
    """Whether the stage left something out, of input that it is known to have been through."""
    return len(recorded.token_ids) < len(due.token_ids) or due.finish is not None
