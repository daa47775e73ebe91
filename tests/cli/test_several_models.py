"""The debugging commands on a broker that has several models, and requests that are not plain text."""

import pytest
from msgspec.structs import replace

from tests.cli.debugging import json_of, refusal_of, tokenbus
from tests.support.messages import ROUTE, job, new_rid, request_record, rows
from tests.support.servers import Broker, own_bus
from tokenbus.schemas.ids import label_key
from tokenbus.schemas.pooling import BatchEmbeddingOutput
from tokenbus.schemas.records import LabelRecord

pytestmark = pytest.mark.anyio


@pytest.fixture
def url():
    with Broker() as broker:
        yield broker.url


async def test_a_busy_model_does_not_keep_the_others_from_being_purged(url):
    for model, message in {"a": job(), "b": rows([new_rid()]), "c": job()}.items():
        async with own_bus(url, model=model) as bus:
            await bus.send(message)
    done = tokenbus("purge", "--yes", "--wait", 3, "--nats-url", url)
    assert done.returncode == 1 and "Nothing of a or c was erased" in done.stderr
    left = [len(json_of("tail", "all", "--no-follow", "--model", name, "--nats-url", url)) for name in "abc"]
    assert left == [1, 0, 1]


async def test_a_name_may_look_like_a_file_and_is_not_followed_in_just_one_of_its_models(url):
    for model in "ab":
        async with own_bus(url, model=model) as bus:
            await bus.send(record := request_record())
            await bus.send(LabelRecord(rid=record.rid, route=ROUTE, key=label_key("in/7.json")))
    assert "--model with one of a, b" in refusal_of("tail", "--request", "in/7.json", "--nats-url", url)
    assert "2 requests have this name" in tokenbus("trace", "in/7.json", "--nats-url", url).stderr
    [trace] = json_of("trace", "in/7.json", "--model", "b", "--nats-url", url)
    assert trace["id"] == "cmpl-" + record.rid


async def test_vectors_are_shown_by_their_size_and_a_verdict_on_one_line(url):
    rids, vectors = [new_rid(), new_rid()], [b"\xff" * 12, b"\xff" * 8]
    async with own_bus(url, model="m" * 60) as bus:
        columns = {"routes": [ROUTE] * 2, "vectors": vectors, "prompt_tokens": [[1], [1]]}
        await bus.send(BatchEmbeddingOutput(rids=rids, **columns))
        await bus.send(replace(job(), input_embeds=b"\xff" * 24))
    first, second, last = tokenbus("tail", "all", "--no-follow", "--nats-url", url).stdout.splitlines()
    assert [first.split()[3:], second.split()[3:]] == [[rids[0], "3", "numbers"], [rids[1], "2", "numbers"]]
    assert '"input_embeds": "6 numbers"' in last

    words = ("backlog", "--since", "1m", "--nats-url", url)
    title, *_, verdict, blank = tokenbus(*words, env={"COLUMNS": "20"}).stdout.splitlines()
    assert title.startswith("m" * 60) and not blank
    assert verdict.split(":")[0] == json_of(*words)[0]["verdict"]["text"].split(":")[0]
