"""A model with recurrent layers in an engine: its bits however it is scheduled, and its prefix cache."""

import pytest

from tests.stages.executor.harness import (
    DEVICE,
    Recorder,
    make_engine,
    make_job,
    random_tokens,
    run,
    same_bits,
)
from tests.stages.executor.hybrids import HYBRIDS, save_published
from tests.stages.executor.test_engine import MARKERS, logprobs_of, varied_jobs
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.control import Progress
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.io.commands import Past

TIGHT = {"num_gpu_blocks_override": 32}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_published(folder, "sparse" if DEVICE == "cuda" else "dense")
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return make_engine(folder, MARKERS, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def alone(engine):
    return [run(engine, [job])[0] for job in varied_jobs()[:8]]


@pytest.mark.parametrize(
    ("settings", "evidence"),
    [
        ({"max_num_batched_tokens": 23}, ["prefix_cache_hits"]),
        (TIGHT, ["preemptions"]),
        ({"speculative_ngram": 3, "max_num_batched_tokens": 19} | TIGHT, ["preemptions", "accepted_tokens"]),
    ],
    ids=["chunked and cached", "preempted", "all at once"],
)
def test_a_sample_is_the_same_however_it_was_scheduled(settings, evidence, folder, alone):
    engine = make_engine(folder, MARKERS, **settings)
    for result, expected in zip(run(engine, varied_jobs()[:8]), alone, strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    assert all(getattr(engine.stats(), counter) > 0 for counter in evidence)


def test_an_fp8_cache_shares_its_blocks_with_states_too(folder, alone):
    roomy = run(make_engine(folder, MARKERS, kv_cache_dtype="fp8"), varied_jobs()[:4])
    chunked = make_engine(folder, MARKERS, kv_cache_dtype="fp8", max_num_batched_tokens=23)
    for result, expected, unrounded in zip(run(chunked, varied_jobs()[:4]), roomy, alone, strict=False):
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
        assert 0 < abs(logprobs_of(result)[0] - logprobs_of(unrounded)[0]) < 1


def test_scoring_a_reply_gives_the_bits_that_sampling_it_gave(engine, alone):
    prompt, reply = varied_jobs()[0].input_ids, alone[0]
    [scored] = run(
        engine, [make_job(prompt + reply.tokens, 0, logprobs=LogprobParams(prompt_from=len(prompt)))]
    )
    assert [at.token.logprob for at in scored.prompt_logprobs] == same_bits(
        [at.token.logprob for at in reply.logprobs]
    )


def test_another_executor_goes_on_from_the_tokens_alone(engine, alone):
    job, expected = varied_jobs()[1], alone[1].tokens
    engine.add(job, 2, {job.rid: Past(expected[:21], Progress(rid=job.rid, tokens=21))})
    recorder = Recorder(engine)
    recorder.results[job.rid].tokens = expected[:21]
    assert recorder.finish()[job.rid].tokens == expected


def test_what_a_block_held_before_never_reaches_attention(folder, alone):
    """Attention multiplies a page's unwritten values by zero, which does not remove a NaN."""
    engine = make_engine(folder, MARKERS, **TIGHT)
    engine.worker.runner.caches[0].blocks.fill_(255)
    assert run(engine, varied_jobs()[:1])[0].tokens == alone[0].tokens


def test_the_samples_of_one_prompt_prefill_it_once(folder):
    results = run(make_engine(folder), [make_job(random_tokens(70, seed=0), 2, seeds=range(3))])
    assert [result.extras[0].stats.cached_tokens for result in results] == [0, 64, 64]


def test_waiting_samples_count_with_their_states(engine):
    free, job = engine.free_tokens, make_job(random_tokens(20, seed=0), 12, seeds=range(3))
    recorder = Recorder(engine, [job])
    expected = engine.free_tokens
    recorder.step()
    assert engine.free_tokens == expected < free - 3 * 32
    recorder.finish()


def test_a_cache_without_room_for_a_state_is_refused(folder):
    with pytest.raises(StartupError, match="the longest sequence needs"):
        make_engine(folder, num_gpu_blocks_override=16)


@pytest.mark.parametrize("kind", HYBRIDS)
def test_adapters_match_peft(kind, tmp_path):
    pytest.importorskip("peft")
    from tests.stages.executor.lora.adapters import EVERY
    from tests.stages.executor.lora.test_engine import Zoo

    delta = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
    every = rf".*(attn|mlp|shared_expert)\.({'|'.join(EVERY + delta)})"
    configs = {"every": {"target_modules": every}, "delta": {"target_modules": ["in_proj_qkv"]}}
    family, sizes = HYBRIDS[kind]
    Zoo(tmp_path, family, configs, **sizes).check()
