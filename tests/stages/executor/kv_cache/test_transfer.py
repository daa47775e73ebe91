"""A prompt's cache goes from one engine to another, through the real port: on the GPU where there is one."""

import http.client
import socket
import threading
from contextlib import ExitStack, closing
from functools import partial
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.stages.executor.harness import (
    DEVICE,
    EXACT_DTYPE,
    Recorder,
    make_engine,
    make_job,
    random_tokens,
    run,
    same_bits,
    save_model,
)
from tests.stages.executor.latents import save_latent
from tests.stages.executor.lora.test_engine import Zoo
from tests.stages.executor.parallel.threads import split_engine
from tests.stages.executor.speculation.heads import save_with_head
from tests.stages.executor.test_engine import logprobs_of
from tests.stages.executor.windowed import save_windowed
from tests.stages.tokenizer.models import Served
from tests.support.images import chat_of, picture, save_tiny
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings, SpeculativeConfig
from tokenbus.schemas.outputs import TransferStats
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.io.commands import Prefill, ReceivedCache
from tokenbus.stages.executor.kv_cache import transfer
from tokenbus.stages.executor.kv_cache.transfer import TransferServer, fetch
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.scheduler.sequence import Sequence
from tokenbus.stages.executor.worker import staging

HOT = {"temperature": 6.0}
SCORED = LogprobParams(top=2)
POOLED = {"disaggregation_mode": "decode", "max_num_batched_tokens": 40}
WINDOWS = {"use_sliding_window": True, "sliding_window": 24, "layer_types": ["sliding_attention"] * 2}
MODELS = {
    "dense": save_model,
    "windows only": partial(save_model, **WINDOWS),
    "gemma": partial(save_windowed, kind="gemma"),
    "latent": partial(save_latent, kind="glm-5.2"),
    "hybrid": save_with_head,
}
KINDS = {
    "full": ("dense", {}),
    "fp8": ("dense", {"kv_cache_dtype": "fp8"}),
    "no prefix cache": ("dense", {"enable_prefix_caching": False}),
    "transformers": ("dense", {"model_impl": "transformers", "dtype": "float64", "device": "cpu"}),
    "draft model": ("dense", {}),
    "windows only": ("windows only", {}),
    "packed windows": ("gemma", {}),
    "latent with an indexer": ("latent", {}),
    "state with a head": ("hybrid", {}),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    def folder_of(name):
        if not (folder := root / name).exists():
            MODELS[name](folder)
        return folder

    root = tmp_path_factory.mktemp("models")
    return folder_of


@pytest.fixture(scope="module")
def port():
    with TransferServer("127.0.0.1", 0) as server:
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(staging, "PAGE_BYTES", 60_000)


def receive(port, prefill, decode, job, preempt_after=0):
    """Have one engine prefill the job, and bring the cache into the main memory of the other."""
    prompt, kv = Sequence(job.rid, job, 0), decode.prefix_cache
    prefill.add_prefill(Prefill("key", job, 1, first := kv.first_lacking(prompt)))
    for _ in range(preempt_after):
        prefill.step()
    prefill.scheduler.preempt_all()
    assert not Recorder(prefill).finish(), "it has nothing to report"
    blocks = decode.worker.staging.allocate(kv.transfer_size(prompt, first))
    assert fetch(port.offer(prefill.prefilled.pop().blocks), blocks, threading.Event()) is None
    return ReceivedCache(
        first, blocks, 0, 0, 0, TransferStats(executor="", prefilled_time=0, bytes=0, seconds=0)
    )


def add(engine, job, cache):
    engine.add(job, 1)
    engine.add_cache([sample.rid for sample in job.samples], cache)


def assert_like_one_engine(port, prefill, decode, jobs):
    """Each job joins while the ones before it decode."""
    recorder = Recorder(decode)
    for job in jobs:
        add(decode, job, receive(port, prefill, decode, job))
        recorder.step()
    results = recorder.finish()
    assert (
        decode.stats().prefill_tokens == prefill.stats().generation_tokens == len(decode.worker.staging) == 0
    )
    prefill.flush_cache()
    rids = [sample.rid for job in jobs for sample in job.samples]
    device = decode.worker.runner.model.device.type
    for rid, expected in zip(rids, run(prefill, jobs), strict=True):
        assert results[rid].tokens == expected.tokens
        assert logprobs_of(results[rid]) == same_bits(logprobs_of(expected), device)


def prompts_that_end_anywhere():
    """At a block's end, a token later, and within a block. The later ones begin like the first."""
    text = random_tokens(100, 1)
    prompts = [text[:65], text[:50] + text[:30], text[:87], text[:65], text[:2]]
    return [
        make_job(prompt, 6, range(1 + (index == 2)), HOT, logprobs=SCORED)
        for index, prompt in enumerate(prompts)
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cache_gives_the_tokens_of_one_engine(kind, folder_of, port):
    model, settings = KINDS[kind]
    if kind == "draft model":
        settings = {
            "speculative_config": SpeculativeConfig(method="draft_model", model=str(folder_of(model)))
        }
    prefill, decode = (make_engine(folder_of(model), **POOLED | settings) for _ in range(2))
    if decode.scheduler.drafts:
        decode.scheduler.drafts.choose = lambda *_: 3
    assert_like_one_engine(port, prefill, decode, prompts_that_end_anywhere())
    if kind == "draft model":  # The model drafts for itself, which fails without the prompt's cache.
        assert decode.stats().accepted_tokens == decode.stats().draft_tokens > 0


@pytest.mark.parametrize("model", ["gemma", "hybrid"])
def test_preemption_on_either_side_changes_nothing(model, folder_of, port):
    build = partial(make_engine, folder_of(model), max_model_len=128, **POOLED)
    prefill, decode = build(), build(num_gpu_blocks_override=8 if model == "gemma" else 24)
    jobs = [make_job(random_tokens(61, seed), 12, range(2), HOT) for seed in range(4)]
    for steps, job in enumerate(jobs):  # The second step launches the save.
        add(decode, job, receive(port, prefill, decode, job, preempt_after=steps))
    results = Recorder(decode).finish()
    assert decode.stats().preemptions and not len(decode.worker.staging)
    tokens = [results[sample.rid].tokens for job in jobs for sample in job.samples]
    assert tokens == [result.tokens for result in run(build(), jobs)]


def test_each_rank_gets_its_share(folder_of, port):
    with ExitStack() as stack:
        build = partial(make_engine, folder_of("dense"))
        prefill, decode = (stack.enter_context(split_engine(build, 2, **POOLED)) for _ in range(2))
        assert_like_one_engine(port, prefill, decode, prompts_that_end_anywhere()[:3])


def test_adapters_and_salts_keep_their_caches_apart(tmp_path, port):
    zoo = Zoo(tmp_path, configs={"one": {}})
    prefill, decode = zoo.engine(**POOLED), zoo.engine(**POOLED)
    jobs = zoo.jobs(["one", None], max_tokens=4) + zoo.jobs([None], max_tokens=4, cache_salt="other")
    assert_like_one_engine(port, prefill, decode, jobs)
    assert receive(port, prefill, decode, jobs[1]).first_block == 2
    assert receive(port, prefill, decode, replace(jobs[1], cache_salt="a third")).first_block == 0


def test_images_are_encoded_only_where_they_are_prefilled(tmp_path, port):
    served = Served(save_tiny(tmp_path))
    sizes = Settings(device=DEVICE, dtype=EXACT_DTYPE, block_size=16, num_gpu_blocks_override=64, **POOLED)
    card = replace(served.card, max_model_len=512)
    prefill, decode = (
        load_engine(sizes, card, served.folder, served.vocab, name="", progress=lambda _: None)
        for _ in range(2)
    )
    decode.worker.runner.images._encode = None
    asked = [served.job(chat_of("Look.", picture(seed))) for seed in range(2)]
    jobs = [make_job(one.input_ids, 4, tiles=one.tiles, logprobs=SCORED) for one in asked]
    assert_like_one_engine(port, prefill, decode, jobs)


def test_a_cache_whose_start_is_gone_meanwhile_is_dropped(folder_of, port):
    prefill, decode = (make_engine(folder_of("dense"), **POOLED) for _ in range(2))
    job = make_job(random_tokens(90, 0), 4)
    run(decode, [make_job(job.input_ids[:40], 1)])
    add(decode, job, receive(port, prefill, decode, job))
    decode.flush_cache()
    assert Recorder(decode).finish()[job.rid].tokens == run(prefill, [job])[0].tokens
    assert (decode.stats().prefill_tokens, len(decode.worker.staging)) == (40 + 90, 0)


def test_main_memory_is_bounded(folder_of, monkeypatch):
    monkeypatch.setattr(staging, "available_bytes", lambda *_: 0)
    engine = make_engine(folder_of("dense"), **POOLED)
    engine.add_prefill(Prefill("key", make_job(random_tokens(40, 0)), 1, 0))
    Recorder(engine).finish()
    assert [result.blocks for result in engine.prefilled] == [None]


def test_executors_that_would_compute_other_bits_differ_in_their_format(folder_of, tmp_path):
    def format_of(folder=None, **settings):
        return make_engine(folder or folder_of("dense"), **POOLED | settings).worker.staging.cache_format

    save_model(tmp_path, "Qwen3", intermediate_size=128)
    others = [{"dtype": "float32"}, {"kv_cache_dtype": "fp8"}, {"block_size": 32}, {"folder": tmp_path}]
    assert len({format_of(), *(format_of(**other) for other in others)}) == 1 + len(others)
    assert format_of() == format_of(max_num_seqs=3, num_gpu_blocks_override=99, speculative_ngram=2)


def bulk(data):
    return SimpleNamespace(buffers=lambda: [memoryview(data)])


def test_the_port_gives_a_cache_once_and_only_for_its_secret(port):
    ticket, into, never = port.offer(bulk(b"cache")), bytearray(5), threading.Event()
    with closing(http.client.HTTPConnection(ticket.host, ticket.port)) as connection:
        connection.request("GET", "/")
        reply = connection.getresponse()
        assert (reply.status, reply.read()) == (401, b"")
    assert "401" in fetch(replace(ticket, secret=ticket.secret[:-1]), bulk(into), never)
    assert (fetch(ticket, bulk(into), never), into) == (None, b"cache")
    assert "401" in fetch(ticket, bulk(into), never)
    port.withdraw(withdrawn := port.offer(bulk(b"other")))
    assert "401" in fetch(withdrawn, bulk(into), never)
    assert "6 bytes" in fetch(port.offer(bulk(b"longer")), bulk(into), never)
    assert into == b"cache"


def test_idle_connections_are_bounded_and_keep_nobody_out(port, monkeypatch):
    monkeypatch.setattr(transfer, "SOCKET_TIMEOUT", 60)
    monkeypatch.setattr(transfer, "MAX_STRANGERS", 2)
    ticket = port.offer(bulk(b"cache"))
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection((ticket.host, ticket.port), 30)) for _ in range(2)
        ]
        assert fetch(ticket, bulk(bytearray(5)), threading.Event()) is None
        assert idle[0].recv(1) == b""


def test_an_address_that_cannot_be_served_is_refused(port):
    with pytest.raises(StartupError, match="no one address"):
        TransferServer("0.0.0.0", 0)
    with pytest.raises(StartupError, match="another --transfer-port"):
        TransferServer(*port.server_address)
