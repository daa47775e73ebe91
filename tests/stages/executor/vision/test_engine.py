"""Images in an engine that is driven directly: on the GPU where there is one."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.stages.executor.harness import DEVICE, EXACT_DTYPE, Recorder, make_job, random_tokens, run
from tests.stages.executor.parallel.threads import split_engine
from tests.stages.tokenizer.models import Served
from tests.support.images import TILE_TOKENS, Reference, chat_of, picture, save_tiny
from tokenbus.infra.settings import Settings
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.vision import encoder

GREEDY = {"temperature": 0}
ASKED = ["Look at these two, and say how they differ.", picture(0), "and", picture(1, (200, 50)), "Well?"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(save_tiny(tmp_path_factory.mktemp("idefics3")))


@pytest.fixture(scope="module")
def served(reference):
    return Served(reference.folder)


@pytest.fixture
def engine_with(served):
    def build(context=512, ranks=None, **settings):
        sizes = {"block_size": 16, "max_num_seqs": 8, "num_gpu_blocks_override": 256}
        chosen = Settings(**{"device": DEVICE, "dtype": EXACT_DTYPE} | sizes | settings)
        card = replace(served.card, max_model_len=context)
        return load_engine(
            chosen, card, served.folder, served.vocab, name="test", progress=lambda _: None, ranks=ranks
        )

    return build


@pytest.fixture
def job_with(served):
    def build(*content, max_tokens=12, **fields):
        job = served.job(chat_of(*content))
        fields = {"sampling": GREEDY, "logprobs": LogprobParams()} | fields
        return make_job(job.input_ids, max_tokens, tiles=job.tiles, **fields)

    return build


@pytest.fixture
def encoded(monkeypatch):
    """An entry for each tile that is sent to the device."""
    calls, upload = [], encoder.upload_into
    monkeypatch.setattr(encoder, "upload_into", lambda *given: calls.append(upload(*given)))
    return calls


def logprobs_of(result):
    return [at.token.logprob for at in result.logprobs]


def check_same(result, wanted):
    assert result.tokens == wanted.tokens
    np.testing.assert_allclose(logprobs_of(result), logprobs_of(wanted), atol=0 if DEVICE == "cuda" else 1e-6)


def cached(result):
    return result.extras[0].stats.cached_tokens


def test_it_matches_transformers(engine_with, job_with, reference):
    [result] = run(engine_with(), [job_with(*ASKED)])
    if DEVICE == "cpu":
        reference.check(ASKED, result.tokens, logprobs_of(result))
    else:  # bfloat16 may pick another token where two are close
        wanted = reference.logprobs(ASKED, result.tokens)[range(len(result.tokens)), result.tokens]
        np.testing.assert_allclose(logprobs_of(result), wanted, atol=0.25)


def test_two_ranks_give_what_one_gives(engine_with, job_with):
    [alone] = run(engine_with(), [job_with(*ASKED)])
    with split_engine(engine_with, 2) as engine:
        check_same(run(engine, [job_with(*ASKED)])[0], alone)


@pytest.mark.parametrize("settings", [{"max_num_batched_tokens": 11}, {"speculative_ngram": 3}], ids=str)
def test_chunks_drafts_and_company_change_nothing(engine_with, job_with, encoded, settings):
    [alone] = run(engine_with(), [job_with(*ASKED)])
    encoded.clear()
    jobs = [make_job(random_tokens(20, 1), 60), job_with(picture(2)), job_with(*ASKED, seeds=(1, 2, 3))]
    for result in run(engine_with(**settings, enable_prefix_caching=False), jobs)[2:]:
        check_same(result, alone)
    assert len(encoded) == len(jobs[1].tiles) + len(jobs[2].tiles)


def test_different_images_share_no_kv_and_the_same_image_does(engine_with, job_with, encoded):
    words, engine = "The same words come first, for several blocks.", engine_with()
    first, other, again = (job_with(words, picture(seed), "What is it?") for seed in (0, 1, 0))
    assert first.input_ids == other.input_ids
    [one], [two] = run(engine, [first]), run(engine, [other])
    assert cached(two) == first.tiles[0].start // 16 * 16 > 0
    assert logprobs_of(one) != logprobs_of(two)
    check_same(two, run(engine_with(), [other])[0])

    encoded.clear()
    [three] = run(engine, [again])
    assert (cached(three), encoded) == ((len(first.input_ids) - 1) // 16 * 16, [])
    check_same(three, one)
    [typed] = run(engine, [make_job(first.input_ids)])
    assert cached(typed) == cached(two)


def test_fp8_stays_close(engine_with, job_with, reference):
    [result] = run(engine_with(quantization="fp8"), [job_with(*ASKED, max_tokens=4)])
    wanted = reference.logprobs(ASKED, result.tokens)[range(4), result.tokens]
    assert 0 < np.abs(logprobs_of(result) - wanted.numpy()).max() < 0.75


def test_a_salt_keeps_tiles_apart_too(engine_with, job_with, encoded):
    run(engine_with(), [job_with(picture(0), cache_salt="a"), job_with(picture(0), cache_salt="b")])
    assert len(encoded) == 10


def test_preemption_and_a_small_tile_cache_change_nothing(engine_with, job_with, monkeypatch):
    jobs = [job_with(picture(seed), max_tokens=80) for seed in range(3)]
    wanted = run(engine_with(), jobs)
    monkeypatch.setattr(encoder, "CACHED_TILES", 9)
    engine = engine_with(256, num_gpu_blocks_override=18)
    for result, alone in zip(run(engine, jobs), wanted, strict=True):
        check_same(result, alone)
    assert engine.stats().preemptions > 0


def test_a_pause_inside_an_image_changes_nothing(engine_with, job_with):
    job, engine = job_with(*ASKED), engine_with(max_num_batched_tokens=8)
    recorder = Recorder(engine, [job])
    for _ in range((job.tiles[0].start + TILE_TOKENS // 2) // 8):
        recorder.step()
    engine.halt(retract=True)
    check_same(recorder.finish()[job.rid], run(engine_with(), [job])[0])


def test_a_stream_goes_on_between_tiles(engine_with, job_with, encoded):
    text = make_job(random_tokens(8, 0), 200)
    recorder = Recorder(engine_with(), [text, job_with(*ASKED), job_with(picture(2))])
    while len(encoded) < 13:
        before = len(encoded)
        recorder.step()
        assert len(encoded) - before <= (8 if DEVICE == "cuda" else 1)
    assert len(recorder.results[text.rid].tokens) >= (1 if DEVICE == "cuda" else 12)
