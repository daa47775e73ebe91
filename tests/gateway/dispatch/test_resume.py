"""Wherever a client breaks off, what it has and what any gateway then sends add up to the one stream."""

import asyncio
import random
import subprocess
import sys
from itertools import chain
from pathlib import Path

import pytest

from tests.gateway.calls import chat, completion
from tests.gateway.stand import CRASH, STOP, arriving, events_of, row, text_of
from tests.support.servers import take
from tokenbus.gateway.api.openai.chat import ChatRenderer
from tokenbus.gateway.api.openai.render import View
from tokenbus.gateway.dispatch.resume import parse_event_id
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.http.sse import NumberedEvents
from tokenbus.infra.bus import TEXT
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.streams import ONGOING, RECORDS
from tokenbus.schemas.outputs import (
    BatchStrOutput,
    Extras,
    Logprob,
    PositionLogprobs,
    SampleStats,
    ToolCallDelta,
)

pytestmark = pytest.mark.anyio

RESUMABLE = {"stream": True, "resumable": True, "stream_options": {"include_usage": True}}
STATS = SampleStats(executor="e", cached_tokens=1, preemptions=0, queued_time=0, scheduled_time=0)


def scores(text):
    return [PositionLogprobs(token=Logprob(token_id=ord(c), logprob=-1.0, piece=c.encode())) for c in text]


def script(index, is_chat):
    """One choice's rows. The prompt's logprobs come in two rows of their own."""
    yield index, 0, "", Extras(stats=STATS, prompt_logprobs=scores("H"))
    yield index, 0, "", Extras(prompt_logprobs=scores("i"), prompt_offset=1)
    if index == 1:
        yield index, 0, "", STOP
        return
    yield (
        (index, 0, "", Extras(logprobs=scores("hm")), "hm", 2)
        if is_chat
        else (index, 0, "hé", Extras(logprobs=scores("hé")))
    )
    calls = [
        ToolCallDelta(index=0, id="call_1", name="f", arguments="{"),
        ToolCallDelta(index=0, arguments="}"),
    ]
    for offset, (text, call) in enumerate(zip("ab", calls, strict=True), 2):
        yield index, offset, text, Extras(logprobs=scores(text), tool_calls=[call] * is_chat), "", 2 * is_chat
    yield index, 4, "", STOP, "", 2 * is_chat


def added(old, new):
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict):
        return {key: added(old.get(key), new.get(key)) for key in old | new}
    return old + new


def joined(events):
    """Everything is concatenated, so that whatever is sent twice shows."""
    choices, others, envelopes = {}, [], set()
    for _, data in events:
        if data == "[DONE]" or not data.get("choices"):
            others.append(data)
            continue
        rest = dict(data)
        envelopes.add(tuple(rest.pop(key) for key in ("id", "object", "created", "model")))
        (choice,) = map(dict, rest.pop("choices"))
        if "delta" in choice:
            delta = choice["delta"] = dict(choice["delta"])
            delta["tool_calls"] = {call["index"]: call for call in delta.get("tool_calls", ())}
        index = choice.pop("index")
        choices[index] = added(choices.get(index), choice)
        others += [rest] if rest else []
    return choices, others, envelopes


@pytest.mark.parametrize(
    "body",
    [
        chat(n=3, logprobs=True, prompt_logprobs=0, return_token_ids=True),
        completion(prompt=["Hi", "Hi"], n=2, logprobs=0, echo=True, return_token_ids=True),
    ],
    ids=["chat", "completions"],
)
async def test_a_stream_broken_off_at_any_event_and_again_adds_up_to_the_same(stand, body):
    first, second = await asyncio.gather(stand.gateway(), stand.gateway())
    request, response = await stand.begin(first, body | RESUMABLE)
    count, is_chat, rng = request.n * len(request.prompts), "messages" in body, random.Random(0)
    scripts, sent = [list(script(index, is_chat)) for index in range(count)], []
    while scripts := [rows for rows in scripts if rows]:
        step = [rows.pop(0) for rows in scripts if rng.random() < 0.6]
        if step:
            sent += step
            await stand.say(request, *step)
            if rng.random() < 0.4:  # as after a detokenizer's death
                await stand.say(request, *sent[-rng.randint(1, 6) :])
            await first.http.get("/v1/models")  # so that not all is merged into one write
    events = events_of((await response.aread()).decode())
    name, expected = events[0][1]["id"], joined(events)
    assert response.headers["location"] == f"/v1/streams/{name}"
    assert len({last_id for last_id, _ in events} - {None}) == len(events) > 2 * count
    assert expected[1][-2]["usage"]["completion_tokens"] == 4 * (count - 1)
    if is_chat:
        call = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        assert expected[0][0]["delta"]["tool_calls"] == {0: call}
    else:
        assert expected[0][3]["text"] == "Hihéab"
        assert expected[0][3]["logprobs"]["text_offset"] == [0, 1, 2, 3, 4, 5]

    async def check(had, again):
        rest = events_of((await second.resume(name, had[-1][0] if had else None)).raise_for_status().text)
        assert joined(had + rest) == expected
        if again and rest:
            await check(had + rest[: rng.randint(1, len(rest))], again=False)

    await asyncio.gather(*(check(events[:cut], again=True) for cut in range(len(events) + 1)))
    await second.has("scans", 0)


@pytest.mark.parametrize("echo", [False, True])
@pytest.mark.parametrize("hidden", [False, True])
async def test_a_chat_chunk_has_one_kind_of_output_however_rows_were_merged(stand, echo, hidden):
    def kinds(events):
        deltas = [choice["delta"] for _, data in events[:-1] for choice in data["choices"]]
        return [sorted(delta.keys() & {"reasoning", "content", "tool_calls"}) for delta in deltas]

    gateway = await stand.gateway()
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So"}]
    body = chat(messages=messages, echo=echo, include_reasoning=not hidden, return_token_ids=True)
    call = Extras(tool_calls=[ToolCallDelta(index=0, id="call_1", name="f", arguments="{}")])
    rows = [(0, 0, "", None, "hé", 2), (0, 2, "a", None, "m", 3), (0, 4, "bc", call, "", 3), (0, 6, "", STOP)]
    for options in ({"stream": True}, RESUMABLE):
        request, response = await stand.begin(gateway, body | options)
        await stand.say(request, *rows)
        events = events_of((await response.aread()).decode())
        assert [kind for kind in kinds(events) if kind] == [["reasoning"], ["content"], ["tool_calls"]][
            hidden:
        ]
        choice = joined(events)[0][0]
        assert choice["delta"]["content"] == "So" * echo + "abc"
        assert choice["delta"].get("reasoning") == (None if hidden else "hém")
        assert choice["token_ids"] == list(map(ord, "hémabc"))

    for cut in range(1, len(events)):
        rest = events_of((await gateway.resume(events[0][1]["id"], events[cut - 1][0])).text)
        assert joined(events[:cut] + rest) == joined(events)
        assert all(len(kind) <= 1 for kind in kinds(rest))


async def test_text_sent_ahead_of_its_tokens_is_left_out_of_smaller_deltas_too(stand):
    gateway = await stand.gateway()
    call = Extras(tool_calls=[ToolCallDelta(index=0, id="call_1", name="f", arguments="{}")])
    rows = [(0, 0, "", None, "hé"), (0, 2, "a", None, "m"), (0, 4, "b", None, "n"), (0, 6, "c", call)]
    rows.append((0, 7, "", STOP))
    request, response = await stand.begin(gateway, chat(stream=True, resumable=True))
    await stand.say(request, *rows)
    events = events_of((await response.aread()).decode())
    record = await find_record(stand.bus, request.rid)

    for cut in (2, 3):  # after the reasoning, and after the content
        point = parse_event_id(record.secret, events[cut - 1][0])
        state = ReqState(record)
        state.resume_at(point.position, point.marks)
        rest = NumberedEvents(state, ChatRenderer(View(), state, events[0][1]["model"]), b"", point)
        sent = b""
        for fields in rows:
            one = row(request, *fields)
            texts = one.texts[0], one.reasonings[0]
            state.on_row(state.samples[0], 1, one.offsets[0], one.token_ids[0], *texts, 0, one.extras[0])
            sent += rest.take()
        assert joined(events[:cut] + events_of((sent + rest.last()).decode())) == joined(events)


async def test_bad_ids_failures_and_the_end_of_retention_are_explicit(stand):
    gateway = await stand.gateway()
    streams = []
    for body in (RESUMABLE, RESUMABLE, {"stream": True}):
        request, response = await stand.begin(gateway, completion(**body))
        await stand.say(request, (0, 0, "ab"))
        await stand.say(request, (0, 2, "c"), (0, 3, "", CRASH))
        streams.append(events_of((await response.aread()).decode()))
    events, other, plain = streams
    name, good = events[0][1]["id"], events[0][0]
    assert (text_of(events), events[-2][1]["error"]["message"]) == ("abc", "It broke.")
    for cut in range(1, len(events) + 1):
        rest = events_of((await gateway.resume(name, events[cut - 1][0])).text)
        assert joined(events[:cut] + rest) == joined(events)

    altered = [good[:at] + ("A" if good[at] != "A" else "B") + good[at + 1 :] for at in range(len(good))]
    for bad in ("0", "-1", "=", "é".encode(), "A" * 5000, good[:-1], good + "A", other[0][0], *altered):
        response = await gateway.resume(name, bad)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "Last-Event-ID")
    assert {last_id for last_id, _ in plain} == {None}
    for unknown in (plain[0][1]["id"], "cmpl-" + "0" * 24, "cmpl-*", "x", name.replace("cmpl", "chatcmpl")):
        assert (await gateway.resume(unknown)).status_code == 404

    await stand.bus.link.js.purge_stream(stand.bus.streams.stream(ONGOING))
    for log, status in ((TEXT, 410), (RECORDS, 404)):
        await stand.bus.link.js.purge_stream(stand.bus.streams.stream(log))
        assert [(await gateway.resume(name, last)).status_code for last in (None, good)] == [status] * 2


async def test_clients_of_a_dead_gateway_share_a_scan_that_starts_where_they_broke_off(stand):
    first, second = await asyncio.gather(stand.gateway(), stand.gateway())
    clients, old, missed = 64, 200, 100
    body = completion(**RESUMABLE)
    begun = [await stand.begin(first, body) for _ in range(clients)]

    async def step(offset, extras=None):
        await stand.bus.send(BatchStrOutput.concat([row(one, 0, offset, "x", extras) for one, _ in begun]))

    async def read(response):
        had = []
        async for event in arriving(response):
            had.append(event)
            if len(text_of(had)) == old + 1:
                break
        return had

    reading = asyncio.gather(*(read(response) for _, response in begun))
    await stand.bus.send(BatchStrOutput.concat([row(one, 0, 0, "x") for one, _ in begun]))
    for offset in range(1, old):  # Only the first client's rows, to make the log long cheaply.
        await stand.say(begun[0][0], (0, offset, "x"))
    await stand.bus.send(BatchStrOutput.concat([row(one, 0, 1, "x" * (old - 1)) for one, _ in begun[1:]]))
    await first.http.get("/v1/models")
    await step(old)
    had = await reading
    await first.kill()
    for offset in range(old + 1, old + missed):
        await step(offset)

    async def received():
        return (await second.metrics(stage="gateway", event="received"))["bus_messages_total"]

    before = await received()
    calls = (second.resume(events[0][1]["id"], events[-1][0]) for events in had)
    resuming = asyncio.gather(*calls)
    await second.has("readers", clients)
    await step(old + missed, STOP)
    for events, response in zip(had, await resuming, strict=True):
        assert text_of(chain(events, events_of(response.text))) == "x" * (old + missed + 1)
    assert await received() - before < clients * missed / 6


async def test_a_background_request_gives_its_id_at_once_and_its_reply_on_any_gateway(stand):
    first, second = await asyncio.gather(stand.gateway(), stand.gateway())
    request, response = await stand.begin(first, chat(background=True))
    await response.aread()
    name, point = response.json()["id"], response.headers["location"]
    assert (response.status_code, point) == (202, f"/v1/streams/{name}")
    await stand.say(request, (0, 0, "ab"))
    async with first.http.stream("GET", point) as live:
        assert text_of(await take(arriving(live), 2)) == "ab"
    await first.kill()
    await stand.say(request, (0, 2, "c", STOP))
    reply = (await second.http.get(point, params={"stream": "false"})).json()
    assert (reply["id"], reply["object"]) == (name, "chat.completion")
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]) == ("abc", 5)
    assert (await second.http.get(point, params={"stream": "maybe"})).status_code == 400
    assert (await second.http.post(f"{point}/end_thinking")).status_code == 404


async def test_the_example_client_outlives_its_gateway(stand):
    gateway = await stand.gateway()
    example = Path(__file__).parents[3] / "examples" / "reconnect.py"
    words = (sys.executable, example, f"http://127.0.0.1:{gateway.port}", "Hi")
    client = await asyncio.create_subprocess_exec(*words, stdout=subprocess.PIPE, env={"no_proxy": "*"})
    stand.stack.callback(lambda: client.returncode is None and client.kill())
    request = await stand.next_request()
    await stand.accept(request)
    await stand.say(request, (0, 0, "one "))
    assert await client.stdout.readexactly(4) == b"one "
    await gateway.kill()
    await stand.say(request, (0, 4, "two "))
    await stand.gateway(gateway.port)
    await stand.say(request, (0, 8, "three", STOP))
    assert (await client.stdout.read(), await client.wait()) == (b"two three\n", 0)
