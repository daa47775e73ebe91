"""`tokenbus replay`: runs the server's own output stages on a request's recorded input, with no bus.

Each stage gets the input that it had, not what the replay of the stage before gives. So a fault shows in the
stage that has it, and in no other.
"""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenbus.cli import recording
from tokenbus.cli.display import counted, plain, print_json, terminal
from tokenbus.cli.escape import escaped, json_line
from tokenbus.cli.lookup import history_of, status_of
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.history import Entry, History, Output, outputs
from tokenbus.infra.diagnostics.history.compare import Check, Difference, first_difference
from tokenbus.infra.errors import StartupError
from tokenbus.infra.runtime.partition import DISCARDED, Logic
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.status import Stage
from tokenbus.stages.decoding.offsets import OVERLOADED
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.model.checkpoint import cached, fetch
from tokenbus.stages.model.fingerprint import describe_vocab
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.output_processor.stage import OutputProcessor

EXTERNAL_FAILURES = (OVERLOADED.code, DISCARDED.code)
"""A stage ends a sample with these because of other traffic, which a replay does not have."""
DIFFERENT = 3
"""The exit status when a stage differs. 1 and 2 are for errors."""
MAX_SHOWN = 5
"""Differences that are printed for a stage. Each sample has one at most."""


class _Stage(NamedTuple):
    name: Stage
    logic: Callable[[Vocab, ModelCard], Logic]
    reads: Log
    writes: Log


OUTPUT_STAGES = (
    _Stage("output-processor", OutputProcessor, SAMPLED, TOKENS),
    _Stage("detokenizer", Detokenizer, TOKENS, TEXT),
)


def run_replay(
    name: str, target: Target, export: Path | None, tokenizer: str | None, *, regenerate: bool, as_json: bool
) -> int:
    """Return the exit status."""
    history = history_of(name, target, as_json=as_json)
    if export is not None:
        recording.write(history, export)
        print(f"Wrote {export}. It holds the request's prompt and output.", file=sys.stderr)
    checks = rerun(history, tokenizer)
    if regenerate:
        from tokenbus.cli.regenerate import regenerated  # it imports the image libraries

        checks.insert(0, regenerated(history, target))
    return _report(history, checks, as_json=as_json)


def rerun(history: History, tokenizer: str | None) -> list[Check]:
    """Raises StartupError if the model's tokenizer is not to be had."""
    if history.record.erased:
        raise StartupError("This request's prompt and output have been erased, so it cannot be replayed.")
    logging.getLogger("tokenbus.stages").setLevel(logging.CRITICAL)  # a bad row's finish says as much
    checks, model = [], None
    for stage in OUTPUT_STAGES:
        check = Check(stage=stage.name)
        if lost := [log.name for log in (stage.reads, stage.writes) if log.name in history.discarded]:
            check.skipped = f"the {lost[0]} log has discarded some or all of this request's rows"
        elif history.logs[stage.reads.name] or history.logs[stage.writes.name]:
            model = model or model_of(history, tokenizer)
            _replay_stage(check, history, stage, stage.logic(*model))
        else:
            check.notes.append("Nothing of this request has reached it.")
        checks.append(check)
    return checks


def _replay_stage(check: Check, history: History, stage: _Stage, logic: Logic) -> None:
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
        if old.finish != new.finish and (cause := _external_failure(old)):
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


def _external_failure(output: Output) -> str | None:
    failure = output.finish and output.finish.failure
    return failure.code if failure and failure.code in EXTERNAL_FAILURES else None


def _before(output: Output, position: int) -> Output:
    earlier = Output()
    for row in output.rows:
        if row.position < position:
            earlier.add(row)
    return earlier


def _owes(recorded: Output, due: Output) -> bool:
    """Whether the stage left something out, of input that it is known to have been through."""
    return len(recorded.token_ids) < len(due.token_ids) or due.finish is not None


def card_of(history: History) -> ModelCard:
    if history.prompts is None or history.prompts.card is None:
        raise StartupError("The prompts log has discarded this request, and with it the model's description.")
    return history.prompts.card


def model_of(history: History, given: str | None) -> tuple[Vocab, ModelCard]:
    """Load the tokenizer that served the request. Any other would make a healthy stage look faulty.

    `given` is a folder or a hub name, in place of the server's own. Raises StartupError.
    """
    card = card_of(history)
    if card.tool_format is not None and card.tool_format not in FORMATS:
        raise StartupError(
            f"This tokenbus has no tool call format '{escaped(card.tool_format)}'. Upgrade it."
        )
    source, wanted = given or card.source, history.identity.get("tokenizer")
    advice = f"Give --tokenizer the folder or hub name of {escaped(card.name)}, as it was served."
    try:
        vocab = Vocab.load(_folder(source))
    except (StartupError, OSError, ValueError) as error:
        problem = escaped(str(error).partition(". ")[0].rstrip("."))
        raise StartupError(f"Replay needs the model's tokenizer. {problem}. {advice}") from None
    if wanted not in (None, found := describe_vocab(vocab)):
        problem = f"The tokenizer of {source} ({found}) is not the one that served this request ({wanted})."
        raise StartupError(f"{escaped(problem)} {advice}")
    return vocab, card


def _folder(source: str) -> Path:
    """The hub's cache comes first, as the server was given what is there, whatever is newest now."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    settings = Settings(model=source)
    return cached(settings) or fetch(settings, weights=False)


def _report(history: History, checks: list[Check], *, as_json: bool) -> int:
    """Return the exit status. A stage that could not be checked is an error, unless another differs."""
    for check in checks:
        check.differences.sort(key=lambda difference: difference.offset)
    first = next(((check.stage, check.differences[0]) for check in checks if check.differences), None)
    skipped = next((check for check in checks if check.skipped), None)
    if as_json:
        print_json(
            {
                "id": history.response_id,
                "model": history.model,
                "status": status_of(history.record),
                "same": first is None and skipped is None,
                "first_difference": first and {"stage": first[0], **msgspec.structs.asdict(first[1])},
                "stages": checks,
            }
        )
    else:
        _print(history, checks)
        if first is not None:
            print(f"\nThe first difference is in the {first[0]}, {_where(first[1])}.")
        elif skipped is None:
            print("\nNo difference.")
    if first is None and skipped is not None:
        raise StartupError(f"Cannot replay the {skipped.stage}: {skipped.skipped}.")
    return 0 if first is None else DIFFERENT


def _print(history: History, checks: list[Check]) -> None:
    console = terminal()

    def line(label: str, text: str, style: str = "") -> None:
        console.print(plain(f"{label:18}") + plain(text, style), soft_wrap=True)

    print(escaped(f"{history.response_id}  {status_of(history.record)}  {history.model}"), end="\n\n")
    for check in checks:
        if check.skipped:
            line(check.stage, f"not checked: {check.skipped}", "yellow")
        elif not check.differences:
            line(check.stage, f"the same, over {counted(check.tokens, 'token')}", "green")
        for index, difference in enumerate(check.differences[:MAX_SHOWN]):
            line("" if index else check.stage, f"differs {_where(difference)}", "bold red")
            line("", f"  recorded  {_value(difference, difference.recorded)}")
            line("", f"  replayed  {_value(difference, difference.replayed)}")
        if len(check.differences) > MAX_SHOWN:
            line("", f"and in {len(check.differences) - MAX_SHOWN} more samples")
        for note in check.notes:
            line("", note, "dim")


def _where(difference: Difference) -> str:
    return f"at offset {difference.offset} of sample {difference.sample}, in {difference.field}"


def _value(difference: Difference, value: object) -> str:
    if difference.field == "offsets":
        later = "" if value is None else f" until offset {value}"
        return "a token" if value == difference.offset else f"no token{later}"
    return "nothing" if value is None else json_line(msgspec.to_builtins(value))
