"""New work is refused promptly, and what is running is kept."""

import asyncio
import json
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.gateway.calls import COMPLETIONS, completion
from tests.gateway.stand import STOP, events_of, stand_on, text_of
from tests.support.archive import limit
from tests.support.messages import job, new_rid, request_record, rows
from tests.support.servers import Broker, eventually, freeze
from tokenbus.gateway.dispatch.admission import Admission
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.infra.bus import JOBS, TEXT, TOKENS, notices
from tokenbus.infra.bus.archive import shelve
from tokenbus.infra.bus.streams import CHECKPOINTS, RESULTS
from tokenbus.infra.runtime.heartbeat import Vitals
from tokenbus.infra.settings import Settings
from tokenbus.infra.storage.archiver import Archiver
from tokenbus.infra.tasks import end
from tokenbus.schemas.archive import Transcript
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.conversations import ResponseInput
from tokenbus.schemas.outputs import BatchTokenIDOutput
from tokenbus.schemas.requests import TokenizerVerdict

pytestmark = pytest.mark.anyio

STREAM = completion(stream=True)


async def refusal(gateway):
    response = await gateway.http.post(COMPLETIONS, json=STREAM)
    assert response.headers["retry-after"] == "1"
    return response.status_code, response.json()["error"]["code"]


async def finishes(stand, request, response, offset=0):
    await stand.say(request, (0, offset, "z", STOP))
    return text_of(events_of((await response.aread()).decode())).endswith("z")


async def polled(stand):
    """Wait until a lone gateway has told of its requests, and then looked at the streams."""
    leases = []
    async with notices.listening(stand.bus, leases.append):
        await eventually(lambda: len(leases) >= 3)


async def test_a_full_gateway_says_429_until_a_deadline_frees_it_but_still_resumes(stand):
    gateway = await stand.gateway(max_concurrent_requests=1, request_timeout=2)
    request, response = await stand.begin(gateway, STREAM | {"resumable": True})
    assert await refusal(gateway) == (429, "overloaded")
    async with gateway.http.stream("GET", response.headers["location"]) as reader:
        assert reader.status_code == 200
    assert events_of((await response.aread()).decode())[0][1]["error"]["code"] == "deadline_exceeded"
    assert (await stand.order(request, AbortReq)).failure.status == 504
    assert await finishes(stand, *await stand.begin(gateway, STREAM))


async def test_a_stage_far_behind_or_a_full_queue_refuses_new_work(stand):
    await limit(stand.bus, TOKENS, max_msgs=40)
    positions = {0: 1}
    await stand.play("detokenizer", lambda: Vitals(partitions=positions))
    gateway = await stand.gateway()
    request, response = await stand.begin(gateway, STREAM)
    for offset in range(33):
        await stand.say(request, (0, offset, "a"))
        last = await stand.bus.send(rows([new_rid()], kind=BatchTokenIDOutput, reasoning_tokens=[0]))
    await polled(stand)
    await polled(stand)
    assert await refusal(gateway) == (503, "bus_full")
    assert await finishes(stand, request, response, 33)
    positions[0] = last

    async def is_taken():
        call = asyncio.create_task(gateway.http.post(COMPLETIONS, json=STREAM))
        done, _ = await asyncio.wait([call], timeout=0.5)
        call.cancel()
        return not done and (await stand.bus.backlog()).requests

    await eventually(is_taken)
    await limit(stand.bus, JOBS, max_msgs=1)
    await stand.bus.link.js.publish(stand.bus.streams.subject(JOBS), b"a job")
    await polled(stand)
    assert await refusal(gateway) == (503, "bus_full")


async def test_an_archiver_far_behind_refuses_new_work_until_it_has_caught_up(stand):
    await limit(stand.bus, TEXT, max_msgs=40)
    archiver = Archiver(stand.bus)
    await archiver.round()
    for _ in range(33):
        await stand.bus.send(TokenizerVerdict(rid="earlier", route="elsewhere"))
    admission = Admission(stand.bus, subqueues=1)
    await admission.poll_logs()
    with pytest.raises(ApiError) as refused:
        admission.check("plain", 0, "")
    assert refused.value.failure.code == "bus_full"
    await archiver.round()
    await admission.poll_logs()
    admission.check("plain", 0, "")


async def test_a_gateway_knows_where_the_logs_end_before_its_first_request(stand):
    last = await stand.bus.send(TokenizerVerdict(rid="earlier", route="elsewhere"))
    pipeline = await Pipeline.join(Settings(), stand.bus)
    assert pipeline.dispatcher.admission.log_ends[TEXT.name] == last


async def test_a_frozen_or_dead_broker_refuses_new_work_and_loses_none():
    with Broker() as broker:
        async with stand_on(broker.url) as stand:
            gateway = await stand.gateway()
            request, response = await stand.begin(gateway, STREAM)
            freeze(broker.process.pid)
            assert await refusal(gateway) == (503, "bus_unavailable")
            broker.kill()
            assert await refusal(gateway) == (503, "bus_unavailable")
            assert (await gateway.resume("cmpl-" + "0" * 24)).status_code == 503
            broker.start()
            assert await finishes(stand, request, response)


async def test_a_request_that_arrives_while_the_broker_restarts_waits_for_it():
    with Broker() as broker:
        async with stand_on(broker.url) as stand:
            gateway = await stand.gateway()
            broker.kill()
            await eventually(lambda: not stand.bus.connected)
            begun = asyncio.create_task(stand.begin(gateway, STREAM))
            await asyncio.to_thread(broker.start)
            assert await finishes(stand, *await begun)


async def test_a_slow_reader_is_left_to_the_log_and_holds_back_nobody(stand):
    gateway = await stand.gateway()
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=60)) as slow:
        slow.request("POST", COMPLETIONS, json.dumps(STREAM | {"return_token_ids": True}))
        request = await stand.next_request()
        await stand.accept(request)
        pieces = [chr(ord("a") + step % 26) * 10_000 for step in range(200)]
        for step, piece in enumerate(pieces):
            await stand.say(request, (0, step * len(piece), piece))
        await stand.say(request, (0, len(pieces) * len(piece), "", STOP))
        assert await finishes(stand, *await stand.begin(gateway, STREAM))
        await gateway.has("samples", 0)  # Nothing is being kept for it, though it is still open.
        await gateway.has("requests", 1)
        text = await asyncio.to_thread(lambda: slow.getresponse().read().decode())
    assert text_of(events_of(text)) == "".join(pieces)
    await gateway.has("scans", 0)


async def test_work_whose_result_could_not_be_kept_is_refused_and_other_work_is_not(stand):
    await limit(stand.bus, RESULTS, max_msgs=1)
    await shelve(stand.bus, RESULTS, Transcript(rid=new_rid(), route="gone", end=1, rows=[]))
    gateway = await stand.gateway()
    refused = await gateway.http.post(COMPLETIONS, json=completion(background=True))
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "bus_full")
    assert await finishes(stand, *await stand.begin(gateway, STREAM | {"resumable": True}))

    await limit(stand.bus, CHECKPOINTS, max_bytes=2**16)
    request, response = await stand.begin(gateway, completion(prompt="a" * 2**17, resumable=True))
    assert response.status_code == 503
    assert (await stand.order(request, AbortReq)).failure.code == "bus_full"


async def test_the_key_that_fills_a_queue_or_a_shelf_is_refused_and_another_is_served(stand):
    gateway, bus = await stand.gateway(api_key="heavy\nlight", admin_key="admin"), stand.bus
    info = await gateway.http.get("/server_info", headers={"authorization": "Bearer admin"})
    heavy, light = info.json()["tenants"]

    async def answer(key, subqueue, **fields):
        """The code of the refusal, or None if the request reaches the bus."""
        signed = {"authorization": f"Bearer {key}"}
        call = asyncio.create_task(gateway.http.post(COMPLETIONS, json=completion(**fields), headers=signed))
        taken = asyncio.create_task(stand.next_request(subqueue))
        done, pending = await asyncio.wait([call, taken], return_when=asyncio.FIRST_COMPLETED)
        await end(pending)
        return call.result().json()["error"]["code"] if call in done else None

    for stream in (JOBS, RESULTS):
        await limit(bus, stream, max_bytes=2**20)
    # The light key has the more messages, and the fewer bytes.
    for tenant, count, size in ((heavy, 60, 10_000), (light, 70, 10)):
        for _ in range(count):
            await bus.send(record := request_record(tenant=tenant))
            await shelve(
                bus, RESULTS, ResponseInput(rid=record.rid, route="r", view={"": "a" * size}, items=[])
            )
    await eventually(lambda: answer("heavy", 0, background=True))
    assert await answer("light", 1, background=True) is None
    assert await answer("heavy", 0) is None

    for subqueue, count, size in ((0, 65, 10_000), (1, 70, 10)):
        for _ in range(count):
            await bus.send(job(subqueue=subqueue, cache_salt="a" * size))
    assert await eventually(lambda: answer("heavy", 0)) == "bus_full"
    assert await answer("light", 1) is None
