import asyncio
import os

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save, save_file

from tests.infra.bus.test_client import one
from tests.stages.decoding.harness import markers_of, sentencepiece, smollm
from tests.support.messages import CARD, job, new_rid, rows
from tests.support.servers import eventually, running, take, wait_until
from tokenbus.infra.bus import JOBS, SAMPLED, identity
from tokenbus.infra.bus.identity import TENSORS, WEIGHTS, differences, has_unfinished_work, join
from tokenbus.infra.bus.partitions import describe_partitions, follow_partitions
from tokenbus.infra.errors import StartupError
from tokenbus.infra.runtime.heartbeat import Vitals, beat
from tokenbus.infra.settings import Settings
from tokenbus.stages.model import tensor_digests
from tokenbus.stages.model.fingerprint import describe_model, describe_prompting, describe_weights

pytestmark = pytest.mark.anyio

OLD, NEW = {"tokenizer": "old"}, {"tokenizer": "new"}


@pytest.fixture(autouse=True)
def brief_listening(monkeypatch):
    monkeypatch.setattr(identity, "LISTEN_TIME", 0.2)
    monkeypatch.setattr("tokenbus.infra.runtime.heartbeat.HEARTBEAT_INTERVAL", 0.01)


async def test_a_worker_that_differs_from_the_running_ones_is_refused(bus, monkeypatch):
    assert await join(bus, OLD)
    async with running(beat(bus, "executor", "old", CARD, Vitals)):
        assert not await join(bus, OLD | {WEIGHTS: "a"})
        assert not await join(bus, {})
        with pytest.raises(StartupError, match=r"tokenizer \(new, not old\) from the running workers"):
            await join(bus, NEW)
        with pytest.raises(StartupError, match=r"weights \(b, not a\)"):
            await join(bus, OLD | {WEIGHTS: "b"})
        monkeypatch.setitem(identity.VERSION, "message version", "99")
        with pytest.raises(StartupError, match="message version"):
            await join(bus, {})


async def test_the_partitions_change_only_when_nothing_runs_and_then_stay(bus):
    sixteen = describe_partitions(Settings(output_partitions=16))
    await join(bus, OLD)
    async with running(beat(bus, "executor", "old", CARD, Vitals)):
        await join(bus, OLD | describe_partitions(Settings(output_partitions=4)))
        with pytest.raises(StartupError, match=r"--output-partitions \(16, not 4\) from the running"):
            await join(bus, OLD | sixteen)
    async with running(follow_partitions(bus.link)):
        await join(bus, OLD | sixteen)
        await join(bus, OLD | describe_partitions(Settings()))
        await eventually(lambda: bus.streams.partitions == 16)


async def test_work_that_was_stored_without_a_number_of_partitions_keeps_four(bus):
    await join(bus, OLD)
    await bus.send(job())
    with pytest.raises(StartupError, match=r"\(16, not 4\) from the unfinished requests"):
        await join(bus, OLD | describe_partitions(Settings(output_partitions=16)))


async def test_unfinished_work_keeps_another_model_out(bus):
    await join(bus, OLD | {WEIGHTS: "a"})
    await bus.send(job())
    with pytest.raises(StartupError, match="unfinished requests"):
        await join(bus, NEW)
    await join(bus, OLD | {WEIGHTS: "b"})  # nothing has been sampled yet
    await take(bus.puller(JOBS).deliveries(one), 1)
    with pytest.raises(StartupError, match="unfinished requests"):
        await join(bus, OLD | {WEIGHTS: "c"})

    assert await differences(bus, OLD | {WEIGHTS: "b"}) == []
    assert await differences(bus, OLD | {WEIGHTS: "c"}) == ["weights (c, not b)"]
    assert await has_unfinished_work(bus)


@pytest.mark.parametrize(
    "change",
    [
        {"chat_template": "{{ messages }}"},
        {"thinking_token_budget": 5},
        {"min_answer_tokens": 5},
        {"reasoning_effort_budgets": {"low": 5}},
    ],
)
async def test_only_a_running_tokenizer_keeps_out_one_that_makes_other_jobs(bus, tmp_path, change):
    old, new = (OLD | describe_prompting(Settings(**flags), tmp_path) for flags in ({}, change))
    await join(bus, old)
    await bus.send(job())
    await bus.send(rows([new_rid()]))
    async with running(beat(bus, "tokenizer", "old", CARD, Vitals)):
        with pytest.raises(StartupError, match=next(iter(change)).replace("_", ".")):
            await join(bus, new)
    async with running(beat(bus, "executor", "old", CARD, Vitals)):
        await join(bus, new)
    assert (await bus.link.js.stream_info(bus.streams.stream(SAMPLED))).state.messages == 1


async def test_another_context_length_keeps_the_logs(bus):
    await join(bus, OLD | {"--max-model-len": "8", WEIGHTS: "a"})
    await bus.send(rows([new_rid()]))
    await join(bus, OLD | {"--max-model-len": "9", WEIGHTS: "b"})
    assert await differences(bus, {"--max-model-len": "8"}) == ["--max-model-len (8, not 9)"]
    assert (await bus.link.js.stream_info(bus.streams.stream(SAMPLED))).state.messages == 1


async def test_a_free_bus_goes_to_the_next_model_without_the_old_token_ids(bus):
    await join(bus, OLD)
    await bus.send(rows([new_rid()]))
    await asyncio.gather(*(join(bus, NEW) for _ in range(3)))
    assert (await bus.link.js.stream_info(bus.streams.stream(SAMPLED))).state.messages == 0
    await bus.send(job())
    with pytest.raises(StartupError, match="old, not new"):
        await join(bus, OLD)


def test_a_model_is_described_by_its_content(tmp_path):
    plain = describe_model(tmp_path, smollm(), CARD)

    def differences(vocab=None, **card):
        other = describe_model(tmp_path, vocab or smollm(), msgspec.structs.replace(CARD, **card))
        return [aspect for aspect in plain if plain[aspect] != other[aspect]]

    assert differences(source="/elsewhere") == []
    assert differences(sentencepiece()) == ["tokenizer"]
    assert differences(markers=markers_of()) == ["thinking markers", "thinking layout"]
    (tmp_path / "config.json").write_text('{"rope_theta": 5}')
    assert differences() == ["model configuration"]


def test_weights_differ_when_one_tensor_does_however_they_are_sharded(tmp_path):
    def describe(name, *shards):
        (tmp_path / name).mkdir()
        for number, shard in enumerate(shards):
            save_file(shard, tmp_path / name / f"{number}.safetensors")
        return describe_weights(Settings(), tmp_path / name)

    big, small = {"big": np.ones(100_000)}, {"small": np.ones(3)}
    assert describe("one", big | small) == describe("two", small, big)
    assert describe("tuned", big, {"small": np.zeros(3)}) != describe("same", big, small)
    (tmp_path / "one" / "0.safetensors").write_bytes(b"cut short")
    with pytest.raises(StartupError, match="damaged"):
        describe_weights(Settings(), tmp_path / "one")


@pytest.fixture
def embeddings(tmp_path, monkeypatch):
    """Writes them to one file, in place, with some rows swapped, and describes its folder."""

    def describe(*swapped, file="model.safetensors"):
        table = np.arange(400_000, dtype=np.float32).reshape(1000, -1)
        table[list(swapped)] = table[list(reversed(swapped))]
        (path := tmp_path / file).parent.mkdir(exist_ok=True)
        path.write_bytes(save({"embeddings": table}))
        os.utime(path, (0, 0))
        return describe_weights(Settings(), tmp_path)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return describe


@pytest.mark.parametrize("file", ["model.safetensors", "2_Dense/model.safetensors"])
async def test_an_executor_with_two_rows_swapped_is_refused(bus, embeddings, file):
    embeddings()
    await join(bus, embeddings(file=file))
    async with running(beat(bus, "executor", "old", CARD, Vitals)):
        await join(bus, embeddings(file=file))
        for swapped in ((0, 1), (998, 999)):
            with pytest.raises(StartupError, match="differs in its tensors"):
                await join(bus, embeddings(*swapped, file=file))


async def test_work_that_was_begun_under_a_sample_of_the_weights_is_taken_up(bus, embeddings):
    await join(bus, {WEIGHTS: embeddings()[WEIGHTS]})
    await bus.send(job())
    await take(bus.puller(JOBS).deliveries(one), 1)
    await join(bus, embeddings())
    with pytest.raises(StartupError, match=r"tensors .* unfinished requests"):
        await join(bus, embeddings(0, 1))


def test_a_file_is_hashed_again_only_when_it_has_changed(embeddings, tmp_path, monkeypatch):
    def later_than_the_last_write():
        (tmp_path / "clock").touch()
        return (tmp_path / "clock").stat().st_ctime_ns > (tmp_path / "model.safetensors").stat().st_ctime_ns

    monkeypatch.setattr(tensor_digests, "SETTLED_AFTER", -1)
    first = embeddings()
    with monkeypatch.context() as unread:
        unread.delattr(os, "pread")
        assert describe_weights(Settings(), tmp_path) == first
    wait_until(later_than_the_last_write)
    swapped = embeddings(0, 1)
    assert swapped[TENSORS] != first[TENSORS]
    [cache] = (tmp_path / "cache").glob("*/*/*")
    os.truncate(cache, 20)
    assert describe_weights(Settings(), tmp_path) == swapped
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    assert describe_weights(Settings(), tmp_path) == swapped
