"""Timelines on a server whose clocks disagree, against what its client and its broker saw."""

import asyncio
import os
import signal
import time
from contextlib import aclosing, asynccontextmanager
from itertools import pairwise

import httpx
import pytest

from tests.gateway.calls import COMPLETIONS, completion, wait_until_idle
from tests.gateway.observability.lines import SKEWS, STAGES
from tests.gateway.stand import arriving
from tests.support.servers import eventually, freeze, own_bus, thaw
from tokenbus.infra.bus import JOBS, REQUESTS, SAMPLED, TEXT, TOKENS
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.diagnostics.history import gather
from tokenbus.schemas.ids import REQUEST_ID_LENGTH

pytestmark = pytest.mark.anyio

HOLD = 0.25
SLACK = 0.2
"""For placing a wrong clock, on a machine that may be busy."""


@pytest.fixture
async def bus(skewed, anyio_backend):
    async with own_bus(skewed.nats_url, model="tiny") as connection:
        yield connection


@pytest.fixture
async def http(skewed, anyio_backend):
    async with httpx.AsyncClient(base_url=skewed.url, timeout=120, trust_env=False) as client:
        yield client
    wait_until_idle(skewed)


@asynccontextmanager
async def streaming(http, **fields):
    """Yields the response's id, once it has a token, and the rest of its events."""
    async with (
        http.stream("POST", COMPLETIONS, json=completion(stream=True, **fields)) as response,
        aclosing(arriving(response)) as events,
    ):
        yield (await anext(events))[1]["id"], events


async def record_of(bus, response_id):
    return await eventually(lambda: find_record(bus, response_id[-REQUEST_ID_LENGTH:]))


async def ended(bus, response_id):
    """Its stored timeline, whose slices must follow each other from its arrival to its finish."""

    async def outcome():
        return (await record_of(bus, response_id)).outcome

    timeline = (await eventually(outcome)).timeline
    edges = [timeline.received_time, *(one.end for one in timeline.slices)]
    assert [(one.start, one.end) for one in timeline.slices] == list(pairwise(edges))
    assert edges == sorted(edges) and edges[-1] == timeline.finished_time
    return timeline


async def test_time_that_a_stage_holds_a_request_is_put_down_to_it(skewed, bus, http):
    pids = skewed.replicas()
    # A stage, what the request's arrival there adds to its input, and the slice for its wait.
    holds = [
        ("tokenizer", REQUESTS, 1, "tokenize"),
        ("executor", JOBS, 1, "dispatch"),
        ("output-processor", SAMPLED, 2, "output_processing"),
        ("detokenizer", TOKENS, 1, "detokenize"),
        ("gateway", TEXT, 2, "send"),
    ]
    ends = {log: await bus.end_of(log) for _, log, _, _ in holds}

    async def has_grown(log, count):
        return await bus.end_of(log) >= ends[log] + count

    freeze(*(pid for stage, *_ in holds[:-1] for pid in pids[stage]))
    try:
        began = time.time()
        call = asyncio.create_task(http.post(COMPLETIONS, json=completion(max_tokens=1)))
        for stage, log, count, _ in holds:
            await eventually(lambda: has_grown(log, count))  # noqa: B023
            await asyncio.sleep(HOLD + SLACK)
            if stage == "detokenizer":
                freeze(*pids["gateway"])
            thaw(*pids[stage])
    finally:
        thaw(*(pid for stage, *_ in holds for pid in pids[stage]))
    reply, done = (await call).json(), time.time()

    assert reply["created"] > done + SKEWS["gateway"] / 2, "the gateway's clock is not skewed"
    timeline = await ended(bus, reply["id"])
    seconds = timeline.durations()
    assert list(seconds) == STAGES
    assert all(seconds[name] > HOLD for *_, name in holds), seconds
    assert began - SLACK < timeline.received_time < timeline.finished_time < done + SLACK
    assert timeline.queue_time == seconds["dispatch"] + seconds["queue"]
    assert timeline.first_token_time <= timeline.response_sent_to_client_time <= timeline.finished_time
    assert timeline.time_to_first_token > len(holds) * HOLD

    line = await skewed.lines.next(id=reply["id"])
    assert line["stages"] == pytest.approx(seconds, abs=1e-5)
    for name in ("queue_time", "time_to_first_token", "response_sent_to_client_time", "finished_time"):
        assert line[name] == pytest.approx(getattr(timeline, name), abs=1e-5, rel=0)


async def test_a_wait_for_a_slot_is_queue_time(skewed, bus, http):
    async with streaming(http, max_tokens=8000), streaming(http, max_tokens=8000):
        call = asyncio.create_task(http.post(COMPLETIONS, json=completion(max_tokens=2)))
        await eventually(lambda: skewed.metrics(stage="executor", table="jobs")["table_size"] == 3)
        await asyncio.sleep(HOLD + SLACK)
    seconds = (await ended(bus, (await call).json()["id"])).durations()
    assert seconds["queue"] > HOLD and seconds["prefill"] < seconds["queue"]


async def test_a_timeline_spans_a_failover_and_can_be_read_while_it_runs(skewed, bus, http):
    async with streaming(http, max_tokens=8000) as (name, events):
        history = await gather(bus, await record_of(bus, name))
        running = history.timeline(time.time() + SKEWS["gateway"])
        assert ([*running.durations()], running.finished_time) == (STAGES[:5], None)
        assert running.slices[-1].end == pytest.approx(time.time(), abs=SLACK, rel=0)
        os.kill(skewed.pids()["executor"], signal.SIGKILL)
        killed = time.time()
        await eventually(lambda: "is ready again" in skewed.log, 120)
        back = time.time()
        await eventually(
            lambda: skewed.metrics()["num_requests_running"] and skewed.metrics()["workers_ready"] == 6
        )
        await http.delete(f"/v1/streams/{name}")
        assert [data async for _, data in events][-1] == "[DONE]"

    timeline = await ended(bus, name)
    assert [*timeline.durations()] == STAGES
    assert timeline.slices[:4] == running.slices[:4]
    assert timeline.slices[4].start < killed < back < timeline.slices[4].end
    assert timeline.response_sent_to_client_time < killed + SLACK
