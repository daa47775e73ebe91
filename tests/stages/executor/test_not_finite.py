"""A sample whose logits are not finite fails, and harms neither its batch nor those that come after it."""

import math
from functools import cache, partial

import numpy as np
import pytest

from tests.stages.executor.harness import make_engine, make_job, random_tokens, run, same_bits, save_model
from tests.stages.executor.latents import save_latent
from tests.stages.executor.speculation.heads import rewrite, save_with_head
from tests.stages.executor.test_engine import logprobs_of
from tests.stages.executor.windowed import save_windowed
from tokenbus.infra.settings import SpeculativeConfig
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.executor.io.commands import Prefill

POISON, EOS = 255, 254
"""The first token's embedding is NaN."""
SOUND = {"logit_bias": [(POISON, -100.0)]}
SCORED = LogprobParams(top=2)
MODELS = {
    "dense": save_model,
    "windowed": partial(save_windowed, kind="gpt-oss"),
    "latent": partial(save_latent, kind="glm-5.2"),
    "hybrid": save_with_head,
}


def poison(tensors):
    [name] = [name for name in tensors if name.endswith("embed_tokens.weight")]
    tensors[name][POISON] = math.nan


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @cache
    def folder_of(kind):
        MODELS[kind](folder := tmp_path_factory.mktemp(kind))
        rewrite(folder, poison)
        return folder

    return folder_of


@pytest.fixture(scope="module")
def engine(folder_of):
    return make_engine(folder_of("dense"), eos=(EOS,))


def prompt(count, seed=0):
    return random_tokens(count, seed, EOS)


def code_of(result):
    failure = result.extras[-1].failure
    return failure and failure.code


def sound_jobs():
    options = [{"temperature": 0}, {"top_k": 9, "presence_penalty": 1.0}]
    return [
        make_job(prompt(5 + 13 * at, seed=at + 1), 8, sampling=SOUND | one, logprobs=SCORED)
        for at, one in enumerate(options)
    ]


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert (result.tokens, code_of(result)) == (other.tokens, None)
        assert logprobs_of(result) == same_bits(logprobs_of(other))


@pytest.mark.parametrize("mode", [None, "raw_logprobs", "processed_logprobs", "raw_logits"])
@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {},
        {"top_k": 5, "top_p": 0.9, "frequency_penalty": 1.0},
        {"grammar": "start: /a+/"},
    ],
    ids=["greedy", "sampled", "filtered", "grammar"],
)
def test_it_fails_without_a_token_and_its_batch_goes_on(sampling, mode, engine):
    logprobs = mode and LogprobParams(top=2, mode=mode)
    broken = make_job([*prompt(9), POISON], sampling=sampling, logprobs=logprobs)
    failed, *others = run(engine, [broken, *sound_jobs()])
    assert (failed.tokens, failed.logprobs, code_of(failed)) == ([], [], "output_not_finite")
    assert broken.rid in engine.take_ended()
    assert_same(others, run(engine, sound_jobs()))


def test_the_tokens_before_it_are_kept(engine):
    [result] = run(engine, [make_job(prompt(9), sampling={"logit_bias": [(POISON, 100.0)]})])
    assert (result.tokens, code_of(result)) == ([POISON], "output_not_finite")
    assert "--dtype" not in result.extras[-1].failure.message


def test_a_grammar_does_not_hide_it_from_raw_logprobs(engine, monkeypatch):
    model = engine.worker.runner.model

    def project(hidden, logits, project=model.project):
        project(hidden, logits)
        logits[:, 0] = math.inf

    monkeypatch.setattr(model, "project", project)
    monkeypatch.setattr(engine.worker.runner.graphs, "run", lambda _, launch: launch())
    jobs = [make_job([9], 3, sampling={"grammar": "start: /a{9}/"}, logprobs=one) for one in (None, SCORED)]
    assert [code_of(result) for result in run(engine, jobs)] == [None, "output_not_finite"]


@pytest.mark.parametrize("max_tokens", [0, 4])
def test_prompt_logprobs_that_are_not_finite_are_not_sent(max_tokens, engine):
    job = make_job([3, POISON, 4, 5], max_tokens, logprobs=LogprobParams(prompt_from=0))
    [result] = run(engine, [job])
    assert (result.tokens, result.prompt_logprobs, code_of(result)) == ([], [], "output_not_finite")


def test_the_prefill_pool_leaves_such_a_prompt_to_the_decode_pool(folder_of):
    engine = make_engine(folder_of("dense"), disaggregation_mode="prefill")
    job = make_job([3, POISON, 4, 5], logprobs=LogprobParams(prompt_from=0))
    engine.add_prefill(Prefill("key", job, 1, 0, None))
    run(engine, [])
    assert [(one.key, one.blocks) for one in engine.prefilled] == [("key", None)]


def test_an_overflow_of_float16_suggests_bfloat16(folder_of):
    embeds = np.full((1, 64), 1e5, "<f4").tobytes()
    [result] = run(make_engine(folder_of("dense"), dtype="float16"), [make_job([0], input_embeds=embeds)])
    assert "--dtype bfloat16" in result.extras[-1].failure.message


@pytest.mark.parametrize("kind", MODELS)
def test_its_blocks_leave_the_prefix_cache_and_spoil_no_later_sample(kind, folder_of):
    blocks = 32 if kind == "hybrid" else 16
    engine = make_engine(folder_of(kind), num_gpu_blocks_override=blocks, max_model_len=128)
    expected = run(engine, sound_jobs())
    engine.flush_cache()
    for _ in range(2):
        for result in run(engine, [make_job([at] + [POISON] * 70) for at in range(4)]):
            assert (code_of(result), result.extras[0].stats.cached_tokens) == ("output_not_finite", 0)
    assert not engine.prefix_cache.pool._by_key
    assert_same(run(engine, sound_jobs()), expected)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("after", [5, 70], ids=["in the last chunk", "in an earlier chunk"])
def test_it_is_found_in_the_middle_of_a_prompt(kind, after, folder_of):
    engine = make_engine(folder_of(kind), max_num_batched_tokens=64)
    failed, *others = run(engine, [make_job([3, POISON, *prompt(after)]), *sound_jobs()])
    assert (failed.tokens, code_of(failed)) == ([], "output_not_finite")
    assert_same(others, run(engine, sound_jobs()))


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_it_counts_after_a_draft_only_if_that_is_accepted(kind, folder_of, monkeypatch):
    folder = folder_of(kind)
    config = SpeculativeConfig(method="draft_model", model=str(folder_of("dense")))
    engine = make_engine(folder, speculative_config=config)
    engine.scheduler.drafts.choose = lambda *_: 3
    monkeypatch.setattr(engine.worker.sampler, "draw_drafts", lambda *given: given[-1].fill_(POISON))
    monkeypatch.setattr(engine.worker.runner.graphs, "run", lambda _, launch: launch())
    plain = make_engine(folder, speculative_config=SpeculativeConfig(method="none"))
    assert_same(run(engine, sound_jobs()), run(plain, sound_jobs()))
    assert engine.stats().draft_tokens + engine.stats().preemptions

    # The penalty lets each favoured token win once.
    sampling = {"temperature": 0, "logit_bias": [(7, 100.0), (8, 75.0), (POISON, 50.0)]}
    job = partial(make_job, prompt(9), sampling=sampling | {"presence_penalty": 200.0})
    [failed], [stopped] = run(engine, [job()]), run(engine, [job(stop={"token_ids": [POISON]})])
    assert (failed.tokens, code_of(failed)) == ([7, 8, POISON], "output_not_finite")
    assert (stopped.tokens, code_of(stopped)) == ([7, 8, POISON], None)
