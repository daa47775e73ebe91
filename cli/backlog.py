"""`tokenbus backlog`: takes the measurements, and lays them out."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator

from rich.console import Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from tokenbus.cli.connect import Source, run_on
from tokenbus.cli.display import clock, plain, print_json, terminal
from tokenbus.cli.flag_values import parse_moment
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import BusError
from tokenbus.infra.bus.membership import HEARTBEAT_INTERVAL
from tokenbus.infra.bus.reads import broker_offset
from tokenbus.infra.diagnostics.backlog import Lane, Meter, Report, StageLoad, look_back
from tokenbus.infra.diagnostics.backlog.report import STEPS, duration
from tokenbus.infra.errors import StartupError, UsageError

POLLS_PER_SECOND = 5
FIRST_REPORT = 3
"""Seconds. A worker that has not answered in that time is silent, to the gateways too."""


def run_backlog(target: Target, since: str | None, until: str | None, *, watch: bool, as_json: bool) -> None:
    if since is None:
        run_on(target, lambda source: _show_present(source, watch=watch, as_json=as_json))
    else:
        run_on(target, lambda source: _show_past(source, since, until, as_json=as_json))


async def _show_past(source: Source, since: str, until: str | None, *, as_json: bool) -> None:
    buses = await source.buses()
    now = time.time() + await broker_offset(buses[0])
    start = parse_moment("--since", since, now)
    end = now if until is None else min(parse_moment("--until", until, now), now)
    if start >= end:
        raise UsageError(f"--since must be before {'now' if end == now else '--until'}.")
    _show([await look_back(bus, start, end) for bus in buses], as_json=as_json)


async def _show_present(source: Source, *, watch: bool, as_json: bool) -> None:
    if watch and not source.live:
        raise StartupError("That server is not running, so there is nothing to watch. Try --since.")
    meters = [Meter(bus, await bus.membership()) for bus in await source.buses()]
    if not source.live:
        _show([await meter.measure() for meter in meters], as_json=as_json)
        print("The server is stopped. --since 6h shows how it fared.", file=sys.stderr)
    elif not watch:
        _show(await anext(_reports(meters, wait_for_broker=False)), as_json=as_json)
    elif as_json or not sys.stdout.isatty():
        async for reports in _reports(meters, wait_for_broker=True):
            _show(reports, as_json=as_json)
    else:
        with Live(plain("Measuring…"), console=terminal(), auto_refresh=False) as screen:
            screen.refresh()
            async for reports in _reports(meters, wait_for_broker=True):
                screen.update(Group(*map(_page, reports)), refresh=True)


async def _reports(meters: list[Meter], *, wait_for_broker: bool) -> AsyncIterator[list[Report]]:
    """One for each model, every second. If `wait_for_broker`, it sits out the broker's absence."""
    await asyncio.sleep(HEARTBEAT_INTERVAL)
    due, away = time.monotonic() + FIRST_REPORT - HEARTBEAT_INTERVAL, False
    while True:
        began = time.monotonic()
        try:
            reports = await asyncio.gather(*(meter.measure() for meter in meters))
        except BusError as error:
            if not wait_for_broker:
                raise
            if not away:
                print(f"Waiting: {error}.", file=sys.stderr)
            # Workers are silent while it is away, and are not to blame.
            due, away = time.monotonic() + FIRST_REPORT, True
        else:
            away = False
            if began >= due:
                due = began + 1 - 0.5 / POLLS_PER_SECOND
                yield reports
        await asyncio.sleep(began + 1 / POLLS_PER_SECOND - time.monotonic())


def _show(reports: list[Report], *, as_json: bool) -> None:
    for report in reports:
        if as_json:
            print_json(report)
        else:
            title, table, *rest = _page(report).renderables
            console = terminal()
            console.print(title, soft_wrap=True)  # whole lines, for grep and for logs
            console.print(table)
            console.print(*rest, sep="\n", soft_wrap=True)


def _page(report: Report) -> Group:
    past = report.stages[0].workers is None
    when = f"{clock(report.since)} to {clock(report.until)}" if past else clock(report.until)
    sampled = f", {report.coverage:.0%} of it read" if report.coverage < 0.995 else ""
    title = plain(report.model, "bold") + f"  {when}{sampled}  {report.tokens_per_second:,.0f} tokens/s"
    numbers = ("peak depth", "peak age", "rate/s", "lag") if past else ("depth", "oldest", "rate/s", "lag")
    table = Table(
        "stage", "", *(Column(name, justify="right") for name in numbers), "", box=None, pad_edge=False
    )
    for load in report.stages:
        style = "bold red" if load.stage == report.verdict.stage else ""
        table.add_row(load.stage, load.unit, *_numbers(load), _state(load), style=style)
        for lane in load.lanes if len(load.lanes) > 1 else ():
            name = f"partition {lane.name}" if lane.name.isdigit() and load.stage != "gateway" else lane.name
            depth, oldest, rate, lag = _numbers(lane)
            if lane.name == STEPS:  # it holds no jobs, and the logs do not number the steps
                depth, rate = "", "" if past else rate
            table.add_row(plain(f"  {name}"), "", depth, oldest, rate, lag, style="dim")
    verdict = plain(report.verdict.text, "bold red" if report.verdict.stage else "bold green")
    return Group(title, table, verdict, Text())


def _numbers(line: StageLoad | Lane) -> list[str]:
    return [f"{line.depth:,}", duration(line.oldest), f"{line.rate:,.1f}", duration(line.lag)]


def _state(load: StageLoad) -> str:
    if load.state == "up":
        pools = ", ".join(f"{size} {pool}" for pool, size in load.pools.items())
        return f"{load.workers} up" + (f" ({pools})" if pools else "")
    return "" if load.state == "unknown" else load.state
