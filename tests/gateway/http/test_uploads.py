"""The room for bodies counts what they take, and is shared fairly."""

import asyncio
import json
import tracemalloc

import pytest
from starlette.requests import Request

from tests.support.messages import tokenize_request
from tokenbus.gateway.errors import ApiError
from tokenbus.gateway.http.json_body import read_fields
from tokenbus.gateway.http.uploads import HUGE_BYTES, LARGE_BYTES, SHARE, Share, Uploads
from tokenbus.gateway.limits import BODY_ROOM_BYTES
from tokenbus.schemas.codec import encode

pytestmark = pytest.mark.anyio


async def read(body, share):
    chunks = (body[start : start + 2**16] for start in range(0, len(body) + 1, 2**16))

    async def receive():
        chunk = next(chunks)
        return {"type": "http.request", "body": chunk, "more_body": len(chunk) == 2**16}

    SHARE.set(share)
    headers = [(b"content-length", b"%d" % len(body))]
    return await read_fields(Request({"type": "http", "headers": headers}, receive))


@pytest.mark.parametrize("size", [LARGE_BYTES // 2, 2 * LARGE_BYTES])
@pytest.mark.parametrize(("last", "escaped"), [("a", False), ("é", False), ("🙂", False), ("🙂", True)])
async def test_a_share_covers_what_its_body_takes_on_the_way_to_the_bus(size, last, escaped):
    text, share = "a" * size + last, Share(Uploads(None), "")
    body = json.dumps({"prompt": text}, ensure_ascii=escaped).encode()
    tracemalloc.start()
    try:
        fields = await read(body, share)
        encode(tokenize_request(fields["prompt"]))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert fields == {"prompt": text}
    assert peak <= share.size <= 4 * peak


@pytest.mark.parametrize(
    "value",
    ["1e400", "NaN", '"\\ud800"', "1" * 30, "-0", "5.0", '{"a": 1, "a": 2}', "[" * 200 + "]" * 200, "[1,]"],
)
async def test_a_large_body_is_read_like_a_small_one(value):
    async def outcome(padding):
        try:
            return repr(
                await read(
                    f'{{"value": {value}, "more": 1{" " * padding}}}'.encode(), Share(Uploads(None), "")
                )
            )
        except ApiError as error:
            return error.failure.status, error.failure.message.partition(", before")[0]

    assert await outcome(LARGE_BYTES) == await outcome(0)


async def test_huge_bodies_leave_room_for_others_and_tenants_take_turns_to_overdraw():
    uploads, order = Uploads(None), []
    huge = json.dumps({"prompt": "a" * HUGE_BYTES}).encode()

    async def upload(tenant):
        await read(huge, share := Share(uploads, tenant))
        order.append(tenant)
        share.give_back()

    await (filler := Share(uploads, "a")).grow_to(BODY_ROOM_BYTES // 2)
    await read(huge, first := Share(uploads, "a"))
    waiting = asyncio.gather(*map(upload, "aaab"))
    await read(json.dumps({"prompt": "a" * LARGE_BYTES}).encode(), modest := Share(uploads, "a"))
    assert (order, uploads.used) == ([], filler.size + first.size + modest.size)
    first.give_back()
    await waiting
    assert order == list("baaa")
    filler.give_back(), modest.give_back()
    assert uploads.used == 0
