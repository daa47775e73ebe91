import json
import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest

from tests.cli.debugging import complete, json_of, refusal_of, tiny_server, tokenbus, under_load
from tests.support.servers import TOKENBUS, environment, frozen, wait_until

STAGES = ["tokenizer", "executor", "output-processor", "detokenizer", "gateway"]
FROZEN, AWAKE = 1.5, 0.25


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    with tiny_server(tmp_path_factory.mktemp("backlog"), "--max-num-seqs", 8) as server:
        assert complete(server).status_code == 200
        yield server


@contextmanager
def slowed(pid):
    """It runs for a seventh of the time, and never stops for long enough to be taken for dead."""
    over = threading.Event()

    def cycle():
        while not over.is_set():
            os.kill(pid, signal.SIGSTOP)
            over.wait(FROZEN)
            os.kill(pid, signal.SIGCONT)
            over.wait(AWAKE)

    thread = threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        over.set()
        thread.join()


def backlog(server, *flags):
    (report,) = json_of("backlog", "--data-dir", server.data_dir, *flags)
    return report


def load_of(report, stage):
    return next(load for load in report["stages"] if load["stage"] == stage)


@pytest.mark.parametrize("stage", STAGES)
def test_a_slowed_stage_is_named_then_and_afterwards(tiny, stage):
    with under_load(tiny, clients=4, max_tokens=32), slowed(tiny.pids()[stage]):
        since = time.time()
        live = backlog(tiny)
        until = time.time()
    past = backlog(tiny, "--since", since, "--until", until)
    for report in (live, past):
        assert report["verdict"]["stage"] == stage, json.dumps(report)
        assert [load["stage"] for load in report["stages"]] == STAGES
    assert load_of(past, stage)["oldest"] > FROZEN / 3


def test_it_counts_what_a_pause_holds_up_and_names_the_pause(tiny):
    command = [*TOKENBUS, "backlog", "--watch", "--json", "--nats-url", tiny.nats_url]
    with (
        subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch,
        ThreadPoolExecutor(3) as pool,
    ):
        reports = map(json.loads, watch.stdout)
        tiny.http.post("/pause_generation", json={"mode": "in_place"}).raise_for_status()
        try:
            began = time.time()
            replies = [pool.submit(complete, tiny, priority=priority) for priority in (0, 0, 5)]
            report = next(one for one in reports if load_of(one, "executor")["depth"] == 3)
        finally:
            tiny.http.post("/continue_generation", json={}).raise_for_status()
        assert report["verdict"]["stage"] == "executor" and "paused" in report["verdict"]["text"]
        executor = load_of(report, "executor")
        depths = {lane["name"]: lane["depth"] for lane in executor["lanes"]}
        assert depths == {"jobs": 2, "priority-jobs": 1, "steps": 0}
        assert 0 <= executor["oldest"] <= report["until"] - began
        assert [reply.result().status_code for reply in replies] == [200] * 3

        calm = next(one for one in reports if one["verdict"]["stage"] is None)
        assert [(load["state"], load["workers"]) for load in calm["stages"]] == [("up", 1)] * 5
        assert tiny.nats_url not in psutil.Process(watch.pid).cmdline()
        watch.send_signal(signal.SIGINT)
        assert (watch.wait(), watch.stderr.read()) == (130, b"")


def test_a_stopped_server_is_judged_from_its_folder(tiny):
    """The last to use the server."""
    with ThreadPoolExecutor(1) as pool:
        with frozen(tiny.pids()["detokenizer"]):
            since = time.time()
            reply = pool.submit(complete, tiny)
            live = wait_until(lambda: load_of(report := backlog(tiny), "detokenizer")["depth"] and report)
        assert reply.result().status_code == 200
    assert live["verdict"]["stage"] == "detokenizer"
    assert sum(lane["depth"] > 0 for lane in load_of(live, "detokenizer")["lanes"]) == 1
    tiny.stop()

    done = tokenbus("backlog", "--data-dir", tiny.data_dir, "--since", since)
    assert "The detokenizer is the bottleneck" in done.stdout and "on partition" in done.stdout
    verdict = {"stage": None, "pool": None, "text": "No worker of this model is running."}
    assert backlog(tiny)["verdict"] == verdict
    assert "not running" in refusal_of("backlog", "--data-dir", tiny.data_dir, "--watch")
