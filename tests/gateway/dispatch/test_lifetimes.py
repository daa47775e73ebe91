"""What becomes of a request when its client leaves, its gateway stops, or another gateway steers it."""

import asyncio

import httpx
import pytest

from tests.gateway.calls import COMPLETIONS, completion
from tests.gateway.stand import STOP, arriving, events_of, text_of
from tests.support.servers import eventually, frozen, take
from tokenbus.gateway.dispatch.dispatcher import CATCH_UP_SECONDS
from tokenbus.infra.bus import PARTITIONS, TEXT, notices
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.reads import message_at
from tokenbus.schemas.control import AbortReq, EndThinkingReq
from tokenbus.schemas.ids import partition_of, sample_id

pytestmark = pytest.mark.anyio

KINDS = ({}, {"resumable": True}, {"background": True})


async def outcome(stand, request):
    async def written():
        record = await find_record(stand.bus, request.rid)
        return record and record.outcome

    return await eventually(written)


async def test_a_hang_up_aborts_a_plain_request_and_the_lease_keeps_only_what_is_wanted(stand):
    first, second = await asyncio.gather(stand.gateway(), stand.gateway())
    begun = [await stand.begin(first, completion(stream=True, **kind)) for kind in KINDS]
    plain, resumable, background = (request for request, _ in begun)
    held = {}
    async with notices.listening(stand.bus, lambda lease: held.update({lease.route: set(lease.rids)})):
        await eventually(lambda: held.get(plain.route) == {plain.rid, resumable.rid, background.rid})
        for _, response in begun:
            await response.aclose()
        assert (await stand.order(plain, AbortReq)).failure is None
        await eventually(lambda: held[plain.route] == {background.rid})
        async with second.http.stream("GET", f"/v1/streams/cmpl-{resumable.rid}"):
            await eventually(lambda: {resumable.rid} in held.values())
    for request in (resumable, background):
        await stand.say(request, (0, 0, "abc", STOP))
    kinds = [(await outcome(stand, request)).kind for request in (plain, resumable, background)]
    assert kinds == ["aborted", "completed", "completed"]
    await first.has("samples", 0)


async def test_a_resumable_request_whose_client_never_got_its_id_is_aborted(stand):
    request, head = await stand.post(await stand.gateway(), completion(resumable=True))
    await stand.accept(request)
    await eventually(lambda: find_record(stand.bus, request.rid))
    head.cancel()
    assert (await stand.order(request, AbortReq)).failure is None


async def test_a_gateway_that_wakes_past_a_deadline_delivers_what_ended_in_time(stand):
    gateway = await stand.gateway(request_timeout=CATCH_UP_SECONDS)
    request, response = await stand.begin(gateway, completion(stream=True))
    with frozen(gateway.process.pid):
        await stand.say(request, (0, 0, "abc", STOP))
        await asyncio.sleep(CATCH_UP_SECONDS + 1)  # the freeze is the input, not a wait
    assert text_of(events_of((await response.aread()).decode())) == "abc"


async def test_any_gateway_steers_a_plain_request_and_its_record_tells_its_story(stand):
    first, second = await asyncio.gather(stand.gateway(), stand.gateway())
    request, response = await stand.begin(first, completion(stream=True, n=2, seed=7))
    await eventually(lambda: find_record(stand.bus, request.rid))
    place, both = f"/v1/streams/cmpl-{request.rid}", [sample_id(request.rid, index) for index in (0, 1)]
    assert (await second.http.post(f"{place}/end_thinking")).status_code == 200
    assert (await stand.order(request, EndThinkingReq)).rids == both
    assert (await second.http.delete(place)).status_code == 200
    assert (await stand.order(request, AbortReq)).rids == both
    await stand.say(request, (0, 0, "ab", STOP))
    await stand.say(request, (1, 0, "c", STOP))
    await response.aread()

    end, record = await outcome(stand, request), await find_record(stand.bus, request.rid)
    assert (record.seed, record.options, record.route) == (7, request.options, request.route)
    assert (record.partition, end.completion_tokens) == (partition_of(request.rid, PARTITIONS), 3)
    assert (await message_at(stand.bus, TEXT, record.first_position)).rid == request.rid
    assert (await message_at(stand.bus, TEXT, end.last_position)).texts == ["c"]
    assert record.received_time < record.accepted_time < end.timeline.first_token_time < end.finished_time
    assert (await second.http.delete(place)).status_code == 200
    assert (await second.http.delete("/v1/streams/cmpl-" + "0" * 24)).status_code == 404

    # Every gateway counts it, even one that starts after the gateway that served it has gone.
    async def counts(gateway):
        metrics = await gateway.metrics()
        names = (
            "request_success_total",
            "request_generation_tokens_sum",
            "time_to_first_token_seconds_count",
        )
        return [metrics[name] for name in names] == [2, 3, 2]

    assert await counts(first)
    await eventually(lambda: counts(second))
    await first.kill()

    async def is_alone():
        return (await second.metrics(stage="gateway"))["workers_ready"] == 1

    await eventually(is_alone)
    assert await counts(await stand.gateway())


async def test_a_drain_finishes_what_it_can_then_cuts_the_resumable_and_fails_the_plain(stand):
    first, second = await asyncio.gather(stand.gateway(drain_timeout=3), stand.gateway())
    (quick, finished), (plain, failed), (lasting, cut) = [
        await stand.begin(first, completion(stream=True, **kind)) for kind in ({}, {}, {"resumable": True})
    ]
    for request in (quick, plain, lasting):
        await stand.say(request, (0, 0, "a"))
    rest = arriving(cut)
    ((last_id, chunk),) = await take(rest, 1)
    first.process.terminate()

    async def refuses():
        try:
            (await asyncio.open_connection("127.0.0.1", first.port))[1].close()
        except ConnectionError:
            return True

    await eventually(refuses)
    await stand.say(quick, (0, 1, "b", STOP))
    assert text_of(events_of((await finished.aread()).decode())) == "ab"
    *_, (_, error), (_, done) = events_of((await failed.aread()).decode())
    assert (error["error"]["code"], done) == ("shutting_down", "[DONE]")
    with pytest.raises(httpx.TransportError):
        await anext(rest)
    assert await first.process.wait() == 0
    await stand.order(plain, AbortReq)
    await stand.say(lasting, (0, 1, "b", STOP))
    assert text_of(events_of((await second.resume(chunk["id"], last_id)).text)) == "b"
    assert (await outcome(stand, lasting)).kind == "completed"


async def test_too_many_choices_for_an_event_id_are_refused(stand):
    body = completion(prompt=["a"] * 3, n=128, background=True)
    response = await (await stand.gateway()).http.post(COMPLETIONS, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "background")
