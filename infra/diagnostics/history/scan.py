"""Gathers one request's history. It reads each log from the request's arrival to its end, and no further.

The logs are read against the flow. So even for a request that is running, whatever a stage is seen to
have written comes with all of the input that it was made from. What the text log has lost is taken
from the archive.
"""

import asyncio
import math
from collections.abc import Callable, Container
from contextlib import aclosing
from itertools import groupby
from time import time as wall_clock

from msgspec.structs import replace

from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS, Bus, BusError, Cursor
from tokenbus.infra.bus.archive import find_shelved, transcripts
from tokenbus.infra.bus.identity import on_record
from tokenbus.infra.bus.reads import fail_fast, find_prompts, last_position, stream_info
from tokenbus.infra.bus.snapshots import INPUTS, Snapshots
from tokenbus.infra.bus.streams import Log
from tokenbus.infra.diagnostics.history.request import BOUNDARIES, Entry, History, outputs, rows_of
from tokenbus.schemas.base import BaseBatchReq, BaseReq, Message
from tokenbus.schemas.control import AbortReq, Claim
from tokenbus.schemas.ids import key_name_of, request_id_of
from tokenbus.schemas.outputs import BatchOutput, BatchStrOutput
from tokenbus.schemas.records import Outcome, RequestRecord
from tokenbus.schemas.sealed import ERASED
from tokenbus.schemas.timestamps import timeline_from_logs

OVERRUN = 0.05
"""Seconds past its last finish for which a request's sampled rows are read: the executor runs on a little."""
SKEW = 30.0
"""Seconds by which the clocks of a cluster's nodes may differ."""
SCAN_TIMEOUT = 15.0
YIELD_EVERY = 64
"""Messages after which other tasks get a turn, since a gateway's live streams may share the loop."""
Done = Callable[[Entry | None, int, float], bool]
"""Given a message's part for the request, if any, and its position and time: whether to stop there."""


class _Finishes:
    """Ends the scan of a stage's output once every sample has finished, or at `last`."""

    def __init__(self, record: RequestRecord, last: float = math.inf, latest: float = math.inf) -> None:
        self._waiting, self._last, self._latest = set(record.sample_ids()), last, latest
        self.time = math.inf
        """When the end was stored."""

    def __call__(self, entry: Entry | None, position: int, time: float) -> bool:
        if entry is not None and isinstance(batch := entry.message, BatchOutput):
            rows = zip(batch.rids, batch.extras, strict=True)
            self._waiting -= {rid for rid, extras in rows if extras is not None and extras.finish is not None}
        if not self._waiting or position >= self._last:
            self.time = time
        return self.time < math.inf or time > self._latest


class _Causes:
    """Ends the scan of the sampled log after the output processor's last finish, once that is explained."""

    def __init__(self, processed: list[Entry], time: float) -> None:
        self._time = time
        self._tokens, self._aborts = {}, set()
        for rid, output in outputs(processed).items():
            if output.token_ids:
                self._tokens[rid] = len(output.token_ids)
            if output.finish is not None and output.finish.reason == "abort":
                self._aborts.add(rid)

    @property
    def missing(self) -> bool:
        return bool(self._tokens or self._aborts)

    def __call__(self, entry: Entry | None, position: int, time: float) -> bool:
        message = entry and entry.message
        if isinstance(message, BatchOutput):
            for rid, offset, tokens in zip(message.rids, message.offsets, message.token_ids, strict=True):
                if offset + len(tokens) >= self._tokens.get(rid, math.inf):
                    del self._tokens[rid]
        elif isinstance(message, AbortReq):
            self._aborts -= set(message.rids)
        return time > self._time + (SKEW if self.missing else OVERRUN)


async def gather(bus: Bus, record: RequestRecord) -> History:
    """Raises BusError if the broker is away."""
    identity, _ = await fail_fast(bus, lambda: on_record(bus))
    logs: dict[str, list[Entry]] = {log.name: [] for log in BOUNDARIES}
    history = History(
        model=bus.streams.model,
        read_time=wall_clock(),
        identity=identity,
        record=replace(record, secret=b""),
        logs=logs,
    )
    outcome = record.outcome
    if outcome is not None and outcome.kind == "refused":
        return history
    if record.erased:
        return replace(history, record=await _with_timeline(bus, history.record))

    handled = {}
    for stage, log in INPUTS.items():
        if (snapshot := await fail_fast(bus, Snapshots(bus.link, stage, record.partition).load)) is not None:
            handled[log.name] = snapshot.position
    after = {log: record.log_ends.get(log.name, 0) for log in BOUNDARIES}
    after[TEXT] = max(after[TEXT], record.first_position - 1)
    # A request that fails ends with its first failure, and its other samples are aborted after that.
    last = outcome.last_position if outcome is not None and outcome.kind == "completed" else None

    text = _Finishes(record, last=last or math.inf)
    logs[TEXT.name] = await _scan(bus, TEXT, record.route, record.rid, after[TEXT], text)
    if archived := await _archived(bus, record, {entry.position for entry in logs[TEXT.name]}):
        logs[TEXT.name] = sorted(logs[TEXT.name] + archived, key=lambda entry: entry.position)
        for entry in archived:
            text(entry, entry.position, entry.time)
    # A finish that the detokenizer gave is followed by the output processor's, not preceded by it.
    processed = _Finishes(record, latest=text.time + SKEW)
    logs[TOKENS.name] = await _scan(bus, TOKENS, record.partition, record.rid, after[TOKENS], processed)
    causes = _Causes(logs[TOKENS.name], min(processed.time, text.time + SKEW))
    logs[SAMPLED.name] = await _scan(bus, SAMPLED, record.partition, record.rid, after[SAMPLED], causes)

    # A log that is shorter than it is known to have been has lost its end, as in a power cut.
    reached = handled | {TEXT.name: (outcome and outcome.last_position) or 0}
    ended = {SAMPLED: not causes.missing, TOKENS: processed.time < math.inf, TEXT: text.time < math.inf}
    discarded = []
    for log in BOUNDARIES:
        begun = _has_beginning(record, log, logs[log.name])
        if _has_holes(logs[log.name], logs[TEXT.name]):
            discarded.append(log.name)
            continue
        if begun and ended[log]:
            continue
        state = (await stream_info(bus, log)).state
        shortened = state.last_seq < max(after[log], reached.get(log.name, 0))
        if shortened or (not begun and state.first_seq > after[log] + 1):
            discarded.append(log.name)
    return replace(history, prompts=await find_prompts(bus, record.rid), discarded=discarded, handled=handled)


async def _with_timeline(bus: Bus, record: RequestRecord) -> RequestRecord:
    """A private request whose gateway died has no stored timeline. But its last rows outlast its key."""
    if not key_name_of(record.rid) or (record.outcome and record.outcome.timeline):
        return record
    after = record.log_ends.get(TEXT.name, 0)
    ends = await _scan(bus, TEXT, record.route, record.rid, after, _Finishes(record))
    timeline = timeline_from_logs(record, ((entry.time, entry.message) for entry in ends), wall_clock())
    if timeline.finished_time is None:
        return record
    outcome = record.outcome or Outcome(kind="aborted", failure=ERASED, finished_time=timeline.finished_time)
    return replace(record, outcome=replace(outcome, timeline=timeline))


async def _archived(bus: Bus, record: RequestRecord, known: Container[int]) -> list[Entry]:
    """The request's messages in the archive, but for those at the known positions of the text log."""
    if (shelved := await find_shelved(bus, record.rid)) is None:
        return []
    found: dict[int, Entry] = {}
    if shelved.entry.verdict is not None and (position := record.verdict_position) not in known:
        found[position] = Entry(position=position, time=record.tokenized_time, message=shelved.entry.verdict)
    async for transcript in transcripts(bus, shelved):
        for position, rows in groupby(transcript.rows, key=lambda row: row.position):
            if position not in known:
                batch = BatchStrOutput()
                for row in rows:
                    head = record.rid + row.sample, record.route, row.attempt, row.offset, row.token_ids
                    batch.append(*head, row.extras, row.reasoning_tokens, row.text, row.reasoning)
                found[position] = Entry(position=position, time=row.time, message=batch)
    return list(found.values())


def _has_holes(entries: list[Entry], sent: list[Entry]) -> bool:
    """Whether a log lacks tokens that reached the gateway, as when a neighbour was erased from it."""
    have = {(row.rid, offset) for row in rows_of(entries) for offset in range(row.offset, row.end)}
    return any(
        (row.rid, offset) not in have for row in rows_of(sent) for offset in range(row.offset, row.end)
    )


def _has_beginning(record: RequestRecord, log: Log, entries: list[Entry]) -> bool:
    """A log's edge may have passed the request's arrival, and yet have taken nothing of it."""
    claims: set[int] = set()
    begun: dict[str, bool] = {}
    for entry in entries:
        message = entry.message
        if isinstance(message, Claim):
            claims.add(entry.position)
        elif isinstance(message, BatchOutput):
            for rid, attempt, offset in zip(message.rids, message.attempts, message.offsets, strict=True):
                begun.setdefault(rid, offset == 0 and (log is not SAMPLED or attempt in claims))
    if not all(begun.get(rid) for rid in record.sample_ids()):
        return False
    return log is SAMPLED or not any(output.gap for output in outputs(entries).values())


async def _scan(bus: Bus, log: Log, key: int | str, request_id: str, after: int, done: Done) -> list[Entry]:
    """Read one request's messages from one subject of a log, and leave everyone else's undecoded.

    The scan stops when `done`, or at what was the subject's last message when it began.
    """
    if (end := await last_position(bus, log, key)) <= after:
        return []
    entries, needle, count = [], request_id.encode(), 0
    cursor, loop = Cursor(bus.link, log, key, after), asyncio.get_running_loop()
    try:
        async with asyncio.timeout(SCAN_TIMEOUT) as limit, aclosing(cursor.deliveries()) as deliveries:
            async for payload, metadata in deliveries:
                position, time, entry = metadata.sequence.stream, metadata.timestamp.timestamp(), None
                if needle in await bus.link.resolve(payload):
                    message = await bus.link.unpack(payload, log.carries)
                    if message is not None and (own := part_about(message, {request_id})) is not None:
                        entries.append(entry := Entry(position=position, time=time, message=own))
                cursor.position = position
                if done(entry, position, time) or position >= end:
                    break
                if (count := count + 1) % YIELD_EVERY == 0:
                    limit.reschedule(loop.time() + SCAN_TIMEOUT)
                    await asyncio.sleep(0)
    except TimeoutError:
        raise BusError(f"the broker stopped sending the {log.name} log") from None
    return entries


def part_about(message: Message, request_ids: Container[str]) -> Message | None:
    """The message without the rows and samples of other requests. None if nothing is left."""
    if isinstance(message, BaseBatchReq):
        rows = [row for row, rid in enumerate(message.rids) if request_id_of(rid) in request_ids]
        return message.select(rows) if rows else None
    if isinstance(message, BaseReq) and request_id_of(message.rid) not in request_ids:
        return None
    if own := [rid for rid in getattr(message, "rids", ()) if request_id_of(rid) in request_ids]:
        return replace(message, rids=own)
    return message if isinstance(message, BaseReq) else None
