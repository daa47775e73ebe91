"""A whole server on a cluster of three nodes."""

from contextlib import ExitStack
from statistics import mode

import pytest

from benchmarks.chaos.faults import leftovers, toy_server
from tests.e2e.recovery.harness import check_undisturbed_by, midstream
from tests.support.servers import Broker, own_bus
from tokenbus.infra.bus import JOBS, SAMPLED, TEXT, TOKENS
from tokenbus.infra.process.broker import free_port

NODE = 'server_name: n{0}\ncluster {{ name: test, listen: "127.0.0.1:{0}", routes: [{1}] }}'


@pytest.mark.anyio
async def test_killing_the_streams_leader_loses_nothing(tmp_path):
    ports = [free_port() for _ in range(3)]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    with ExitStack() as stack:
        nodes = {f"n{port}": stack.enter_context(Broker(NODE.format(port, routes))) for port in ports}
        url = ",".join(node.url for node in nodes.values())
        server = stack.enter_context(
            toy_server("--nats-url", url, "--nats-replicas", 3, log=tmp_path / "log")
        )

        async def kill_leader(client):
            async with own_bus(url, model=server.model) as bus:
                names = map(bus.streams.stream, (SAMPLED, TOKENS, TEXT, JOBS))
                leaders = [(await bus.link.js.stream_info(name)).cluster.leader for name in names]
            await midstream(client)
            nodes[mode(leaders)].kill()

        await check_undisturbed_by(kill_leader, server.url)
        assert leftovers(server, 60) == {}
