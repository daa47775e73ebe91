"""What a replay found, stage by stage, for a person or a script."""

import msgspec

from tokenbus.cli.debug.escape import escaped, json_line
from tokenbus.cli.debug.output import counted, plain, print_json, terminal
from tokenbus.cli.replay.compare import Difference
from tokenbus.cli.replay.lookup import status_of
from tokenbus.infra.diagnostics.history import History
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.status import Stage

DIFFERENT = 3
"""The exit status. 1 and 2 are for errors."""
SHOWN = 5
"""Of a stage's differences, one for each sample."""


class Check(msgspec.Struct, kw_only=True):
    stage: Stage
    tokens: int = 0
    """How many recorded tokens were compared."""
    differences: list[Difference] = []
    """The first of each sample that has one."""
    skipped: str | None = None
    """Why it could not be checked."""
    notes: list[str] = []


def show(history: History, checks: list[Check], *, as_json: bool) -> int:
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
            print(f"\nThe first difference is in the {first[0]}, {_place(first[1])}.")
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
        for index, difference in enumerate(check.differences[:SHOWN]):
            line("" if index else check.stage, f"differs {_place(difference)}", "bold red")
            line("", f"  recorded  {_value(difference, difference.recorded)}")
            line("", f"  replayed  {_value(difference, difference.replayed)}")
        if len(check.differences) > SHOWN:
            line("", f"and in {len(check.differences) - SHOWN} more samples")
        for note in check.notes:
            line("", note, "dim")


def _place(difference: Difference) -> str:
    return f"at offset {difference.offset} of sample {difference.sample}, in {difference.field}"


def _value(difference: Difference, value: object) -> str:
    if difference.field == "offsets":
        later = "" if value is None else f" until offset {value}"
        return "a token" if value == difference.offset else f"no token{later}"
    return "nothing" if value is None else json_line(msgspec.to_builtins(value))
