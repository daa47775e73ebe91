"""The real output stages on a real broker, with a scripted executor."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import msgspec
import pytest

from tests.stages.decoding.harness import EOS, smollm
from tests.support.messages import CARD, ROUTE, job, new_rid, rows
from tests.support.servers import APPLE, eventually, running, take
from tokenbus.infra.bus import CONTROL, PARTITIONS, SAMPLED, TEXT, TOKENS, Bus, membership
from tokenbus.infra.bus.exits import announce_exits
from tokenbus.infra.bus.reads import last_position, message_at
from tokenbus.infra.bus.snapshots import INPUTS, Snapshot, Snapshots, wait_until_handled
from tokenbus.infra.bus.streams import SNAPSHOTS
from tokenbus.infra.process.lifecycle import Holdings
from tokenbus.infra.runtime import leases, partition
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.runtime.leases import LEASE, Leases
from tokenbus.infra.runtime.output_stage import OutputStageRunner
from tokenbus.infra.runtime.partition import Partition
from tokenbus.infra.settings import Settings
from tokenbus.schemas.control import Claim, EndThinkingReq, StopReq, output_spec
from tokenbus.schemas.ids import partition_of
from tokenbus.schemas.outputs import BatchSampledOutput, BatchTokenIDOutput
from tokenbus.schemas.params import StopParams
from tokenbus.schemas.status import OUTPUT_STAGES, WorkerStatus
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.output_processor.stage import OutputProcessor

pytestmark = pytest.mark.anyio

MODEL = msgspec.structs.replace(CARD, vocab_size=49152, max_model_len=100_000)
LOGIC = {"output-processor": OutputProcessor, "detokenizer": Detokenizer}


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(partition, "SNAPSHOT_INTERVAL", 0.05)


class Traffic:
    """Samples of apples in every partition, and what a gateway would make of their rows."""

    def __init__(self, bus):
        self.bus, self.attempts, self.sent = bus, {}, 0
        self.texts, self.offsets, self.finishes = defaultdict(str), defaultdict(int), {}

    async def claim(self):
        while len({partition_of(rid, PARTITIONS) for rid in self.attempts}) < PARTITIONS:
            one = msgspec.structs.replace(job(), stop=StopParams(max_tokens=50_000, eos_token_ids=[EOS]))
            spec = output_spec(one, MODEL)
            claim = Claim(rid=one.rid, route=ROUTE, rids=[one.rid], executor="test", spec=spec)
            self.attempts[one.rid] = await self.bus.send(claim)

    async def step(self, token=APPLE):
        batch = rows(self.attempts, self.sent, [token])
        self.sent += 1
        await self.bus.send(msgspec.structs.replace(batch, attempts=list(self.attempts.values())))

    async def flow(self, stop):
        while not stop.is_set():
            await self.step()
            await asyncio.sleep(0.01)

    async def read(self):
        async for _, batch in await self.bus.follow(TEXT, ROUTE, after=0):
            columns = (batch.rids, batch.offsets, batch.token_ids, batch.texts, batch.extras)
            for rid, offset, tokens, text, extras in zip(*columns, strict=True):
                assert offset <= self.offsets[rid]
                if offset == self.offsets[rid]:
                    self.offsets[rid] += len(tokens)
                    self.texts[rid] += text
                if extras and extras.finish:
                    self.finishes.setdefault(rid, extras.finish)

    def delivered(self):
        return all(self.offsets[rid] == self.sent for rid in self.attempts)

    async def finish_intact(self):
        await self.step(EOS)
        await eventually(lambda: len(self.finishes) == len(self.attempts))
        assert {finish.reason for finish in self.finishes.values()} == {"stop"}
        assert set(self.texts.values()) == {" apple" * (self.sent - 1)}


@pytest.fixture
async def traffic(bus):
    traffic = Traffic(bus)
    await traffic.claim()
    async with running(traffic.read()):
        yield traffic


@pytest.fixture
def worker(bus, broker):
    @asynccontextmanager
    async def worker(stage):
        """Leaving the block is a crash."""
        own = await Bus.connect(Settings(nats_url=broker, model=bus.streams.model), stage)
        started = OutputStageRunner(own, stage, MODEL, lambda: LOGIC[stage](smollm(), MODEL))
        async with running(started.run(lambda: None)):
            yield started, own
        await own.close()

    return worker


async def test_a_full_detokenizer_refuses_some_samples_and_serves_the_rest(bus, worker, monkeypatch):
    tables = []

    def with_one_place(vocab, card):
        tables.append(Detokenizer(vocab, card, capacity=1))
        return tables[-1]

    monkeypatch.setitem(LOGIC, "detokenizer", with_one_place)
    first, second = Traffic(bus), Traffic(bus)
    async with worker("output-processor"), worker("detokenizer"), running(first.read()):
        await first.claim()
        await second.claim()
        for traffic, token in [
            (first, APPLE),
            (second, APPLE + 1),
            (first, APPLE),
            (second, EOS),
            (first, EOS),
        ]:
            await traffic.step(token)
        await eventually(lambda: len(first.finishes) == len(first.attempts) + len(second.attempts))
        assert sum(map(len, tables)) == 0
    ends = [(first.texts[rid], end.failure and end.failure.code) for rid, end in first.finishes.items()]
    assert set(ends) == {(" apple" * 2, None), ("", "overloaded")}
    assert ends.count((" apple" * 2, None)) == PARTITIONS


def shares(heard, stage):
    return sorted(sorted(one.partitions) for one in heard.workers() if one.stage == stage and one.ready)


async def snapshotted(bus, stage):
    """Whether the stage's snapshots are at the end of its input, whose last step had a row for each."""
    snapshots = [await Snapshots(bus.link, stage, number).load() for number in range(PARTITIONS)]
    end = await bus.end_of(partition.INPUTS[stage])
    return all(snapshots) and sum(one.position > end - PARTITIONS for one in snapshots) == PARTITIONS


async def test_partitions_move_as_workers_join_drain_and_crash_under_load(bus, traffic, worker):
    heard, stop = await bus.membership(), asyncio.Event()

    def dealt(*expected):
        return eventually(lambda: all(shares(heard, stage) == list(expected) for stage in OUTPUT_STAGES))

    async def pair(stack):
        return [(await stack.enter_async_context(worker(stage)))[0] for stage in OUTPUT_STAGES]

    flow = asyncio.create_task(traffic.flow(stop))
    async with AsyncExitStack() as lasting:
        first = await pair(lasting)
        await dealt([0, 1, 2, 3])
        await pair(lasting)
        async with AsyncExitStack() as crashing:
            await pair(crashing)
            await dealt([0, 3], [1], [2])
            for stage in first:
                stage.drain()
            await dealt([0, 2], [1, 3])
        await dealt([0, 1, 2, 3])
        stop.set()
        await flow
        await traffic.finish_intact()


async def test_a_duty_that_is_slow_to_end_holds_up_no_partition(bus, traffic, worker):
    may_end = asyncio.Event()

    async def stubborn():
        while not may_end.is_set():
            with suppress(asyncio.CancelledError):
                await may_end.wait()

    async with worker("output-processor"), worker("detokenizer") as (leaving, _), AsyncExitStack() as later:
        later.callback(may_end.set)
        leaving.sole_duties.append(stubborn)
        await eventually(lambda: len(leaving.logics()) == PARTITIONS)
        await later.enter_async_context(worker("detokenizer"))
        leaving.drain()
        await eventually(lambda: not leaving.logics())
        await traffic.step()
        await traffic.finish_intact()


async def is_at(snapshots, position):
    return await snapshots.position() == position


async def test_the_partitions_of_a_worker_that_has_exited_wait_for_no_lease(bus, broker, worker, monkeypatch):
    monkeypatch.setattr(leases, "LEASE", 3600)
    monkeypatch.setattr(membership, "SILENT_AFTER", 3600)
    members = await bus.membership()
    async with worker("detokenizer") as (heir, _):
        async with worker("detokenizer") as (dead, _):
            await eventually(lambda: len(dead.logics()) == len(heir.logics()) == PARTITIONS // 2)
            await eventually(lambda: [len(one.partitions) for one in members.workers()] == [2, 2])
        await announce_exits(Settings(nats_url=broker), [Holdings([(dead._name, bus.streams.model)], {})])
        await eventually(lambda: [len(one.partitions) for one in members.workers()] == [PARTITIONS])


async def test_a_new_owner_reads_only_what_follows_the_snapshot_and_an_idle_one_writes_none(
    bus, traffic, worker
):
    async with worker("output-processor"), worker("detokenizer"):
        for _ in range(50):
            await traffic.step()
        await eventually(traffic.delivered)
        await traffic.step()
        await eventually(traffic.delivered)
        for stage in OUTPUT_STAGES:
            await eventually(lambda stage=stage: snapshotted(bus, stage))
    async with worker("output-processor") as (_, own), worker("detokenizer"):
        heard = await bus.membership()
        await eventually(
            lambda: sum(one.tables["samples"] for one in heard.workers()) == 2 * len(traffic.attempts)
        )
        # Partitions with live samples first catch up with the others' messages, which the log may discard.
        for stage, log in INPUTS.items():
            for number in range(PARTITIONS):
                snapshots, end = Snapshots(bus.link, stage, number), await bus.end_of(log)
                await eventually(lambda snapshots=snapshots, end=end: is_at(snapshots, end))
        await asyncio.sleep(partition.SNAPSHOT_INTERVAL)
        written = await bus.end_of(SNAPSHOTS)
        await asyncio.sleep(2 * partition.SNAPSHOT_INTERVAL)
        assert await bus.end_of(SNAPSHOTS) == written
        await traffic.finish_intact()
        assert own.counters["received"] == PARTITIONS


async def test_a_snapshot_of_another_layout_is_rebuilt_from_the_log_and_nothing_is_published_twice(
    bus, traffic, worker
):
    async def run_until_snapshotted():
        async with worker("output-processor") as (_, first), worker("detokenizer") as (_, second):
            await eventually(traffic.delivered)
            for stage in OUTPUT_STAGES:
                await eventually(lambda stage=stage: snapshotted(bus, stage))
            assert first.counters["errors"] == second.counters["errors"] == 0

    for _ in range(20):
        await traffic.step()
    await run_until_snapshotted()
    stores = [Snapshots(bus.link, stage, number) for stage in OUTPUT_STAGES for number in range(PARTITIONS)]
    layouts = [(await store.load()).layout for store in stores]
    for store in stores:
        await store.save((await store.load())._replace(state=b"of other classes", layout="another"))
    await traffic.step()
    await run_until_snapshotted()
    assert [(await store.load()).layout for store in stores] == layouts
    async with worker("output-processor"), worker("detokenizer"):
        await traffic.finish_intact()
    for log in (TOKENS, TEXT):
        offsets = defaultdict(list)
        for position in range(1, await bus.end_of(log) + 1):
            batch = await message_at(bus, log, position)
            for rid, offset, tokens in zip(batch.rids, batch.offsets, batch.token_ids, strict=True):
                offsets[rid] += range(offset, offset + len(tokens))
        assert offsets == {rid: list(range(traffic.sent)) for rid in traffic.attempts}


@pytest.mark.parametrize("discarded", [False, True])
async def test_a_stale_owner_is_harmless(bus, traffic, worker, discarded):
    """It repeats old rows and stores an old snapshot, or finds that the log has left it behind."""
    stale = [
        Partition(bus, "output-processor", n, OutputProcessor(smollm(), MODEL)) for n in range(PARTITIONS)
    ]
    for one in stale:
        async with running(one.read()):
            await eventually(lambda one=one: len(one.logic))
    async with worker("detokenizer"):
        async with worker("output-processor"):
            for _ in range(20):
                await traffic.step()
                await eventually(traffic.delivered)
            await eventually(lambda: snapshotted(bus, "output-processor"))
        if discarded:
            await bus.link.js.purge_stream(bus.streams.stream(SAMPLED), keep=PARTITIONS)
            async with AsyncExitStack() as woken:
                for one in stale:
                    one._snapshots.load = skip_once(one._snapshots.load)
                    await woken.enter_async_context(running(one.read()))
                await traffic.finish_intact()
        else:
            await asyncio.gather(*(one.save() for one in stale))
            async with worker("output-processor") as (_, own):
                await traffic.finish_intact()
                assert own.counters["received"] == 21 * PARTITIONS


async def test_an_owner_that_wakes_goes_on_from_its_peers_snapshot_past_what_was_erased(bus, traffic, worker):
    rid = next(iter(traffic.attempts))
    number, logic = partition_of(rid, PARTITIONS), OutputProcessor(smollm(), MODEL)
    stale, thawed = Partition(bus, "output-processor", number, logic), asyncio.Event()
    async with running(stale.read()), worker("detokenizer"):
        await eventually(lambda: len(logic))
        cursor, answer = stale._cursor, stale._cursor._answer_control

        async def frozen(*arguments):
            """It stands still, and its consumer is gone by the time that it wakes."""
            cursor._answer_control = answer
            await thawed.wait()
            return False

        cursor._answer_control = frozen
        await eventually(lambda: cursor._answer_control is not frozen)
        async with worker("output-processor"):
            for _ in range(3):
                await traffic.step()
            await eventually(lambda: snapshotted(bus, "output-processor"))
            last = await last_position(bus, SAMPLED, number)
            await bus.link.eraser.erase(bus.streams.stream(SAMPLED), last)
            await traffic.step()
            thawed.set()
            await eventually(lambda: stale.position > last)
            await bus.outbox.flush()
            assert len(logic) > 0 and not traffic.finishes
            await traffic.finish_intact()


async def test_an_idle_partition_is_seen_to_be_past_all_of_its_log(bus, worker):
    """Or an erasure would wait for its next request."""
    snapshots = Snapshots(bus.link, "output-processor", 0)
    async with worker("output-processor"), asyncio.timeout(30):
        await bus.link.js.publish(bus.streams.subject(SAMPLED, 0), b"unreadable")
        await wait_until_handled(bus, SAMPLED)
        await snapshots.save(Snapshot(0, b"of a stale owner"))
        await wait_until_handled(bus, SAMPLED)


async def test_a_new_owner_with_nothing_to_do_still_erases_the_key_of_the_last(bus, worker):
    async def keys():
        return {name async for _, name in bus.link.keyring.stored("output-processor-0")}

    async def replaced():
        return not old & await keys()

    async with worker("output-processor"):
        await bus.link.js.publish(bus.streams.subject(SAMPLED, 0), b"unreadable")
        await wait_until_handled(bus, SAMPLED)
    old = await keys()
    assert old
    async with worker("output-processor"):
        await eventually(replaced)


def skip_once(load):
    """An owner that was frozen loaded its snapshot long ago."""
    calls = iter([lambda: asyncio.sleep(0)])
    return lambda: next(calls, load)()


@pytest.mark.parametrize(("stage", "log"), [("output-processor", SAMPLED), ("detokenizer", TOKENS)])
async def test_samples_fail_loudly_when_the_log_has_discarded_their_end(bus, traffic, worker, stage, log):
    [other] = set(OUTPUT_STAGES) - {stage}
    async with worker(other):
        async with worker(stage):
            for _ in range(2):
                await traffic.step()
                await eventually(traffic.delivered)
            await eventually(lambda: snapshotted(bus, stage))
        end = await bus.end_of(log)
        await traffic.step(EOS)

        async def logged():
            return await bus.end_of(log) == end + PARTITIONS

        await eventually(logged)
        await bus.link.js.purge_stream(bus.streams.stream(log))
        async with worker(stage):
            await eventually(lambda: len(traffic.finishes) == len(traffic.attempts))
    assert {finish.failure.code for finish in traffic.finishes.values()} == {"log_truncated"}


async def test_a_stage_is_unhealthy_while_a_partition_stays_unowned(bus, monkeypatch):
    monkeypatch.setattr(membership, "UNOWNED_AFTER", 0.7)
    heard, owned = await bus.membership(), {0: 0, 1: 0}
    async with running(beat(bus, "detokenizer", "half", CARD, lambda: Vitals(partitions=owned))):
        await eventually(lambda: heard.problems().get("detokenizer") == "unowned")
        owned |= {2: 0, 3: 0}
        await eventually(lambda: "detokenizer" not in heard.problems())


def status(worker, partitions=()):
    return WorkerStatus(stage="detokenizer", worker=worker, card=CARD, partitions=dict(partitions))


def test_a_lease_expires_only_while_the_worker_hears_itself():
    leases, mine = Leases("a", PARTITIONS), {0: 5, 2: 5}
    leases.hear(status("a"), 0)
    assert leases.wanted({}, 0) == set()
    leases.hear(status("b", {1: 5, 3: 5}), 0)
    for _ in range(20):  # a burst, after the broker was frozen
        leases.hear(status("a"), 10)
    assert leases.wanted(mine, 10) == {0, 2}
    for now in (10.5, 11):
        leases.hear(status("a"), now)
    assert leases.wanted(mine, 10 + LEASE) == {0, 1, 2, 3}


def test_an_owner_that_wakes_gives_way_and_waits_for_its_turn():
    leases = Leases("a", PARTITIONS)
    leases.hear(status("a"), 0)
    leases.hear(status("b", dict.fromkeys(range(4), 90)), 30)
    assert leases.wanted({0: 5, 2: 5}, 30) == set()
    leases.hear(status("b", {1: 95, 3: 95}), 30)
    assert leases.wanted({}, 30) == {0, 2}


class StopAtOne:
    """An output stage whose samples finish at offset 1."""

    STATE = msgspec.defstruct("Nothing", [])

    def __init__(self, seen):
        self.seen, self.live = seen, set()

    def __len__(self):
        return len(self.live)

    def snapshot(self):
        return b""

    def handle(self, message, position, stored):
        self.seen.append(position)
        if isinstance(message, EndThinkingReq):
            return [message]
        [rid], [offset] = message.rids, message.offsets
        judged = rows([rid], offset, kind=BatchTokenIDOutput, reasoning_tokens=[0])
        self.live ^= {rid}
        return [StopReq(rids=[rid]), judged] if offset else [judged]


async def test_executors_are_told_to_stop_only_once_the_finish_is_stored(bus):
    rid, js = new_rid(), bus.link.js
    control = aiter(await bus.follow(CONTROL))
    tokens = (await js.stream_info(bus.streams.stream(TOKENS))).config
    await js.delete_stream(tokens.name)
    async with running(
        OutputStageRunner(bus, "output-processor", CARD, partial(StopAtOne, [])).run(lambda: None)
    ):
        await bus.send(rows([rid], offset=1))
        await eventually(lambda: bus.outbox.stuck_for > 0.2)
        assert await bus.end_of(CONTROL) == 0
        await js.add_stream(tokens)
        assert await take(control, 1) == [(1, StopReq(rids=[rid]))]
        assert await bus.end_of(TOKENS) == 1

        order = EndThinkingReq(rid=rid, route=ROUTE, rids=[rid])
        await bus.send(order)
        assert await take(control, 1) == [(2, order)]


class Positions:
    """A logic whose state is the positions that it has handled."""

    STATE = list[int]

    def __init__(self):
        self.handled = []

    def handle(self, _, position, __):
        self.handled.append(position)
        return []

    def snapshot(self):
        return msgspec.msgpack.encode(self.handled)

    def restore(self, data):
        self.handled = msgspec.msgpack.decode(data)

    def __len__(self):
        return 1


async def test_a_snapshot_taken_while_a_woken_owner_looks_for_a_newer_one_skips_no_message(bus, monkeypatch):
    owner = partition.Partition(bus, "output-processor", 0, logic := Positions())
    snapshots, load, taken = owner._snapshots, owner._snapshots.load, []

    async def save_and_load():
        await owner.save()
        taken.append(await load())
        return taken[-1]

    async def log():
        return await bus.outbox.put(bus.streams.subject(SAMPLED, 0), BatchSampledOutput())

    async with running(owner.read()):
        first = await log()
        await eventually(lambda: logic.handled)
        monkeypatch.setattr(snapshots, "load", save_and_load)
        owner._was_frozen = True
        second = await log()
        await eventually(lambda: logic.handled == [first, second])
    assert (taken[0].position, msgspec.msgpack.decode(taken[0].state)) == (first, [first])
