"""The command's flags and output. Every `tokenbus` command imports this, so the rest loads on demand."""

import json
import sys
from typing import Annotated

import msgspec
import typer

from tokenbus.cli.bench import BenchError
from tokenbus.cli.bench.workloads import WORKLOADS, Json
from tokenbus.cli.flags import hide_secrets
from tokenbus.infra.settings import variable_of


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
    fields = _parse_extra(extra_body)
    hide_secrets({"api_key": api_key})
    from tokenbus.cli.bench.client import Endpoint
    from tokenbus.cli.bench.figures import HEADING, table_row
    from tokenbus.cli.bench.measure import Bench

    try:
        runner = Bench(Endpoint(base_url, api_key), model, fields, reasoning_start)
        for index, name in enumerate(workloads):
            figures = runner.measure(WORKLOADS[name], runs)
            if index == 0 and not as_json:
                print(HEADING)
            record = {"workload": name, "runs": runs} | figures
            print(json.dumps(record) if as_json else table_row(name, figures), flush=True)
    except BenchError as error:
        sys.exit(f"error: {error}")


def _parse_extra(text: str) -> Json:
    try:
        fields = msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise typer.BadParameter(f"--extra-body must be a JSON object ({error})") from None
    if type(tokens := fields.get("max_tokens", 1)) is not int or tokens < 1:
        raise typer.BadParameter("max_tokens in --extra-body must be a positive whole number")
    return fields
