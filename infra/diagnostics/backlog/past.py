"""Measures the backlog of a past window, from the times at which the broker stored the logs' messages.

A window with too many messages is sampled, in stretches that are evenly spaced. Each is read with a
margin on both sides, for the work that waited across its edges. Margins are counted in messages, since
a stage that is stuck makes the logs quiet for as long as it is stuck.
"""

import math
from collections import defaultdict
from contextlib import aclosing
from statistics import median

from tokenbus.infra.bus import REQUESTS, SAMPLED, TEXT, TOKENS, Bus
from tokenbus.infra.bus.reads import fail_fast, first_after, position_at, read_up_to, stream_info
from tokenbus.infra.bus.state import read_pause
from tokenbus.infra.bus.streams import RECORDS, Log
from tokenbus.infra.diagnostics.backlog.report import (
    FLOW,
    UNITS,
    Lane,
    LaneId,
    Report,
    State,
    find_bottleneck,
    stage_load,
)
from tokenbus.infra.diagnostics.backlog.traffic import (
    TOKENIZER,
    Span,
    Traffic,
    Wait,
    WaitStats,
    busy_time,
    wait_stats,
)

OUTPUTS = (SAMPLED, TOKENS, TEXT)
BUDGET = 20_000
"""Messages of one log that a window may have and be read whole."""
STRETCHES = 10
MARGIN = 500
RECORDS_MARGIN = 2000
"""Jobs can wait for far longer than the other margins reach."""
SETTLE = 0.25
"""Seconds by which a row may follow its sample's finish."""


async def look_back(bus: Bus, since: float, until: float, budget: int = BUDGET) -> Report:
    """The window is cut to what the logs still hold. Raises BusError if the broker is away."""
    edge = await _edge(bus)
    window = Span(min(max(since, edge), until), until)
    stats: defaultdict[LaneId, list[WaitStats]] = defaultdict(list)
    read = busy = tokens = 0.0
    for span in await _stretches(bus, window, budget):
        traffic = await _read(bus, span, edge)
        lanes = traffic.waits()
        if (untokenized := await first_after(bus, REQUESTS, 0)) is not None:
            lanes[TOKENIZER].append(Wait(untokenized.time))
        for lane, waits in lanes.items():
            stats[lane].append(wait_stats(waits, span))
        read += span.end - span.start
        busy += busy_time((wait for waits in lanes.values() for wait in waits), span)
        tokens += sum(count for time, count in traffic.tokens if span.start <= time < span.end)

    pause = await fail_fast(bus, lambda: read_pause(bus))
    stages = []
    for stage in FLOW:
        state: State = "paused" if stage == "executor" and pause and pause.time <= since else "unknown"
        own = [_lane(lane, parts, read, busy) for lane, parts in stats.items() if lane.stage == stage]
        if stage == "gateway":  # those that came and went within the margins
            own = [lane for lane in own if lane.depth or lane.rate]
        stages.append(stage_load(stage, state, None, "requests" if stage == "gateway" else UNITS[stage], own))
    speed = tokens / read if read else 0.0
    return Report(
        model=bus.streams.model,
        since=window.start,
        until=window.end,
        coverage=min(read / (window.end - window.start), 1.0) if read else 1.0,
        tokens_per_second=speed,
        verdict=find_bottleneck(stages, speed),
        stages=stages,
    )


def _lane(lane: LaneId, parts: list[WaitStats], read: float, busy: float) -> Lane:
    """Lag is averaged over the time with work in the pipeline, so idle hours do not hide a slow minute."""
    lag = sum(part.area for part in parts) / busy if busy else 0.0
    if lane.stage == "gateway":  # only two messages of a request are dated, and they speak for the rest
        lag = max(lag, median([part.usual for part in parts if part.depth] or [0.0]))
    return Lane(
        name=lane.name,
        depth=max(part.depth for part in parts),
        oldest=max(part.longest for part in parts),
        rate=sum(part.done for part in parts) / read if read else 0.0,
        lag=lag,
    )


async def _edge(bus: Bus) -> float:
    """The time since which no log has discarded anything. Before that, an input's output may be missing."""
    firsts = [await first_after(bus, log, 0) for log in OUTPUTS]
    return max((first.time for first in firsts if first and first.position > 1), default=-math.inf)


async def _stretches(bus: Bus, window: Span, budget: int) -> list[Span]:
    if await _reach(bus, window.start, budget) >= window.end:
        return [window]
    width = (window.end - window.start) / STRETCHES
    starts = [window.start + index * width for index in range(STRETCHES)]
    return [Span(one, min(one + width, await _reach(bus, one, budget // STRETCHES))) for one in starts]


async def _reach(bus: Bus, moment: float, messages: int) -> float:
    """How far from a time, forward or backward, no log has more than that many messages."""
    times = []
    for log in OUTPUTS:
        position = await position_at(bus, log, moment) + messages
        if position + 1 >= max((await stream_info(bus, log)).state.first_seq, 1) and (
            found := await first_after(bus, log, position)
        ):
            times.append(found.time)
    return min(times, default=math.inf) if messages >= 0 else max(times, default=-math.inf)


async def _read(bus: Bus, span: Span, edge: float) -> Traffic:
    begin = max(await _reach(bus, span.start, -MARGIN), edge)
    horizon = await _reach(bus, span.end, MARGIN)
    traffic = Traffic(begin, bus.streams.partitions)

    async def feed(log: Log, after: int) -> None:
        async with aclosing(read_up_to(bus, log, after, await position_at(bus, log, horizon))) as messages:
            async for stored in messages:
                if (message := await bus.link.unpack(stored.payload, log.carries)) is not None:
                    traffic.add(log, stored.time, message)

    for log in OUTPUTS:
        await feed(log, await position_at(bus, log, begin - SETTLE))
    await feed(RECORDS, max(await position_at(bus, RECORDS, begin) - RECORDS_MARGIN, 0))
    return traffic
