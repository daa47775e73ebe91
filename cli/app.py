"""The commands and their errors: whatever a person can put right is one line and a non-zero exit."""

import logging
import os
import sys
from typing import Any

import typer

from tokenbus import __version__
from tokenbus.cli.bench.command import bench
from tokenbus.cli.debug.bus_commands import backlog, purge, tail
from tokenbus.cli.decode import decode
from tokenbus.cli.flag_values import STAGES, join_modules
from tokenbus.cli.flags import hide_secrets, parse_settings, with_settings
from tokenbus.cli.replay.command import replay, trace
from tokenbus.cli.requirements import requirements
from tokenbus.infra.errors import StartupError, UsageError
from tokenbus.infra.process.lifecycle import report
from tokenbus.infra.redaction import DiscreetFormatter
from tokenbus.infra.settings import Settings, inherited_settings, variable_of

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


@app.command()
@with_settings
def serve(
    name: str | None = typer.Argument(
        None, metavar="[MODEL]", help="The same as --model.", show_default=False
    ),
    **flags: Any,
) -> None:
    """Serve a model: start the broker and every stage, and keep them running.

    Each flag is also a variable: --max-model-len is TOKENBUS_MAX_MODEL_LEN.
    """
    if name is not None and flags["model"] not in (None, name, os.environ.get(variable_of("model"))):
        raise UsageError(f"Two models were given, {name} and --model {flags['model']}. Give one.")
    settings = parse_settings(flags if name is None else flags | {"model": name})
    hide_secrets(flags)
    _start_logging("serve", settings)
    from tokenbus.cli.serve import run_server

    run_server(settings)


@app.command()
@with_settings
def stage(name: str = typer.Argument(metavar="NAME", help=", ".join(STAGES)), **flags: Any) -> None:
    """Run one worker, on the broker of --nats-url or of a running server's --data-dir.

    Each flag is also a variable: --max-model-len is TOKENBUS_MAX_MODEL_LEN.
    """
    if name not in STAGES:
        raise UsageError(f"There is no stage {name!r}. Give one of {', '.join(STAGES)}.")
    if flags["replicas"] and variable_of("replicas") not in os.environ:  # a variable may be meant for both
        raise UsageError("--replicas is for `serve`. A `stage` is one worker, so start as many as you need.")
    settings = inherited_settings() or parse_settings(flags)
    hide_secrets(flags)
    _start_logging(name, settings)
    from tokenbus.cli.stage import run_stage

    try:
        run_stage(name, settings)
    except StartupError as error:
        # Several stages may meet the same problem, and a supervisor tells it once.
        if report("failed", str(error)):
            raise typer.Exit(error.exit_code) from None
        raise


app.command()(backlog)
app.command()(tail)
app.command()(purge)
app.command()(bench)
app.command()(trace)
app.command()(replay)
app.command()(decode)
app.command()(requirements)  # only for --help: __main__ runs it


def run() -> None:
    try:
        sys.exit(app(join_modules(sys.argv[1:]), prog_name="tokenbus", standalone_mode=False))
    except StartupError as error:
        problem, code = str(error), error.exit_code
    except typer.TyperException as error:
        problem, code = f"{error.format_message().rstrip('.')}. See --help.", UsageError.exit_code
    print("error:", " ".join(problem.splitlines()), file=sys.stderr)
    sys.exit(code)


def _start_logging(name: str, settings: Settings) -> None:
    handler, pattern = logging.StreamHandler(), f"%(asctime)s {name} %(levelname)s %(message)s"
    handler.setFormatter(DiscreetFormatter(settings, pattern, "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("tokenbus").setLevel(logging.INFO)
