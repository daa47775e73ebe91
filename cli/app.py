"""Every command's arguments and flags. The work is in the module of the command's name.

Each of those modules is imported only when its command runs, so that all commands start quickly. Whatever a
person can put right is one line and a non-zero exit.
"""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenbus import __version__
from tokenbus.cli.bench.workloads import WORKLOADS
from tokenbus.cli.command_line import ServerCommand, read_settings
from tokenbus.cli.decode import decode
from tokenbus.cli.flag_values import STAGES, check_moments, parse_extra_body
from tokenbus.cli.requirements import requirements
from tokenbus.cli.settings_parser import (
    Target,
    flag_of,
    hide_secrets,
    with_settings,
    with_target,
)
from tokenbus.infra.errors import Problems, StartupError, UsageError
from tokenbus.infra.redaction import start_logging
from tokenbus.infra.settings import Settings, variable_of

TIME_HELP = "10m (ago), 14:02, or an ISO date and time."
REQUEST_HELP = "A response's id, a request's x-request-id or rid, or a file that --export wrote."

AsJson = Annotated[bool, typer.Option("--json", help="Write JSON, for scripts.")]

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and so secrets
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda token: token.replace("_", "-"),
    },
)


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context, version: bool = typer.Option(False, "--version", help="Show the version.")
) -> None:
    """An LLM server for reasoning models whose stages are processes on NATS JetStream."""
    if version:
        print(f"tokenbus {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command(cls=ServerCommand)
@with_settings
def serve(
    context: typer.Context,
    name: str | None = typer.Argument(
        None, metavar="[MODEL]", help="The same as --model.", show_default=False
    ),
    **flags: Any,
) -> None:
    """Serve a model: start the broker and every stage, and keep them running.

    Each flag is also a variable: --max-model-len is TOKENBUS_MAX_MODEL_LEN.
    The common flags of vLLM and SGLang work too, such as --model-path, --tp and --context-length.
    """
    settings = read_settings(context, flags, starts_all=True)
    start_logging("serve", settings)
    from tokenbus.cli.serve import run_server

    run_server(settings)


@app.command(cls=ServerCommand)
@with_settings
def stage(
    context: typer.Context, name: str = typer.Argument(metavar="NAME", help=", ".join(STAGES)), **flags: Any
) -> None:
    """Run one worker, on the broker of --nats-url or of a running server's --data-dir.

    Each flag is also a variable: --max-model-len is TOKENBUS_MAX_MODEL_LEN.
    """
    if name not in STAGES:
        raise UsageError(f"There is no stage {name!r}. Give one of {', '.join(STAGES)}.")
    for field in ("replicas", "data_parallel_size"):
        if flags[field] and variable_of(field) not in os.environ:  # a variable may be meant for both
            raise UsageError(
                f"{flag_of(field)} is for `serve`. A `stage` is one worker, so start as many as you need."
            )
    settings = read_settings(context, flags)
    start_logging(name, settings)
    from tokenbus.cli.stage import run_stage, standby_obstacle

    needs_supervisor = settings.allowed_model_dirs or (settings.standby and not standby_obstacle(settings))
    if name == "executor" and needs_supervisor:
        from tokenbus.cli.serve import supervise_executor

        supervise_executor(settings)
    else:
        run_stage(name, settings)


@app.command(cls=ServerCommand)
@with_settings
def run_batch(
    context: typer.Context,
    name: str | None = typer.Argument(
        None, metavar="[MODEL]", help="The same as --model.", show_default=False
    ),
    input_file: str = typer.Option(
        ..., "--input-file", "-i", help="A path or URL, with a request on each line."
    ),
    output_file: str = typer.Option(..., "--output-file", "-o", help="A path, or a URL that takes a PUT."),
    output_tmp_dir: Annotated[Path | None, typer.Option(help="A folder for temporary files.")] = None,
    base_url: str | None = typer.Option(None, help="Use this running server, and start none."),
    **flags: Any,
) -> None:
    """Run a file in OpenAI's batch format. If it is stopped, the same command picks up from there.

    The server that it starts takes the flags of `serve`.
    """
    given = [field for field, value in flags.items() if value and variable_of(field) not in os.environ]
    if base_url and (unused := [flag_of(field) for field in given if field != "api_key"]):
        raise UsageError(f"With --base-url no server is started, so leave out {', '.join(unused)}.")
    settings = read_settings(context, flags, starts_all=not base_url)
    start_logging("run-batch", settings)
    from tokenbus.cli.run_batch import Job, run_batch

    job = Job(input_file, output_file, output_tmp_dir)
    raise typer.Exit(run_batch(job, settings, base_url, any_port="port" not in given))


@app.command()
@with_target
def backlog(
    watch: Annotated[bool, typer.Option("--watch", help="Keep measuring, and show it every second.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"Measure the past, from the logs: {TIME_HELP}")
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
    from tokenbus.cli.backlog import run_backlog

    run_backlog(target, since, until, watch=watch, as_json=as_json)


@app.command()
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
    since: Annotated[str | None, typer.Option(metavar="TIME", help=f"Begin in the past: {TIME_HELP}")] = None,
    follow: Annotated[bool, typer.Option(help="Wait for new messages. If not, show what is stored.")] = True,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Follow the messages between stages, decoded. Workers still get all of them."""
    check_moments(since=since)
    from tokenbus.cli.tail import run_tail

    run_tail(target, boundaries or ["text"], request, since, follow=follow, as_json=as_json)


@app.command()
@with_target
def purge(
    name: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Erase only this request, and end it if it runs.")
    ] = None,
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
    from tokenbus.cli.purge import purge_request, run_purge

    if name is None:
        run_purge(target, wait, yes=yes, force=force, as_json=as_json)
    else:
        purge_request(name, target, wait, as_json=as_json)


@app.command()
def bench(
    workloads: Annotated[list[str], typer.Argument(metavar="WORKLOAD...", help=", ".join(WORKLOADS))],
    base_url: Annotated[str, typer.Option(help="The server, with or without /v1.")] = "http://127.0.0.1:8000",
    api_key: Annotated[
        str | None, typer.Option(help="Its bearer token.", envvar=variable_of("api_key"))
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    runs: Annotated[int, typer.Option(min=1, metavar="N", help="Report the median of this many runs.")] = 1,
    extra_body: Annotated[str, typer.Option(metavar="JSON", help="Fields to set in every request.")] = "{}",
    reasoning_start: Annotated[
        str, typer.Option(help="The text that opens thinking, for budget.")
    ] = "<think>",
    as_json: Annotated[bool, typer.Option("--json", help="Write one line of JSON a workload.")] = False,
) -> None:
    """Measure the throughput and latency of any OpenAI-compatible server.

    A run fails unless every stream gets exactly the tokens that it asked for.
    """
    if unknown := [name for name in workloads if name not in WORKLOADS]:
        raise typer.BadParameter(f"there is no workload {unknown[0]!r}. Give some of {', '.join(WORKLOADS)}")
    fields = parse_extra_body(extra_body)
    hide_secrets({"api_key": api_key})
    from tokenbus.cli.bench.run import run_bench

    key = next(iter(Settings(api_key=api_key).api_keys), None)  # The server's variable may hold several.
    run_bench(workloads, base_url, key, model, runs, fields, reasoning_start, as_json=as_json)


@app.command()
@with_target
def trace(
    name: Annotated[
        str | None, typer.Argument(metavar="[ID|FILE]", help=REQUEST_HELP, show_default=False)
    ] = None,
    rows: Annotated[bool, typer.Option("--rows", help="A line for every row, in place of runs.")] = False,
    as_json: AsJson = False,
    *,
    target: Target,
) -> None:
    """Show where a request's time went, and its rows at each boundary. Without an id, list recent ones."""
    from tokenbus.cli.trace import run_trace

    run_trace(name, target, every_row=rows, as_json=as_json)


@app.command()
@with_target
def replay(
    name: Annotated[str, typer.Argument(metavar="ID|FILE", help=REQUEST_HELP, show_default=False)],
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
    from tokenbus.cli.replay import run_replay

    raise typer.Exit(run_replay(name, target, export, tokenizer, regenerate=regenerate, as_json=as_json))


app.command()(decode)
app.command()(requirements)  # only for --help: __main__ runs it


def run() -> None:
    try:
        sys.exit(app(sys.argv[1:], prog_name="tokenbus", standalone_mode=False))
    except StartupError as error:
        problems, code = (
            [*map(str, error.errors if isinstance(error, Problems) else [error])],
            error.exit_code,
        )
    except typer.TyperException as error:
        problems, code = [f"{error.format_message().rstrip('.')}. See --help."], UsageError.exit_code
    for problem in problems:
        print("error:", " ".join(problem.splitlines()), file=sys.stderr)
    sys.exit(code)
