"""`tokenbus tail`: a line for each message, or for each row of a batch."""

import asyncio
import sys
import time
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenbus.cli.connect import Source, no_request, run_on
from tokenbus.cli.decode import plain_data
from tokenbus.cli.display import clock, without_image_bytes
from tokenbus.cli.escape import escaped, json_line
from tokenbus.cli.flag_values import parse_moment
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import JOBS, PRIORITY_JOBS, REQUESTS, SAMPLED, TEXT, TOKENS, Bus
from tokenbus.infra.bus.reads import Stored, broker_offset, position_at
from tokenbus.infra.bus.streams import LOGS, QUEUES, Stream
from tokenbus.infra.diagnostics.history import WHY_NOT_FOUND, Found, find, part_about
from tokenbus.infra.diagnostics.tail import watch
from tokenbus.infra.errors import StartupError, UsageError
from tokenbus.schemas.base import Message
from tokenbus.schemas.outputs import BatchOutput, BatchStrOutput
from tokenbus.schemas.pooling import BatchEmbeddingOutput
from tokenbus.schemas.records import RequestRecord

NAMES: dict[str, tuple[Stream, ...]] = {stream.name: (stream,) for stream in (*QUEUES, *LOGS)} | {
    JOBS.name: (JOBS, PRIORITY_JOBS),
    "all": (REQUESTS, JOBS, PRIORITY_JOBS, SAMPLED, TOKENS, TEXT),
}
VECTORS = ("vectors", "input_embeds")
"""The fields whose bytes are float32."""
SEARCH_INTERVAL = 0.25
EARLY = 1.0
"""Seconds by which a request's arrival may be misplaced on the broker's clock."""


def run_tail(
    target: Target, names: list[str], request: str | None, since: str | None, *, follow: bool, as_json: bool
) -> None:
    if unknown := [name for name in names if name not in NAMES]:
        raise UsageError(f"There is no stream {unknown[0]!r}. Give some of {', '.join(NAMES)}.")
    streams = list(dict.fromkeys(stream for name in names for stream in NAMES[name]))
    run_on(target, lambda source: _show_messages(source, streams, request, since, follow, as_json))


async def _show_messages(
    source: Source, streams: list[Stream], request: str | None, since: str | None, follow: bool, as_json: bool
) -> None:
    follow = follow and source.live
    found = [] if request is None else await _find(source, request, wait=follow)
    bus = found[0].bus if found else await source.bus()
    records = [one.record for one in found]
    now = time.time() + await broker_offset(bus)
    if since is not None:
        start = parse_moment("--since", since, now)
    elif records:
        start = min(record.received_time + record.clock_offset for record in records) - EARLY
    else:
        start = now if follow else 0.0
    starts = {stream: await position_at(bus, stream, start) for stream in streams}
    wanted = {record.rid for record in records}

    def announce() -> None:
        names = ", ".join(stream.name for stream in streams)
        print(f"Following {names} of {escaped(bus.streams.model)}. Ctrl-C ends it.", file=sys.stderr)

    async with aclosing(watch(bus, starts, announce if follow else None)) as messages:
        async for stream, stored in messages:
            message = await bus.link.unpack(stored.payload, stream.carries)
            if message is not None and wanted:
                message = part_about(message, wanted)
            if isinstance(message, RequestRecord):
                message = replace(message, secret=b"")
            if message is not None:
                lines = (
                    [_as_json(bus, stream, stored, message)] if as_json else _as_text(stream, stored, message)
                )
                print(*lines, sep="\n", flush=True)


async def _find(source: Source, name: str, *, wait: bool) -> list[Found]:
    buses = await source.buses()
    if not (found := await find(buses, name)):
        if not wait:
            raise StartupError(f"{no_request(name, source.wanted)} {WHY_NOT_FOUND}")
        print(f"{no_request(name, source.wanted)} Waiting for it.", file=sys.stderr)
    while not found:
        await asyncio.sleep(SEARCH_INTERVAL)
        found = await find(buses, name)
    if len(models := {one.bus.streams.model for one in found}) > 1:
        names = escaped(", ".join(sorted(models)))
        raise StartupError(f"Requests of several models have this name. Give --model with one of {names}.")
    return found


def _fields(value: object, *, brief: bool = False) -> Any:
    """As `tokenbus decode` shows them, but for the bytes of images and, if `brief`, of vectors."""
    fields = msgspec.msgpack.decode(msgspec.msgpack.encode(without_image_bytes(value)))
    return plain_data(_with_vectors_counted(fields) if brief else fields)


def _with_vectors_counted(value: object, name: str = "") -> object:
    if isinstance(value, dict):
        return {key: _with_vectors_counted(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_vectors_counted(item, name) for item in value]
    return f"{len(value) // 4} numbers" if name in VECTORS and isinstance(value, bytes) and value else value


def _as_json(bus: Bus, stream: Stream, stored: Stored, message: Message) -> str:
    origin = {"model": bus.streams.model, "stream": stream.name, "subject": stored.subject}
    return json_line(
        origin | {"position": stored.position or None, "time": stored.time, "message": _fields(message)}
    )


def _as_text(stream: Stream, stored: Stored, message: Message) -> Iterator[str]:
    head = f"{clock(stored.time, precise=True)} {stream.name:<8} {stored.position or '-':>7}"
    if isinstance(message, BatchEmbeddingOutput):
        for rid, vectors in zip(message.rids, message.vectors, strict=True):
            yield f"{head} {escaped(rid):<28} {len(vectors) // 4} numbers"
        return
    if not isinstance(message, BatchOutput):
        fields = _fields(message, brief=True)
        kind, rid, _ = fields.pop("type"), fields.pop("rid", ""), fields.pop("version")
        yield f"{head} {escaped(rid):<28} {kind} {json_line(fields)}"
        return
    for row, rid in enumerate(message.rids):
        words = [head, f"{escaped(rid):<28}", f"@{message.offsets[row]}", str(message.token_ids[row])]
        if isinstance(message, BatchStrOutput):
            texts = {"reasoning": message.reasonings[row], "text": message.texts[row]}
            words += [f"{name}={json_line(text)}" for name, text in texts.items() if text]
        if (extras := message.extras[row]) is not None:
            if extras.tool_calls:
                words.append(f"tool_calls={json_line(_fields(extras.tool_calls))}")
            if extras.finish is not None:
                words.append(f"finish={extras.finish.reason}")
            if (failure := extras.finish.failure if extras.finish else extras.failure) is not None:
                words.append(f"failure={json_line(failure.message)}")
        yield " ".join(words)
