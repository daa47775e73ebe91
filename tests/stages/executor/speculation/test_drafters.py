"""Every kind of drafts, on a dense and a hybrid model: they change the number of steps, and nothing else."""

import math
import shutil
from functools import cache

import pytest
from msgspec.structs import replace

from tests.stages.executor.checkpoints import change_config
from tests.stages.executor.harness import (
    Recorder,
    make_engine,
    make_job,
    random_tokens,
    run,
    same_bits,
    save_model,
)
from tests.stages.executor.hybrids import HYBRIDS, save_published
from tests.stages.executor.speculation.heads import PlainHead, rewrite, save_with_head
from tests.stages.executor.test_engine import FEW, MARKERS, logprobs_of, varied_jobs
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import SpeculativeConfig
from tokenbus.schemas.control import Progress
from tokenbus.schemas.params import LogprobParams, ThinkingParams
from tokenbus.stages.executor.io.commands import Past
from tokenbus.stages.executor.sampling.grammar import Constraint
from tokenbus.stages.structured_output.guidance import GrammarError

PAIRS = ["dense ngram", "dense draft_model", "hybrid ngram", "hybrid draft_model", "hybrid mtp"]
HOT = {"temperature": 6.0}
"""The shared noise decides so much that even a random network's drafts are often right."""
LONG_PHRASE = replace(MARKERS, force=(*range(20, 55), *MARKERS.end))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_model(folder / "dense")
    save_with_head(folder / "hybrid")
    # Other heads, and a vocabulary that is padded further.
    save_model(
        folder / "draft", "Llama", num_attention_heads=8, num_key_value_heads=1, head_dim=32, vocab_size=272
    )
    return folder


@pytest.fixture(scope="module")
def engine_of(models):
    def engine_of(pair, markers=MARKERS, *, draft="draft", always=True, **settings):
        shape, method = pair.split()
        config = SpeculativeConfig(method=method, model=str(models / draft) if "model" in method else None)
        engine = make_engine(models / shape, markers, eos=(0,), speculative_config=config, **settings)
        if engine.scheduler.drafts and always:
            engine.scheduler.drafts.choose = lambda *_: 3
        return engine

    return engine_of


def jobs():
    letters = {"grammar": "start: /(ab|cd){30}/"}
    return varied_jobs()[:6] + [
        make_job(random_tokens(30, seed=9), 40, sampling=HOT | more, logprobs=LogprobParams(top=2))
        for more in ({}, {"presence_penalty": 3.0, "top_k": 99}, letters)
    ]


@pytest.fixture(scope="module")
def plain(engine_of):
    return cache(lambda pair: run(engine_of(f"{pair.split()[0]} none"), jobs()))


@pytest.mark.parametrize("pair", PAIRS)
def test_drafts_change_no_token_or_logprob_among_chunks_cached_prefixes_and_preemption(
    pair, engine_of, plain
):
    engine = engine_of(pair, max_num_batched_tokens=27, num_gpu_blocks_override=16 if "dense" in pair else 32)
    for result, expected in zip(run(engine, jobs()), plain(pair.split()[0]), strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    stats = engine.stats()
    assert min(stats.preemptions, stats.prefix_cache_hits, stats.draft_tokens - stats.accepted_tokens) > 0
    assert stats.accepted_tokens > 20


@pytest.mark.parametrize("pair", PAIRS)
def test_another_executor_goes_on_from_the_middle_of_accepted_drafts(pair, engine_of, plain):
    index = 2 if "ngram" in pair else 6
    job, expected, engine = jobs()[index], plain(pair.split()[0])[index], engine_of(pair)
    lost, known = Recorder(engine, [job]), 0
    while len(tokens := lost.results[job.rid].tokens) - known < 2:
        assert engine.busy
        known = len(tokens)
        lost.step()
    engine.add(job, 2, {job.rid: Past(tokens[:-1], Progress(rid=job.rid, tokens=len(tokens) - 1))})
    del tokens[-1], lost.results[job.rid].logprobs[-1]
    result = lost.finish()[job.rid]
    assert result.tokens == expected.tokens
    assert logprobs_of(result) == same_bits(logprobs_of(expected))


@pytest.mark.parametrize("pair", PAIRS)
def test_every_budget_cuts_at_the_same_token(pair, engine_of):
    sampling = {"logit_bias": [(10, 99.0)]} if "ngram" in pair else HOT
    engine = engine_of(pair)
    budgets = [
        make_job([10] * 8 + [1, 2], 20, [budget], sampling, thinking=ThinkingParams(budget=budget))
        for budget in range(13)
    ]
    expected = [result.tokens for result in run(engine_of(f"{pair.split()[0]} none"), budgets)]
    for budget, tokens in enumerate(expected):  # The phrase waits for the end of a character.
        assert bytes(MARKERS.force) in bytes(tokens[budget : budget + 7])
    assert [result.tokens for result in run(engine, budgets)] == expected
    assert engine.stats().accepted_tokens > 13 * 3


@pytest.mark.parametrize("guesses", [0, 3])
@pytest.mark.parametrize("pair", ["dense ngram", "hybrid mtp"])
def test_the_forced_phrase_is_drafted_whole(pair, guesses, engine_of):
    """The host learns of it a step late, so one step of the usual size comes first."""
    engine, end = engine_of(pair, LONG_PHRASE), 5 + len(LONG_PHRASE.force)
    engine.scheduler.drafts.choose = lambda *_: guesses
    options = {"thinking": ThinkingParams(budget=5), "logprobs": LogprobParams(top=2)}
    job = make_job([1, 2], end + 20, sampling={"logit_bias": [(10, 99.0)]}, **options)
    recorder, lengths = Recorder(engine, [job]), []
    while engine.busy:
        recorder.step()
        lengths.append(len(recorder.results[job.rid].tokens))
    assert sum(5 < length <= end for length in lengths) <= 2
    result, [expected] = (
        recorder.results[job.rid],
        run(engine_of(f"{pair.split()[0]} none", LONG_PHRASE), [job]),
    )
    assert tuple(result.tokens[5:end]) == LONG_PHRASE.force
    assert logprobs_of(result) == same_bits(logprobs_of(expected))


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.8},
        {"frequency_penalty": 2.0, "repetition_penalty": 1.5},
    ],
    ids=["noise", "cutoffs", "penalties"],
)
def test_a_model_that_drafts_for_itself_draws_the_same_tokens(sampling, engine_of):
    engine, prompt = engine_of("dense draft_model", draft="dense", always=False), random_tokens(40, seed=3)
    run(engine, [make_job(prompt, 60, range(3), sampling)])
    stats = engine.stats()
    assert stats.prefix_cache_hits == 64
    assert stats.accepted_tokens == stats.draft_tokens > 120


@pytest.mark.parametrize("favoured", "ab")
def test_a_grammar_that_fails_on_a_draft_fails_only_if_that_is_accepted(favoured, engine_of, monkeypatch):
    engine = engine_of("dense draft_model", enforce_eager=True)
    ids = {letter: ord(letter) - ord("!") for letter in "ab"}

    def consume(constraint, token, consume=Constraint._consume):
        if token == ids["b"] and constraint._seen == 2:
            raise GrammarError("too complex")
        consume(constraint, token)

    monkeypatch.setattr(Constraint, "_consume", consume)
    monkeypatch.setattr(engine.worker.sampler, "draw_drafts", lambda *given: given[-1].fill_(ids["b"]))
    sampling = {"grammar": "start: /[ab]{40}/", "logit_bias": [(ids[favoured], 99.0)]}
    [result] = run(engine, [make_job([9], 6, sampling=sampling)])
    assert result.tokens == ([ids["a"]] * 6 if favoured == "a" else [ids["b"]] * 2)
    assert bool(result.extras[-1].failure) == (favoured == "b")


def test_an_adapter_s_output_is_the_same_with_the_base_model_s_head(tmp_path):
    pytest.importorskip("peft")
    from tests.stages.executor.lora.test_engine import Zoo

    family, sizes = HYBRIDS["dense"]
    zoo = Zoo(tmp_path, family, {"qv": {"target_modules": ["q_proj", "v_proj", "in_proj_qkv"]}}, **sizes)
    head = PlainHead(zoo.base.config).state_dict()
    rewrite(zoo.folder, lambda tensors: tensors.update({f"mtp.{name}": one for name, one in head.items()}))
    without, engine = zoo.engine(speculative_config=SpeculativeConfig(method="none")), zoo.engine()
    mixed = zoo.jobs(["qv", None], sampling=HOT, logprobs=LogprobParams(top=2))
    for result, expected in zip(run(engine, mixed), run(without, mixed), strict=True):
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    assert engine.stats().accepted_tokens


@pytest.mark.parametrize("model_impl", ["auto", "transformers"])
def test_a_draft_model_keeps_its_whole_cache_beside_a_sliding_window(model_impl, tmp_path):
    window = {
        "use_sliding_window": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    }
    save_model(tmp_path, **window)
    config = SpeculativeConfig(method="draft_model", model=str(tmp_path))
    engine = make_engine(tmp_path, speculative_config=config, model_impl=model_impl, dtype="float32")
    run(engine, [make_job(random_tokens(50, seed=1), 40, range(2))])
    assert engine.stats().accepted_tokens == engine.stats().draft_tokens > 50


def test_a_head_that_gives_no_numbers_changes_nothing(models, plain, tmp_path):
    folder = shutil.copytree(models / "hybrid", tmp_path / "model")
    rewrite(folder, lambda tensors: tensors["mtp.fc.weight"].fill_(math.nan))
    engine = make_engine(folder, MARKERS, eos=(0,))
    assert [one.tokens for one in run(engine, jobs()[:3])] == [one.tokens for one in plain("hybrid")[:3]]
    assert engine.stats().draft_tokens


def test_useless_drafts_are_given_up_and_taken_up_again(engine_of):
    engine = engine_of("hybrid mtp", always=False)
    run(engine, [make_job([9], 200, sampling={"logit_bias": FEW[2:], "temperature": 0})])
    useless = engine.stats()
    assert 0 < useless.drafts < 10
    run(engine, [make_job([9], 250, sampling={"temperature": 1e3})])
    assert engine.stats().accepted_tokens - useless.accepted_tokens > 100


def test_a_draft_model_s_cache_comes_out_of_the_budget(engine_of, monkeypatch):
    monkeypatch.setattr("tokenbus.stages.executor.worker.memory.available_bytes", lambda *_: 2**24)
    monkeypatch.setattr("tokenbus.stages.executor.worker.memory._step_bytes", lambda *_: 0)
    worker = engine_of("dense draft_model", num_gpu_blocks_override=None).worker
    caches = worker.runner.caches + worker.speculation.drafter._caches
    assert 0.99 * 2**24 < sum(cache.keys.nbytes + cache.values.nbytes for cache in caches) <= 2**24


def other_words(folder):
    save_model(folder)
    (path := folder / "tokenizer.json").write_text(path.read_text().replace('"a":', '"aa":'))


def unknown_family(folder):
    save_model(folder)
    change_config(folder, architectures=["GPT2LMHeadModel"])


def lost_tensor(folder):
    save_model(folder)
    rewrite(folder, lambda tensors: tensors.pop("model.norm.weight"))


@pytest.mark.parametrize(
    ("save", "refusal"),
    [
        (other_words, "another vocabulary"),
        (lambda folder: save_published(folder, "dense"), "not plain attention"),
        (unknown_family, "draft model.*does not define"),
        (lost_tensor, "draft model.*lacks model.norm.weight"),
        (lambda _: None, "is not a folder. Give --speculative-config.model"),
    ],
)
def test_a_draft_model_that_does_not_fit_is_refused(save, refusal, engine_of, tmp_path):
    save(tmp_path / "draft")
    with pytest.raises(StartupError, match=refusal):
        engine_of("dense draft_model", draft=tmp_path / "draft")
