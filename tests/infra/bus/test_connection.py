"""Brokers of one's own: credentials, TLS, broken networks, clusters and retention."""

import asyncio
import signal
import subprocess
from contextlib import ExitStack, asynccontextmanager, suppress

import pytest

from tests.infra.bus.test_client import verdict
from tests.support.messages import ROUTE
from tests.support.servers import Broker, eventually, own_bus, running, take
from tokenbus.infra.bus import TEXT, connection, cursor
from tokenbus.infra.bus.snapshots import Snapshot, Snapshots
from tokenbus.infra.errors import StartupError
from tokenbus.infra.process.broker import free_port
from tokenbus.infra.process.lifecycle import REPLACEMENT

pytestmark = pytest.mark.anyio


async def round_trip(url, **settings):
    async with own_bus(url, **settings) as bus:
        replies = aiter(await bus.follow(TEXT, ROUTE))
        await bus.send(verdict("hello"))
        [(_, message)] = await take(replies, 1)
        return message.rid == "hello"


@pytest.mark.parametrize(
    ("config", "secret"),
    [('user: me, password: "p@ss,word"', "me:p%40ss%2Cword"), ("token: s3cret", "s3cret")],
)
async def test_credentials_go_in_the_url_and_a_dead_url_is_passed_over(config, secret):
    with Broker(f"authorization {{ {config} }}") as broker:
        address = f"127.0.0.1:{broker.port}"
        assert await round_trip(f"nats://{secret}@127.0.0.1:{free_port()},nats://{secret}@{address}")
        with pytest.raises(StartupError, match="refused the credentials") as refusal:
            await round_trip(f"nats://{secret}wrong@{address}")
        assert "wrong" not in str(refusal.value)


async def test_a_replacement_waits_for_the_broker_but_not_for_its_credentials(monkeypatch, caplog):
    monkeypatch.setenv(REPLACEMENT, "1")
    with Broker("authorization { token: s3cret }") as broker:
        with pytest.raises(StartupError, match="refused the credentials"):
            await round_trip(broker.url)
        broker.kill()
        trip = asyncio.create_task(round_trip(broker.url.replace("//", "//s3cret@")))
        await eventually(lambda: "waiting for the broker" in caplog.text)
        await asyncio.to_thread(broker.start)
        assert await asyncio.wait_for(trip, 30)


def certify(folder, name, authority=None):
    command = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN={name}"
    command += f" -keyout {name}.key -out {name}.pem"
    if authority:
        command += f" -CA {authority}.pem -CAkey {authority}.key -addext subjectAltName=IP:127.0.0.1"
        command += " -addext basicConstraints=CA:FALSE"
    else:
        command += " -addext keyUsage=keyCertSign"
    subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem", folder / f"{name}.key"


async def test_tls_checks_both_ends_and_reconnects(tmp_path, broker):
    (ca, _), (other_ca, _) = certify(tmp_path, "ca"), certify(tmp_path, "other")
    (server_cert, server_key), (cert, key) = certify(tmp_path, "server", "ca"), certify(tmp_path, "me", "ca")
    good = {"nats_ca": ca, "nats_cert": cert, "nats_key": key}
    config = f'tls {{ cert_file: "{server_cert}", key_file: "{server_key}", ca_file: "{ca}", verify: true }}'
    with Broker(config) as secure:
        for url, settings, problem in [
            (secure.url, good | {"nats_ca": other_ca}, "not trusted"),
            (secure.url, {"nats_ca": ca}, "wants a client certificate"),
            (secure.url, good | {"nats_key": server_key}, "--nats-key must be"),
            (secure.url, {"nats_ca": tmp_path / "absent"}, "--nats-ca must be"),
            (secure.url, {"nats_creds": ca}, r"must be a \.creds file"),
            (broker, good, "does not offer TLS"),
        ]:
            with pytest.raises(StartupError, match=problem):
                await round_trip(url, **settings)
        async with own_bus(secure.url, **good) as bus:
            assert await bus.send(verdict("before")) == 1
            secure.kill()
            await asyncio.to_thread(secure.start)
            assert await asyncio.wait_for(bus.send(verdict("after")), 30) == 2


async def test_a_connection_outlasts_a_password_that_is_withdrawn_for_a_while():
    with Broker("authorization { user: me, password: first }") as broker:
        async with own_bus(f"nats://me:first@127.0.0.1:{broker.port}") as bus:
            conf = broker.folder / "conf"
            for old, new in (("first", "second"), ("second", "first")):
                conf.write_text(conf.read_text().replace(old, new))
                broker.process.send_signal(signal.SIGHUP)
                await eventually(lambda new=new: bus.connected == (new == "first"))
            assert await bus.send(verdict("again")) == 1


@asynccontextmanager
async def network(port):
    """A way to the broker. The function that it gives silences all present connections for good."""
    ends = []

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def accept(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        ends.extend([writer.transport, far_writer.transport])
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    yield (
        f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}",
        lambda: [end.pause_reading() for end in ends],
    )
    server.close()
    for end in ends:
        end.abort()


async def test_a_connection_that_falls_silent_with_data_unsent_is_replaced(monkeypatch):
    monkeypatch.setattr(connection, "PING_INTERVAL", 0.2)
    with Broker() as broker:
        async with network(broker.port) as (url, cut), own_bus(url) as bus:
            cut()
            sends = [bus.send(verdict(n, "x" * 900_000, route=f"r{n}")) for n in range(20)]
            assert sorted(await asyncio.wait_for(asyncio.gather(*sends), 30)) == list(range(1, 21))


async def test_nothing_is_lost_to_a_socket_that_has_closed_unnoticed(bus):
    nc = bus.link.nc
    nc._reading_task.cancel()  # It would notice a moment later.
    nc._transport._io_writer.transport.abort()
    await nc._transport.wait_closed()
    sends = [bus.send(verdict(n, route=f"r{n}")) for n in range(3)]
    assert sorted(await asyncio.wait_for(asyncio.gather(*sends), 30)) == [1, 2, 3]


async def test_a_cluster_loses_nothing_with_the_leader_of_a_stream():
    ports = [free_port() for _ in range(3)]
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    with ExitStack() as stack:
        config = 'server_name: n{0}\ncluster {{ name: c, listen: "127.0.0.1:{0}", routes: [{1}] }}'
        nodes = {f"n{port}": stack.enter_context(Broker(config.format(port, routes))) for port in ports}
        async with own_bus(",".join(node.url for node in nodes.values()), nats_replicas=3) as bus:
            infos = [await bus.link.js.stream_info(one.name) for one in bus.streams.stream_configs()]
            assert {info.config.num_replicas for info in infos} == {3}
            snapshots = Snapshots(bus.link, "detokenizer", 0)
            await snapshots.save(Snapshot(1, b"state"))
            replies = await bus.follow(TEXT, ROUTE)
            messages = aiter(replies)
            for number in range(600):
                bus.post(verdict(number))
            read = await take(messages, 100)
            nodes[(await bus.link.js.stream_info(bus.streams.stream(TEXT))).cluster.leader].kill()
            async with asyncio.timeout(60):
                read += [await anext(messages) for _ in range(500)]
                assert await snapshots.load() == Snapshot(1, b"state")
            assert [message.rid for _, message in read] == [str(number) for number in range(600)]
            assert not replies.truncated


async def test_replicas_without_a_cluster_are_refused(broker):
    with pytest.raises(StartupError, match="--nats-replicas"):
        await round_trip(broker, nats_replicas=3)


async def test_retention_is_shared_among_the_streams_and_kept_until_it_is_given_again():
    async def limits(**settings):
        async with own_bus(broker.url, model="m", **settings) as bus:
            configs = [info.config for info in await bus.link.js.streams_info()]
            return sum(one.max_bytes for one in configs), {one.max_age for one in configs if one.max_age}

    with Broker() as broker:
        default_size, _ = await limits()
        size, ages = await limits(retention_bytes=2**28, retention_seconds=30)
        assert (2**26 < size < 2**28, ages) == (True, {30})
        assert await limits() == (size, ages)
        assert (await limits(retention_bytes=15 * 2**30))[0] == pytest.approx(default_size, rel=0.02)


async def test_a_reader_that_the_logs_edge_overtakes_is_told(bus):
    for number in range(200):
        await bus.send(verdict(number, "x" * 100_000))
    replies = await bus.follow(TEXT, ROUTE, after=0)
    messages = aiter(replies)
    await take(messages, 1)
    await bus.link.js.purge_stream(bus.streams.stream(TEXT), keep=cursor.FAR_BEHIND + 5)
    replies._bounds_time -= 1
    while replies.position < 200:
        await take(messages, 1)
    assert replies.truncated


async def test_consumers_go_when_their_readers_do(bus):
    async def count():
        return (await bus.link.js.stream_info(bus.streams.stream(TEXT))).state.consumer_count

    async def none_left():
        return await count() == 0

    async with running(anext(aiter(await bus.follow(TEXT, ROUTE)))):
        assert await eventually(count) == 1
    await eventually(none_left)
