"""The two commands' flags. What does the work is imported on demand, so that other commands start quickly."""

from pathlib import Path
from typing import Annotated

import typer

from tokenbus.cli.debug.options import AsJson, Target, with_target

WHICH = "A response's id, a request's x-request-id or rid, or a file that --export wrote."


@with_target
def trace(
    name: Annotated[str | None, typer.Argument(metavar="[ID|FILE]", help=WHICH, show_default=False)] = None,
    rows: Annotated[bool, typer.Option("--rows", help="A line for every row, in place of runs.")] = False,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Show where a request's time went, and its rows at each boundary. Without an id, list recent ones."""
    from tokenbus.cli.replay import lookup
    from tokenbus.cli.replay.trace import show_trace

    if name is None:
        lookup.list_recent(target, as_json=as_json)
    else:
        show_trace(lookup.history_of(name, target, as_json=as_json), every_row=rows, as_json=as_json)


@with_target
def replay(
    name: Annotated[str, typer.Argument(metavar="ID|FILE", help=WHICH, show_default=False)],
    export: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write the request to a file, which replays with no broker."),
    ] = None,
    regenerate: Annotated[
        bool, typer.Option("--regenerate", help="Also run it on the model again, and compare the tokens.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The model's folder or hub name, if not where the server had it."),
    ] = None,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Run a request's recorded input through the output stages again, and compare. Exits 3 if they differ."""
    from tokenbus.cli.replay import lookup, recording, report
    from tokenbus.cli.replay.rerun import rerun

    history = lookup.history_of(name, target, as_json=as_json)
    if export is not None:
        recording.write(history, export)
        typer.echo(f"Wrote {export}. It holds the request's prompt and output.", err=True)
    checks = rerun(history, tokenizer)
    if regenerate:
        from tokenbus.cli.replay.regenerate import regenerated

        checks.insert(0, regenerated(history, target))
    raise typer.Exit(report.show(history, checks, as_json=as_json))
