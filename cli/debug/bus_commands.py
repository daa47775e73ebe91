"""The flags of `backlog`, `tail` and `purge`. Every command imports this, so the rest loads on demand."""

from typing import Annotated

import typer

from tokenbus.cli.debug.moments import check_moments
from tokenbus.cli.debug.options import AsJson, Target, with_target

TIMES = "10m (ago), 14:02, or an ISO date and time."


@with_target
def backlog(
    watch: Annotated[bool, typer.Option("--watch", help="Keep measuring, and show it every second.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"Measure the past, from the logs: {TIMES}")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The end of that window. Default: now.")
    ] = None,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Show where work waits, and which stage is the bottleneck."""
    if until is not None and since is None:
        raise typer.BadParameter("--until needs --since")
    if watch and since is not None:
        raise typer.BadParameter("--watch shows the present, so it cannot go with --since")
    check_moments(since=since, until=until)
    from tokenbus.cli.debug.backlog import show_past, show_present
    from tokenbus.cli.debug.connect import run_on

    if since is None:
        run_on(target, lambda source: show_present(source, watch=watch, as_json=as_json))
    else:
        run_on(target, lambda source: show_past(source, since, until, as_json=as_json))


@with_target
def tail(
    boundaries: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="STREAM",
            help="requests, jobs, sampled, tokens, text (the default), another log, or all.",
            show_default=False,
        ),
    ] = None,
    request: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Only this request, from its start: a response id or x-request-id."),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help=f"Begin in the past: {TIMES}")] = None,
    follow: Annotated[bool, typer.Option(help="Wait for new messages. If not, show what is stored.")] = True,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Follow the messages between stages, decoded. Workers still get all of them."""
    check_moments(since=since)
    from tokenbus.cli.debug.connect import run_on
    from tokenbus.cli.debug.tail import show_messages, streams_named

    streams = streams_named(boundaries or ["text"])
    run_on(target, lambda source: show_messages(source, streams, request, since, follow, as_json))


@with_target
def purge(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    wait: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long to wait for unfinished requests.")
    ] = 60,
    force: Annotated[bool, typer.Option("--force", help="End unfinished requests with an error.")] = False,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Erase the stored traffic: prompts, outputs, records and sessions. The server may go on running."""
    from tokenbus.cli.debug.purge import run_purge

    run_purge(target, wait, yes=yes, force=force, as_json=as_json)
