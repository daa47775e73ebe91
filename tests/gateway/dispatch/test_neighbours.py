"""At the gateway, what one client sends or abandons does not close the way for another."""

import asyncio

import pytest

from tests.gateway.calls import COMPLETIONS, completion
from tests.support.servers import eventually
from tokenbus.infra.bus import notices
from tokenbus.schemas.records import Withdrawal

pytestmark = pytest.mark.anyio


async def test_keys_have_their_own_subqueues_and_one_cannot_take_the_share_of_another(stand):
    gateway, calls = await stand.gateway(api_key="first-key\nsecond-key", max_concurrent_requests=4), []

    def post(key):
        return gateway.http.post(COMPLETIONS, json=completion(), headers={"authorization": f"Bearer {key}"})

    for key, subqueue, admitted in (("first-key", 0, 4), ("second-key", 1, 2)):
        for _ in range(admitted):
            calls.append(asyncio.create_task(post(key)))
            assert (await stand.next_request(subqueue)).subqueue == subqueue
        assert (await post(key)).status_code == 429
    for call in calls:
        call.cancel()


async def test_workers_hear_of_a_request_whose_client_left_unless_it_can_be_resumed(stand):
    gateway, heard = await stand.gateway(), []
    async with notices.listening(stand.bus, heard.append):
        _, resumable = await stand.begin(gateway, completion(stream=True, resumable=True))
        accepted, response = await stand.begin(gateway, completion(stream=True))
        unread, head = await stand.post(gateway, completion())
        await resumable.aclose()
        await response.aclose()
        head.cancel()

        def withdrawn():
            return {rid for notice in heard if isinstance(notice, Withdrawal) for rid in notice.rids}

        await eventually(lambda: len(withdrawn()) >= 2)
        assert withdrawn() == {accepted.rid, unread.rid}
