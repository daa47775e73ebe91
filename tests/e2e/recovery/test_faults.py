"""Signals to the processes of one server, which has two replicas of each stage."""

import asyncio
from contextlib import ExitStack

import psutil
import pytest

from benchmarks.chaos.client import Client, difference
from benchmarks.chaos.faults import DISK, KINDS, STAGES, TWO_OF_EACH, toy_server, wait_for_replicas
from benchmarks.chaos.storm import report, storm
from benchmarks.chaos.workload import steady
from tests.e2e.recovery.harness import check_undisturbed_by, midstream
from tests.e2e.storage.harness import command
from tests.support.servers import eventually, frozen, is_running
from tests.support.small_disk import small_disk_if_allowed
from tokenbus.infra.bus.subqueues import LEASE

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def disk():
    with small_disk_if_allowed() as disk:
        yield disk


@pytest.fixture(scope="module")
def started(tmp_path_factory, disk):
    log = tmp_path_factory.mktemp("recovery") / "log"
    with toy_server(*TWO_OF_EACH, "--resume-grace", 20, log=log, disk=disk) as server:
        yield server


@pytest.fixture
def server(started):
    wait_for_replicas(started)
    yield started
    print(started.log)


async def test_a_rolling_restart_drops_nothing(server):
    async def roll(client):
        for pids in zip(*(server.replicas()[stage] for stage in STAGES), strict=True):
            await midstream(client)
            leaving, back = [psutil.Process(pid) for pid in pids], server.log.count("is ready again")
            for process in leaving:
                process.terminate()
            await eventually(lambda: not any(map(is_running, leaving)), 120)  # noqa: B023
            await eventually(lambda: server.log.count("is ready again") == back + len(STAGES), 120)  # noqa: B023

    counts = await check_undisturbed_by(roll, server.url)
    assert counts["refused"] == 0
    assert server.log.count("exited with code 0") == 2 * len(STAGES)


async def test_plain_streams_outlive_everything_behind_the_gateway(server):
    async def kill_all(_):
        replicas = server.replicas()
        for pid in (pid for kind in KINDS if kind != "gateway" for pid in replicas[kind]):
            psutil.Process(pid).kill()

    await check_undisturbed_by(kill_all, server.url)


async def test_a_full_disk_is_a_pause_that_health_and_the_log_name(server, disk):
    if disk is None:
        pytest.skip("mount namespaces are not allowed")
    requests = [steady(200, seed) for seed in range(4)]
    async with Client(server.url) as client:
        calm = await client.fetch_all(requests, len(requests))
        streams = asyncio.create_task(client.fetch_all(requests, len(requests)))
        await eventually(lambda: len(client.midstream) == len(requests))
        with ExitStack() as filled:
            with frozen(*server.replicas()["executor"]):  # or the streams might end while the disk fills
                filled.enter_context(disk.full())
            await eventually(lambda: server.http.get("/health").json().get("problems") == {"disk": "full"})
            assert "disk is full" in server.http.get("/health_generate").text
            assert f"the disk of {server.data_dir} is full" in server.log
            purging = await asyncio.to_thread(command, server, "purge", "--yes")
            assert "is full, so its server has paused the broker" in purging.stderr
            await asyncio.sleep(LEASE + 2)
            assert len(client.midstream) == len(requests)
        replies = await streams + await client.fetch_all(requests, len(requests))
    for reply, wanted in zip(replies, calm * 2, strict=True):
        assert not (reply.error or reply.cuts or difference(reply.content, wanted.content))
    await eventually(lambda: server.http.get("/health").is_success)


async def test_a_kill_and_a_freeze_of_every_kind_change_no_reply(server, disk):
    outcome = await storm(server, requests=72, concurrency=24, faults=12, seed=0, disk=disk)
    assert outcome.passed, report(outcome)
    assert {(fault.kind, fault.signal) for fault in outcome.faults if fault.streams} == {
        (kind, signal) for kind in KINDS for signal in ("SIGKILL", "SIGSTOP")
    } | ({(DISK, "ENOSPC")} if disk else set())
    for proof in ("resumes", "samples taken over midway", "partitions moved"):
        assert outcome.evidence[proof] > 0, report(outcome)
