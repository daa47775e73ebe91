"""Garbage on any subject is counted and skipped, and the server goes on with the same processes."""

import asyncio
import base64
import json
import math
import random
import re
import secrets
from functools import partial

import httpx
import msgpack
import pytest

from tests.e2e.bad_input.tiny import HELLO, assert_unharmed
from tests.support.servers import THOROUGH, eventually, own_bus
from tokenbus.infra.bus import identity, notices
from tokenbus.infra.bus.files import FileStore
from tokenbus.infra.bus.snapshots import Snapshot, Snapshots
from tokenbus.infra.bus.streams import FILES, PARTITIONS
from tokenbus.infra.runtime.tokenizer_worker import CrashCounter
from tokenbus.schemas.batches import FILE_PREFIX, new_id
from tokenbus.schemas.codec import encode
from tokenbus.schemas.control import StopReq
from tokenbus.schemas.ids import label_key

pytestmark = pytest.mark.anyio

NO_MESSAGES = [b"", b"\xc1", b'{"type": "Claim"}', b"\x81\xa7version\xa1\xff", b"\x81\xa1a" * 5000]
UNSOUND = {
    "GenerateReqInput": [{"n": 0}, {"terms": [{"seed": 1}] * 9}, {"rid": "a.b"}],
    "TokenizedGenerateReqInput": [
        {"input_ids": []},
        {"input_ids": [10**6]},
        {"input_ids": [1] * 999},
        {"input_embeds": b"abc"},
        {"samples": []},
        {"sampling": {"temperature": math.nan}},
        {"sampling": {"logit_bias": [[-1, 1.0]]}},
        {"tiles": [{"start": 0, "end": 1, "digest": ""}]},
    ],
    "Claim": [{"rids": [">"]}, {"rids": [*"abcdefgh"]}],
    "BatchSampledOutput": [{"offsets": []}],
    "BatchTokenIDOutput": [{"token_ids": []}],
    "BatchStrOutput": [{"texts": []}],
    "TokenizerVerdict": [{"failure": {"message": "", "status": 7}}],
    "PauseGenerationReqInput": [{"time": math.inf}],
    "WorkerStatus": [{"totals": {"a/b": math.nan}}, {"worker": "a.>"}, {"position": -2}],
    "RouteLease": [{"oldest": {"text": -1}}],
    "RequestRecord": [{"n": 2**40}],
    "LabelRecord": [{"samples": [0, 2**40]}],
    "SessionRecord": [{"key": "*"}],
    "TurnRecord": [{"route": ""}],
}
"""Changes that leave a message of that type well typed."""
ODD = {
    bool: [True, False],
    int: [-1, 0, 2**31 - 1, 2**31, 2**64 - 1, -(2**63)],
    float: [-1.0, 0.0, math.nan, math.inf, 1e300],
    str: ["", "a.>", "z" * 28],
    bytes: [b"", b"\xff"],
    list: [[], [-1], [2**40], [[10**6, 1.0]], [""]],
    dict: [{}, {"a/b/c": -1}],
    type(None): [-1, 2**40, "", {}],
}


@pytest.fixture
async def scene(tiny):
    """The server's bus, a client, and the last real message of each type and subject from a day's work."""
    async with (
        own_bus(tiny.nats_url, model="tiny") as bus,
        httpx.AsyncClient(
            base_url=tiny.url, headers={"x-api-key": tiny.inspector_key}, timeout=60, trust_env=False
        ) as http,
    ):
        real, name = {}, secrets.token_hex(4)

        async def overhear(msg):
            if isinstance(fields := msg.data and msgpack.unpackb(msg.data, strict_map_key=False), dict):
                real[place_of(msg.subject), fields.get("type")] = msg.subject, fields

        subjects = (f"tokenbus.{bus.streams.namespace}.>", f"$KV.{bus.streams.state}.>")
        subscriptions = [await bus.link.nc.subscribe(subject, cb=overhear) for subject in subjects]
        await bus.link.nc.flush()
        rich = {"logprobs": True, "top_logprobs": 2, "thinking_token_budget": 1, "logit_bias": {"5": 1}}
        for path, body in [
            ("/open_session", {"capacity_of_str_len": 0, "session_id": name}),
            ("/generate", {"input_ids": [1], "rid": name, "session_params": {"id": name}}),
            ("/v1/responses", {"input": "a", "max_output_tokens": 2}),
            ("/pause_generation", {"mode": "in_place"}),
            ("/continue_generation", {}),
            ("/flush_cache", {"timeout": 30}),
            ("/abort_request", {"rid": f"not-{name}"}),
            ("/tokenize", {"prompt": "a"}),
            ("/v1/chat/completions", HELLO | rich | {"priority": 1}),
            ("/v1/chat/completions", HELLO | rich | {"n": 2, "stop": "a", "echo": True}),
        ]:
            (await http.post(path, json=body)).raise_for_status()
        line = json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": HELLO})
        file = await http.post("/v1/files", data={"purpose": "batch"}, files={"file": line})
        batch = {"input_file_id": file.json()["id"], "completion_window": "1h"}
        (await http.post("/v1/batches", json=batch)).raise_for_status()
        await eventually(lambda: any(fields.get("ended_at") for _, fields in real.values()))
        await eventually(lambda: {"status", "notices", "snapshots"} <= {place for place, _ in real})
        for subscription in subscriptions:
            await subscription.unsubscribe()
        yield bus, http, real, name


def place_of(subject):
    return subject.split(".")[2]


async def places_on(bus):
    """By the broker's word and the streams's, so that a new stream or subject cannot be missed."""
    streams = [subject for info in await bus.link.js.streams_info() for subject in info.config.subjects]
    plain = [name for name in vars(bus.streams).values() if str(name).startswith("tokenbus.")]
    return {place_of(subject) for subject in streams + plain}


async def test_garbage_on_each_subject_of_a_running_server_is_counted(tiny, scene):
    bus, http, real, name = scene
    streams, rid = bus.streams, real["responses", "ResponseInput"][1]["rid"]
    turn = {"input_ids": [1], "session_params": {"id": name, "rid": name}}
    prompts_of = real["prompts", "PromptRecord"][1]["rid"]
    # These are read only on demand, and in this order the garbage of one hides nothing that the next needs.
    on_demand = {
        "turns": (real["turns", "TurnRecord"][0], partial(http.post, "/generate", json=turn)),
        "sessions": (real["sessions", "SessionRecord"][0], partial(http.post, "/generate", json=turn)),
        "labels": (f"labels.{label_key('lost')}", partial(http.post, "/abort_request", json={"rid": "lost"})),
        "responses": (f"responses.{rid}", partial(http.get, f"/v1/responses/resp_{rid}")),
        "checkpoints": (f"checkpoints.{rid}-input", partial(http.get, f"/v1/responses/resp_{rid}")),
        **{
            shelf: (f"{shelf}.{'0' * 24}", partial(http.get, f"/v1/streams/resp_{'0' * 24}"))
            for shelf in ("ongoing", "results", "transcripts")
        },
        "batches": (f"batches.file-{'0' * 24}", partial(http.get, f"/v1/files/file-{'0' * 24}")),
        "prompts": (f"prompts.{prompts_of}", partial(http.get, f"/ui/api/request?id={prompts_of}")),
        "records": (f"records.{rid}", partial(http.get, f"/v1/streams/resp_{rid}")),
    }
    followed = [
        *(f"{queue}.all" for queue in ("requests", "jobs", "priority-jobs")),
        *(f"{log}.{number}" for log in ("sampled", "tokens") for number in range(PARTITIONS)),
        *("control.all", "orders.executors", "orders.gateways", "status", "notices"),
        *("adverts", "handover.all", "exits"),
        real["text", "BatchStrOutput"][0],
        *(f"$KV.{streams.state}.{key}" for key in ("pause", "adapters")),
    ]
    questions = ["roll-call", "ledger", "adverts-wanted"]  # Their payload is never read.

    def whole(subject):
        return (
            subject if subject.startswith(("tokenbus.", "$")) else f"tokenbus.{streams.namespace}.{subject}"
        )

    tested = {place_of(whole(one)) for one in [*followed, *questions]} | on_demand.keys()
    assert await places_on(bus) - tested == {"snapshots", "files", "C", "M", ">"}, "see the tests below"

    def garbage_for(place):
        stranger = real["control", "StopReq"] if place != "control" else real["sampled", "Claim"]
        own = [fields for (its, _), (_, fields) in real.items() if its == place]
        changes = [(one, change) for one in own for change in [{"version": 2}, *UNSOUND.get(one["type"], ())]]
        return [*NO_MESSAGES, *map(msgpack.packb, [stranger[1], *(one | change for one, change in changes)])]

    async def counted():
        return (await asyncio.to_thread(tiny.metrics, event="garbage"))["bus_messages_total"]

    async def has_counted(least):
        return await counted() >= least

    for subject in map(whole, questions):
        for payload in NO_MESSAGES:
            await bus.link.nc.publish(subject, payload)
    readers = {"status": 3, "notices": 2, "orders.executors": 2}
    for subject in followed:
        before, payloads = await counted(), garbage_for(place_of(whole(subject)))
        for payload in payloads:
            await bus.link.nc.publish(whole(subject), payload)
            if subject.startswith("$KV"):  # A key keeps only its latest value.
                await eventually(partial(has_counted, before + payloads.index(payload) + 1))
        await eventually(partial(has_counted, before + len(payloads) * readers.get(subject, 1)))
    for place, (subject, read) in on_demand.items():
        for payload in garbage_for(place)[-1 if place == "prompts" else 0 :]:  # The inspector caches.
            before = await counted()
            await bus.link.js.publish(whole(subject), payload)
            assert (await read()).status_code < 500
            assert (place, payload, await counted() > before) == (place, payload, True)
    assert_unharmed(tiny)


async def test_what_a_starting_worker_reads_may_be_garbage(bus):
    link, streams = bus.link, bus.streams
    snapshots, crashes = Snapshots(link, "detokenizer", 0), CrashCounter(link, "a")
    await snapshots.save(Snapshot(5, b"state"))
    chunk = {"version": 1, "snapshot": "a", "position": 9, "index": 0, "count": 1, "data": b""}
    payloads = [*NO_MESSAGES, *(msgpack.packb(chunk | change) for change in ({"version": 2}, {"index": 1}))]
    for payload in payloads:
        await link.js.publish(f"tokenbus.{streams.namespace}.snapshots.detokenizer-0", payload)
    assert await snapshots.load() == Snapshot(5, b"state")
    assert bus.counters.pop("garbage") == len(payloads)

    offers = iter(payloads)

    async def offer(asked):
        await asked.respond(next(offers))

    await link.nc.subscribe(streams.ledger, cb=offer)
    for payload in payloads:
        assert await notices.ask_for_ledger(bus) is None
        await link.js.publish(f"$KV.{streams.state}.{crashes._key}", payload + b"\xff")
        assert await crashes.begin() == 0
        await link.js.publish(f"$KV.{streams.state}.{identity.KEY}", b'{"a": "\xff%b"}' % payload)
        assert (await identity.on_record(bus))[0] == {}
    assert bus.counters["garbage"] == 3 * len(payloads)


async def test_garbage_among_a_files_pieces_is_skipped(bus):
    store, name = FileStore(bus), new_id(FILE_PREFIX)
    key = await store.create_key(name)
    for payload in NO_MESSAGES:
        await bus.link.js.publish(bus.streams.subject(FILES, name), payload)
    await store.append(name, key, b"whole")
    assert [key.open(piece) async for write in store.writes(name) for piece in write.pieces] == [b"whole"]
    assert bus.counters["garbage"] == len(NO_MESSAGES)


@pytest.mark.parametrize("damage", ["description", "extra chunk", "other chunk"])
async def test_a_damaged_object_is_garbage_and_holds_up_no_reader(bus, damage):
    link, bucket = bus.link, bus.streams.objects
    reference = await link.spill(encode(StopReq(rids=[])))
    assert await link.unpack(reference, (StopReq,)) == StopReq(rids=[])
    name = msgpack.unpackb(reference)["name"]
    chunks = f"$O.{bucket}.C.{(await (await link.js.object_store(bucket)).get_info(name)).nuid}"
    if damage == "other chunk":
        await link.js.purge_stream(f"OBJ_{bucket}", subject=chunks)
    description = f"$O.{bucket}.M.{base64.urlsafe_b64encode(name.encode()).decode()}"
    await link.js.publish(description if damage == "description" else chunks, b"\xc1")
    async with asyncio.timeout(30):
        assert await link.unpack(reference, (StopReq,)) is None
    assert bus.counters["garbage"] == 1


def mutants(value):
    """The value with one part made odd, but of the same type."""
    yield from ODD[type(value)]
    if isinstance(value, dict):
        for key in [key for key in value if key not in ("type", "version", "kind")][:40]:
            yield from (value | {key: part} for part in mutants(value[key]))
    elif isinstance(value, list) and value:
        yield value * 2
        yield from ([part, *value[1:]] for part in mutants(value[0]))


@pytest.mark.timeout(300 * THOROUGH)
async def test_no_odd_field_of_a_real_message_stops_a_process(tiny, scene):
    """Some are valid, and are believed. So each gets ids of its own, and a pause is lifted afterwards."""
    bus, http, real, _ = scene
    odd = [
        (subject, mutant)
        for (place, _), (subject, fields) in sorted(real.items(), key=lambda entry: str(entry[0]))
        if place not in ("snapshots", "prompts", "priority-jobs")
        for mutant in mutants(fields)
    ]
    for subject, mutant in random.Random(0).sample(odd, min(400 * THOROUGH, len(odd))):
        payload = msgpack.packb(mutant)
        if rid := re.search(rb"[\xb8\xbc]([0-9a-f]{24})", payload):
            payload = payload.replace(rid[1], secrets.token_hex(12).encode())
        await bus.link.nc.publish(subject, payload)
    await bus.link.nc.flush()

    async def is_settled():
        await http.post("/continue_generation")
        assert tiny.pids() == tiny.first_pids
        return not any(await bus.backlog()) and (await http.get("/health")).status_code == 200

    await eventually(is_settled, 120)
    for path in (
        "/metrics",
        "/server_info",
        "/ui/api/pipeline",
        "/ui/api/requests",
        "/v1/models",
        "/v1/batches",
        "/v1/files",
    ):
        assert (path, (await http.get(path)).status_code) == (path, 200)
    assert not any(map(math.isnan, tiny.metrics().values()))
    assert_unharmed(tiny)
