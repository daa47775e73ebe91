"""What healthy workers never send."""

import pytest

from tests.gateway.calls import chat
from tests.gateway.stand import CRASH, events_of, text_of
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import sample_id

pytestmark = pytest.mark.anyio


async def answer(stand, body, rows):
    """Send `rows` of (offset, text, extras) for the first choice, with a late and repeated verdict."""
    request, head = await stand.post(await stand.gateway(), body)
    for fields in rows:
        await stand.say(request, (0, *fields))
        await stand.accept(request)
    response = await head
    await response.aread()
    return request, response


async def test_a_gap_is_an_error_event_after_the_good_text_and_aborts_the_request(stand):
    request, response = await answer(stand, chat(stream=True, n=2), [(0, "a"), (0, "a"), (1, "b"), (3, "d")])
    *parts, (_, error), (_, done) = events_of(response.text)
    assert (text_of(parts), error["error"]["code"], done) == ("ab", "stream_gap", "[DONE]")
    assert (await stand.order(request, AbortReq)).rids == [sample_id(request.rid, index) for index in (0, 1)]


async def test_a_failed_choice_fails_a_whole_reply_with_its_status_and_stops_them_all(stand):
    request, response = await answer(stand, chat(n=2), [(0, "a"), (1, "", CRASH)])
    assert (response.status_code, response.json()["error"]["message"]) == (500, "It broke.")
    assert len((await stand.order(request, AbortReq)).rids) == 2


async def test_health_names_the_stages_that_are_silent(stand):
    response = await (await stand.gateway()).http.get("/health")
    assert response.status_code == 503
    assert response.json()["problems"] == dict.fromkeys(
        ("executor", "output-processor", "detokenizer"), "silent"
    )
