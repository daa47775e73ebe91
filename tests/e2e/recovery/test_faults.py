"""Signals to the processes of one server, which has two replicas of each stage."""

import psutil
import pytest

from benchmarks.chaos.faults import KINDS, STAGES, TWO_OF_EACH, toy_server, wait_for_replicas
from benchmarks.chaos.storm import report, storm
from tests.e2e.recovery.harness import check_undisturbed_by, midstream
from tests.support.servers import eventually, is_running

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    log = tmp_path_factory.mktemp("recovery") / "log"
    with toy_server(*TWO_OF_EACH, "--resume-grace", 20, log=log) as server:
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


async def test_a_kill_and_a_freeze_of_every_kind_change_no_reply(server):
    outcome = await storm(server, requests=72, concurrency=24, faults=12, seed=0)
    assert outcome.passed, report(outcome)
    assert {(fault.kind, fault.signal) for fault in outcome.faults if fault.streams} == {
        (kind, signal) for kind in KINDS for signal in ("SIGKILL", "SIGSTOP")
    }
    for proof in ("resumes", "samples taken over midway", "partitions moved"):
        assert outcome.evidence[proof] > 0, report(outcome)
