"""From what a person typed to one request's history, or to the reason why there is none."""

import time
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tokenbus.cli import recording
from tokenbus.cli.connect import Source, no_request, run_on
from tokenbus.cli.display import counted, print_json
from tokenbus.cli.escape import escaped
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.reads import message_at, stream_info
from tokenbus.infra.bus.streams import RECORDS
from tokenbus.infra.diagnostics.history import WHY_NOT_FOUND, Found, History, find, gather, recent
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.records import RequestRecord

LISTED = 20


class AmbiguousError(StartupError):
    pass


def history_of(name: str, target: Target, *, as_json: bool) -> History:
    """Raises StartupError."""
    is_path = name.startswith(("/", "./", "../"))
    with suppress(OSError):
        if is_path and Path(name).is_dir():
            raise StartupError(f"{escaped(name)} is a folder. Give an id, and a folder after --data-dir.")
    file_error = None
    if _is_file(name):
        try:
            return recording.read(Path(name))
        except recording.NoRecordingError as error:
            if is_path:
                raise
            file_error = error  # A caller may have named a request so.

    async def work(source: Source) -> History:
        nonlocal file_error
        try:
            found = await find_one(name, source, as_json=as_json)
        except AmbiguousError:
            file_error = None
            raise
        file_error = None
        history = await gather(*found)
        return history if source.live else replace(history, read_time=_last_sign_of_life(history))

    try:
        return run_on(target, work)
    except StartupError as error:
        raise file_error or error from None


async def find_one(name: str, source: Source, *, as_json: bool) -> Found:
    """Raises StartupError, after listing the requests if several have this name."""
    buses = await source.buses()
    found = await find(buses, name)
    if not found:
        raise StartupError(f"{no_request(name, source.wanted)} {await _reach(buses)} {WHY_NOT_FOUND}")
    if len(found) > 1:
        _list(found[: -LISTED - 1 : -1], as_json=as_json)
        raise AmbiguousError(f"{len(found)} requests have this name. Give the id of one.")
    return found[0]


def list_recent(target: Target, *, as_json: bool) -> None:
    async def work(source: Source) -> list[Found]:
        return await recent(await source.buses(), LISTED)

    if (found := run_on(target, work)) or as_json:
        _list(found, as_json=as_json)
    else:
        print("The broker has no requests.")


def status_of(record: RequestRecord) -> str:
    return "unfinished" if record.outcome is None else record.outcome.kind


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _last_sign_of_life(history: History) -> float:
    """The time of the request's last message, which stands in for now when the server is stopped."""
    record = history.record
    times = [entries[-1].time - record.clock_offset for entries in history.logs.values() if entries]
    return max([record.received_time, *times])


def _is_file(name: str) -> bool:
    """Whether the name is a file's, or looks meant for one."""
    with suppress(OSError):  # such as a label that is too long for a file's name
        if Path(name).exists() and not Path(name).is_dir():
            return True
    return name.endswith(".json") or name.startswith(("./", "../"))


async def _reach(buses: list[Bus]) -> str:
    """Say how far back the records go, since an id that has expired looks like one that never was."""
    firsts = [(bus, (await stream_info(bus, RECORDS)).state.first_seq) for bus in buses]
    oldest = [await message_at(bus, RECORDS, first) for bus, first in firsts if first]
    starts = [record.received_time for record in oldest if isinstance(record, RequestRecord)]
    return f"Records go back to {local_time(min(starts))}." if starts else "The broker has no records."


def _list(found: list[Found], *, as_json: bool) -> None:
    if as_json:
        print_json({"requests": [_summary(*one) for one in found]})
        return
    width = max(len(record.response_id) for _, record in found)
    for bus, record in found:
        tokens = record.outcome.completion_tokens if record.outcome else None
        size = "" if tokens is None else counted(tokens, "token")
        name, when = record.response_id, local_time(record.received_time)
        print(escaped(f"{name:{width}}  {when}  {status_of(record):10}  {size:>13}  {bus.streams.model}"))


def _summary(bus: Bus, record: RequestRecord) -> dict[str, object]:
    return {
        "id": record.response_id,
        "model": bus.streams.model,
        "status": status_of(record),
        "received_time": record.received_time,
        "completion_tokens": record.outcome and record.outcome.completion_tokens,
    }
