"""Workers that share nothing but a network: each has its own namespace, home and copy of the model."""

import asyncio

import httpx
import uvloop

from benchmarks.chaos.faults import STAGES
from benchmarks.chaos.workload import model_flags
from tests.e2e.recovery.harness import check_undisturbed_by, served_again
from tests.e2e.recovery.network import HUB, Network
from tests.support.servers import PLAIN_HTTP, listens, wait_until
from tokenbus.infra.bus.subqueues import LEASE
from tokenbus.infra.process.broker import find_nats_server

HOSTS = {stage: stage for stage in STAGES} | {
    "executor-2": "executor",
    "output-processor-2": "output-processor",
}
PARTITIONS = [("executor", "output-processor"), ("gateway", "tokenizer", "detokenizer", "executor-2")]
"""First those that others can stand in for, so that they come back to work that has moved on."""


def test_stages_in_separate_namespaces_serve_through_partitions(tmp_path):
    with Network() as network:
        (tmp_path / "conf").write_text('jetstream { store_dir: ".", max_file_store: 1024GB }')
        network.start(HUB, [find_nats_server(), "-c", "conf", "-l", "log"], cwd=tmp_path)
        network.call(HUB, lambda: wait_until(lambda: listens(4222, network.address(HUB))))
        workers = {host: start_worker(network, host, tmp_path / host) for host in HOSTS}
        for host, worker in workers.items():
            wait_until(lambda: is_ready(worker, tmp_path / host), 240)  # noqa: B023
        url = f"http://{network.address('gateway')}:8000"
        network.call(HUB, lambda: wait_until(lambda: httpx.get(f"{url}/health", **PLAIN_HTTP).is_success))

        async def partition(client):
            for hosts in PARTITIONS:
                for host in hosts:
                    network.cut(host)
                await asyncio.sleep(LEASE + 1.5)
                for host in hosts:
                    network.heal(host)
                await served_again(client)

        # The clients are beside the gateway, so they keep their connections when it loses the bus.
        network.call("gateway", lambda: uvloop.run(check_undisturbed_by(partition, url)))
        assert [host for host, worker in workers.items() if worker.poll() is not None] == []


def start_worker(network, host, home):
    network.add(host)
    flags = [*model_flags(home / "model"), "--nats-url", f"nats://{network.address(HUB)}:4222"]
    flags.append("--allow-unauthenticated")
    words = ["stage", HOSTS[host], *flags, "--host", network.address(host)]
    with (home / "log").open("wb") as log:
        return network.start_tokenbus(host, words, home, stdout=log, stderr=log)


def is_ready(worker, home):
    log = (home / "log").read_text()
    assert worker.poll() is None, log
    return "is ready" in log
