"""`tokenbus purge`: says what is stored, asks, and erases it. Or it erases one request."""

import asyncio
import sys

from rich.filesize import decimal

from tokenbus.cli.connect import Source, run_on
from tokenbus.cli.display import print_json
from tokenbus.cli.escape import escaped
from tokenbus.cli.lookup import find_one
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus.declare import declare_at_start
from tokenbus.infra.diagnostics.purge import (
    POLL,
    Contents,
    UnfinishedError,
    contents,
    purge_running,
    purge_stopped,
)
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.offline_broker import changing
from tokenbus.infra.storage.erasure import NeedsStagesError, ask_to_erase, erase_unaided, is_erased


def run_purge(target: Target, timeout: float, *, yes: bool, force: bool, as_json: bool) -> None:
    if not yes and not sys.stdin.isatty():
        raise StartupError("There is no terminal to ask on. Give --yes to erase without being asked.")
    # Looking comes first, and apart: a stopped server's folder is not touched unless all is agreed.
    live, held = run_on(target, _contents)
    for model, one in held.items():
        if one.unfinished and not live and not force:
            raise StartupError(_refusal([model], "Run the server until they end"))
    if not yes and not _agreed(held, force=force):
        raise StartupError("Nothing was erased.")

    async def erase(source: Source) -> None:
        busy = []
        for bus in await source.buses():
            if (model := bus.streams.model) not in held:
                continue
            try:
                if source.live:
                    erased = await purge_running(bus, timeout, force=force)
                else:
                    erased = await purge_stopped(bus, force=force)
            except UnfinishedError:
                busy.append(model)
            else:
                _tell(model, erased, (await contents(bus)).messages, as_json=as_json)
        if busy:
            raise StartupError(_refusal(busy, f"Give a --wait of more than {timeout:g} s"))

    run_on(target, erase, changing)


def purge_request(name: str, target: Target, timeout: float, *, as_json: bool) -> None:
    async def look(source: Source) -> tuple[str, str]:
        bus, record = await find_one(name, source, as_json=as_json)
        return bus.streams.model, record.response_id

    # Looking comes first, and apart: a stopped server's folder is not touched for a wrong id.
    model, response_id = run_on(target, look)

    async def erase(source: Source) -> None:
        bus, record = await find_one(response_id, source, as_json=as_json)
        if not source.live:  # The folder may be an earlier release's, which has no archive.
            await declare_at_start(bus.link, source.settings, refit=False)
        await ask_to_erase(bus, record)
        try:
            async with asyncio.timeout(timeout):
                if not source.live:
                    await erase_unaided(bus)
                while not await is_erased(bus, record.rid):  # noqa: ASYNC110 (the broker has no event for it)
                    await asyncio.sleep(POLL)
        except (TimeoutError, NeedsStagesError):
            when = (
                "goes on, if all of its stages run"
                if source.live
                else "stopped in the middle of it, and must run again"
            )
            raise StartupError(
                f"{escaped(response_id)} is not wholly erased yet. The server {when}."
            ) from None

    run_on(Target(target.settings, model), erase, changing)
    if as_json:
        print_json({"model": model, "id": response_id})
    else:
        print(f"Erased the prompt and output of {escaped(response_id)}. Its times and counts stay.")


async def _contents(source: Source) -> tuple[bool, dict[str, Contents]]:
    return source.live, {bus.streams.model: await contents(bus) for bus in await source.buses()}


def _agreed(held: dict[str, Contents], *, force: bool) -> bool:
    fate = "will fail" if force else "will be waited for"
    for model, one in held.items():
        unfinished = (
            f" {one.unfinished:,} unfinished requests, jobs or batches {fate}." if one.unfinished else ""
        )
        print(
            f"{escaped(model)}: {one.messages:,} messages, {decimal(one.bytes)}.{unfinished}", file=sys.stderr
        )
    print(
        "Erase them? They cannot be traced, replayed or resumed afterwards. [y/N] ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    try:
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return False


def _refusal(models: list[str], remedy: str) -> str:
    return (
        f"Nothing of {escaped(' or '.join(models))} was erased, because of unfinished requests. "
        f"{remedy}, or give --force to end them."
    )


def _tell(model: str, erased: int, kept: int, *, as_json: bool) -> None:
    if as_json:
        print_json({"model": model, "erased": erased, "kept": kept})
        return
    print(f"Erased {erased:,} messages of {escaped(model)}.")
    if kept:
        print(
            f"{kept:,} that came meanwhile are kept, and their files may still hold erased bytes. "
            "Purge again when the server is idle to remove those."
        )
