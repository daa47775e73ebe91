"""Servers whose executor has several ranks. When one is killed, all start anew and replies go on."""

import json

import httpx
import psutil
import pytest

from tests.e2e.recovery.network import Network
from tests.support.servers import PLAIN_HTTP, TINY, Server, is_running, model_with, wait_until
from tokenbus.cli.ranks import Node
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.listener import is_loopback
from tokenbus.infra.settings import Settings

SHAPE = TINY | {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 4, "num_key_value_heads": 2}
BODY = {"prompt": "Hello", "max_tokens": 24, "ignore_eos": True, "seed": 1, "stream": True}
NO_COMPILER = {"CC": "no-such-compiler"}
"""Every rank, replica and standby then fails to build the kernels, and only one may say so."""


@pytest.fixture
def flags(tmp_path):
    return *model_with(tmp_path / "model", **SHAPE), "--dtype", "float64", "--max-model-len", "256"


def reply(http, meanwhile=lambda: None):
    pieces = []
    with http.stream("POST", "/v1/completions", json=BODY) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                if len(pieces) == 1:
                    meanwhile()
    return "".join(pieces)


def ranks_under(pid):
    """The first rank of a machine comes before those that it started."""
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if is_running(child) and "executor" in child.cmdline()]


def test_ranks_on_one_machine_listen_on_loopback_and_die_together(flags):
    with Server(*flags, "-tp", 2, "-dp", 2, env=NO_COMPILER) as server:
        assert server.log.count("Install gcc") == 1
        ranks = ranks_under(server.process.pid)
        sockets = [one for rank in ranks for one in rank.net_connections() if one.status == "LISTEN"]
        assert len(ranks) == 4 and sockets and all(is_loopback(one.laddr.ip) for one in sockets)

        assert reply(server.http)
        first, second = ([psutil.Process(pid), *ranks_under(pid)] for pid in server.replicas()["executor"])
        first[1].kill()
        wait_until(lambda: not is_running(first[0]), 10)
        assert all(map(is_running, second))
        second[0].kill()
        wait_until(lambda: not is_running(second[1]), 10)


def test_ranks_have_a_standby_which_goes_on_whichever_of_them_dies(flags):
    def with_title(words):
        return [one for one in server.processes() if is_running(one) and words in " ".join(one.cmdline())]

    with Server(*flags, "-tp", 2, "--standby", env=NO_COMPILER) as server:
        whole = reply(server.http)
        wait_until(lambda: "the standby of the executor is ready" in server.log, 120)
        lost = sorted(with_title("standby"), key=lambda one: len(one.parents()))
        lost[-1].kill()
        wait_until(lambda: not any(map(is_running, lost)))
        for victim in (1, 0):
            wait_until(lambda: len(with_title("standby (warm)")) == 2, 120)
            standbys, ranks = with_title("standby (warm)"), ranks_under(server.process.pid)
            assert reply(server.http, ranks[victim].kill) == reply(server.http) == whole
            assert {*ranks_under(server.process.pid)} >= {*standbys} and not any(map(is_running, ranks))
        assert server.log.count("its standby takes over") == 2
        assert "no standby" not in server.log and "Traceback" not in server.log
        assert server.log.count("Install gcc") == 1

        wait_until(lambda: len(with_title("standby (warm)")) == 2, 120)
        before = server.log
        server.process.terminate()
        assert server.process.wait(30) == 0 and "ERROR" not in server.log.removeprefix(before)


@pytest.mark.parametrize("key", [None, "protects only the gateway"])
def test_ranks_beyond_loopback_need_consent(key):
    with pytest.raises(StartupError, match="--allow-unauthenticated"):
        Node(Settings(tensor_parallel_size=2, nnodes=2, master_addr="10.77.0.1", api_key=key))


def test_four_ranks_on_two_machines_survive_the_loss_of_one(flags, tmp_path):
    with Network() as network:
        nodes = []
        for node in "01":
            network.add(node)
            (home := tmp_path / node).mkdir()
            place = "--nnodes", "2", "--node-rank", node, "--master-addr", network.address("0")
            with (home / "log").open("w") as log:
                words = ["serve", *flags, "-tp", "4", *place, "--allow-unauthenticated"]
                nodes.append(network.start_tokenbus(node, words, home, stdout=log, stderr=log))

        def logs():
            assert all(node.poll() is None for node in nodes), [path.read_text() for path in paths]
            return [path.read_text() for path in paths]

        paths = [tmp_path / node / "log" for node in "01"]
        wait_until(lambda: all("Ready" in log for log in logs()), 240)
        ranks = [rank for node in nodes for rank in ranks_under(node.pid)]
        assert len(ranks) == 4
        with httpx.Client(base_url="http://127.0.0.1:8000", timeout=120, **PLAIN_HTTP) as http:
            whole = network.call("0", lambda: reply(http))
            assert network.call("0", lambda: reply(http, ranks[3].kill)) == whole
        assert not any(map(is_running, ranks))
        assert "ready again" in logs()[0]  # so the kill came before the reply's end
        assert not any("Traceback" in log for log in logs())
