import asyncio
import json
import signal
from contextlib import asynccontextmanager
from functools import partial
from subprocess import PIPE

import pytest

from tests.cli.debugging import HOSTILE, is_harmless, json_of, refusal_of, tokenbus
from tests.support.messages import job, new_rid, rows, tokenize_request
from tests.support.servers import TOKENBUS, environment, own_bus
from tokenbus.infra.bus import REQUESTS
from tokenbus.schemas.outputs import BatchStrOutput

pytestmark = pytest.mark.anyio


def text_rows(rids, text):
    columns = {"texts": [text] * len(rids), "reasonings": [""] * len(rids)}
    return rows(rids, kind=BatchStrOutput, reasoning_tokens=[0] * len(rids), **columns)


@asynccontextmanager
async def tailing(broker, bus, *words):
    words = ("tail", "--nats-url", broker, "--model", bus.streams.model, *words)
    process = await asyncio.create_subprocess_exec(
        *TOKENBUS, *words, stdout=PIPE, stderr=PIPE, env=environment(), limit=2**23
    )
    try:
        async with asyncio.timeout(60):
            assert b"Following" in await process.stderr.readline()
            yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_it_shows_new_messages_of_any_size_and_leaves_a_queues_to_its_workers(broker, bus):
    async def two():
        return 2

    await bus.send(text_rows([new_rid()], "old"))
    async with tailing(broker, bus, "requests", "text", "--json") as tail:
        sent = [tokenize_request("small"), tokenize_request("x" * 2**21)]
        for request in sent:
            await bus.send(request)
        position = await bus.send(text_rows([new_rid()], "new"))
        lines = [json.loads(await tail.stdout.readline()) for _ in range(3)]
        tail.send_signal(signal.SIGINT)
        assert (await tail.communicate(), tail.returncode) == ((b"", b""), 130)
    shown = [line["message"]["prompt"]["text"] for line in lines if line["stream"] == "requests"]
    assert shown == [request.prompt.text for request in sent]
    (text,) = (line for line in lines if line["stream"] == "text")
    assert (text["position"], text["message"]["texts"]) == (position, ["new"])
    deliveries = bus.puller(REQUESTS).deliveries(two)
    taken = [await anext(deliveries) for _ in sent]
    await deliveries.aclose()
    assert [(one.message, one.count) for one in taken] == [(request, 1) for request in sent]


async def test_it_ends_quietly_when_its_reader_has_gone(broker, bus):
    for _ in range(3):
        await bus.send(text_rows([new_rid() for _ in range(2000)], "word"))
    tail = f"{' '.join(TOKENBUS)} tail --nats-url {broker} --model {bus.streams.model} --no-follow"
    shell = await asyncio.create_subprocess_shell(
        f"({tail}; echo $? >&2) | head -n 1", stdout=PIPE, stderr=PIPE, env=environment()
    )
    line, status = await shell.communicate()
    assert line.endswith(b'@0 [7] text="word"\n') and status == b"0\n"


async def test_what_is_stored_comes_in_order_of_time_and_escapes_stay_text(broker):
    async with own_bus(broker, model=f"model {HOSTILE}") as bus:
        for message in (tokenize_request(HOSTILE), text_rows([new_rid()], HOSTILE), job(priority=1)):
            await bus.send(message)
    flags = ("--nats-url", broker, "--model", bus.streams.model)
    lines = json_of("tail", "all", "--no-follow", *flags)
    assert [line["stream"] for line in lines] == ["requests", "text", "priority-jobs"]
    assert lines[0]["message"]["prompt"]["text"] == lines[1]["message"]["texts"][0] == HOSTILE

    run = partial(tokenbus, env={"COLUMNS": "200"})
    outputs = [
        run("tail", "all", "--no-follow", *flags).stdout,
        run("backlog", "--since", "1m", *flags).stdout,
        run("backlog", "--since", "1m", "--json", *flags).stdout,
        run("purge", "--yes", "--force", *flags).stdout,
        refusal_of("tail", "--nats-url", broker, "--model", "absent"),
    ]
    for output in outputs:
        assert is_harmless(output) and "[bold red]x[/]:smile:" in output
