"""The engine on a tiny model: a sample depends on its request alone, and options hold on every row."""

from unittest import mock

import pytest
import torch

from tests.stages.executor.harness import (
    Recorder,
    make_engine,
    make_job,
    random_tokens,
    run,
    same_bits,
    save_model,
)
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import LogprobParams, ThinkingParams
from tokenbus.schemas.thinking import Rule, State, ThinkingScan, first_position
from tokenbus.stages.model.vocab import Vocab

MARKERS = Markers(start=(1, 2), end=(3, 4), force=(5, 6, 3, 4), tool=(7, 8))
FEW = [(token, 12.0) for token in (1, 2, 10)]
"""Confines the model to three tokens, so that drafts are often right and blocks often open."""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    return make_engine(folder, MARKERS, enable_prefix_caching=False)


def varied_jobs():
    options = [
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
        {"min_p": 0.05, "logit_bias": FEW},
        {"temperature": 0.3, "logit_bias": FEW, "frequency_penalty": 0.1, "repetition_penalty": 1.1},
    ]
    shared = random_tokens(40, seed=99)
    return [
        make_job(
            shared + random_tokens(3 * index, seed=index) + [1, 2] * (index % 2),
            max_tokens=60,
            seeds=[index],
            sampling=options[index % 4],
            stop={"token_ids": [10], "min_tokens": 45} if index % 5 == 2 else {},
            thinking=ThinkingParams(budget=2 * index) if index % 3 else None,
            logprobs=LogprobParams(
                top=2,
                prompt_from=20 if index % 6 == 0 else None,
                mode="processed_logprobs" if index in (1, 7, 10) else None,
            ),
        )
        for index in range(12)
    ]


@pytest.fixture(scope="module")
def alone(engine):
    return [run(engine, [job])[0] for job in varied_jobs()]


def logprobs_of(result):
    return [entry.logprob for at in result.prompt_logprobs + result.logprobs for entry in (at.token, *at.top)]


@pytest.mark.parametrize(
    ("settings", "evidence"),
    [
        ({"enable_prefix_caching": False}, "steps"),
        ({"max_num_batched_tokens": 7}, "prefix_cache_hits"),
        ({"num_gpu_blocks_override": 16}, "preemptions"),
        ({"speculative_ngram": 4}, "accepted_tokens"),
        (
            {"speculative_ngram": 3, "num_gpu_blocks_override": 16, "max_num_batched_tokens": 19},
            "preemptions",
        ),
    ],
    ids=["batched", "chunked and cached", "preempted", "speculative", "all at once"],
)
def test_a_sample_is_the_same_however_it_was_scheduled(settings, evidence, folder, alone):
    engine = make_engine(folder, MARKERS, **settings)
    for result, expected in zip(run(engine, varied_jobs()), alone, strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))
    assert getattr(engine.stats(), evidence) > 0


@pytest.mark.parametrize(
    ("family", "shape"), [("Qwen3", {}), ("Qwen3Moe", {"num_experts": 8, "moe_intermediate_size": 32})]
)
def test_a_full_step_that_skips_unread_rows_gives_the_same_results(family, shape, tmp_path):
    def results(step_tokens):
        jobs = [
            make_job(random_tokens(length, seed=length), 6, logprobs=LogprobParams(top=2, prompt_from=scored))
            for length, scored in [(9, None), (150, None), (100, 30), (20, None), (200, None)]
        ]
        engine = make_engine(tmp_path, max_num_batched_tokens=step_tokens)
        graphs = engine.worker.runner.graphs
        with mock.patch.object(graphs, "run", wraps=graphs.run) as ran:
            return run(engine, jobs), [call.args[0] for call in ran.call_args_list]

    save_model(tmp_path, family, **shape)
    (pruned, graphs), (whole, other_graphs) = results(64), results(1024)
    assert {("pruned", 64, True), ("body", 64, True)} <= set(graphs)
    assert all(key[0] != "pruned" for key in other_graphs)
    for result, expected in zip(pruned, whole, strict=True):
        assert result.tokens == expected.tokens
        assert logprobs_of(result) == same_bits(logprobs_of(expected))


def test_forced_tokens_follow_the_rule(folder, alone):
    rule, forced = Rule(MARKERS, Vocab.load(folder).pieces), 0
    for job, result in zip(varied_jobs(), alone, strict=True):
        params = job.thinking or ThinkingParams()
        scan = ThinkingScan(State(False, params.phrase), first_position(MARKERS, job.input_ids, params))
        for token in job.input_ids[scan.position :]:
            scan.advance(rule, token)
        for token, logprobs in zip(result.tokens, result.logprobs, strict=True):
            if due := scan.forced(rule, params):
                assert token == due.token
                if job.logprobs.mode is None:
                    assert logprobs.token.logprob < -0.1  # the model's own, not that of the raised logit
                forced += 1
            scan.advance(rule, token)
    assert forced > 20


def test_bias_and_penalties_change_the_choice_as_defined(engine):
    prompt, amounts = (
        [9, 10, 11],
        {"repetition_penalty": 1, "frequency_penalty": 0.7, "presence_penalty": 1.5},
    )
    sampling = {"temperature": 0, "logit_bias": [(10, 9.0), (20, 7.0)], **amounts}
    [result] = run(
        engine, [make_job(prompt, 30, sampling=sampling, logprobs=LogprobParams(token_ids=list(range(256))))]
    )
    for index, at in enumerate(result.logprobs):
        scores = torch.tensor([entry.logprob for entry in at.chosen])
        scores[[10, 20]] += torch.tensor([9.0, 7.0])
        counts = torch.tensor(result.tokens[:index], dtype=torch.long).bincount(minlength=256)
        assert result.tokens[index] == (scores - 0.7 * counts - 1.5 * (counts > 0)).argmax()


def test_the_repetition_penalty_sees_the_prompt(engine):
    def first(prompt, penalty):
        sampling = {"temperature": 0, "logit_bias": [(10, 100.0), (20, 60.0)], "repetition_penalty": penalty}
        return run(engine, [make_job(prompt, 1, sampling=sampling)])[0].tokens

    assert (first([10], 1), first([10], 3), first([11], 3)) == ([10], [20], [10])


def test_a_stop_id_ends_a_sample_but_not_before_min_tokens(engine):
    job = make_job([9], sampling={"logit_bias": [(10, 100.0)]}, stop={"eos_token_ids": [10], "min_tokens": 3})
    [result] = run(engine, [job])
    assert (len(result.tokens), result.tokens.index(10)) == (4, 3)


def test_a_stop_id_that_may_be_forced_is_held_back_but_frees_nothing(engine):
    stop, bias = {"token_ids": [6], "min_tokens": 6}, {"logit_bias": [(6, 100.0), (10, 50.0)]}
    [result] = run(engine, [make_job([1, 2], 8, sampling=bias, stop=stop, thinking=ThinkingParams(budget=0))])
    assert result.tokens == [*MARKERS.force, 10, 10, 6, 6]


def test_a_prompt_that_fills_the_context_can_be_scored_without_output(engine):
    prompt = random_tokens(256, seed=5)
    [result] = run(engine, [make_job(prompt, 0, logprobs=LogprobParams(prompt_from=0))])
    assert result.tokens == result.logprobs == []
    assert [at.token.token_id for at in result.prompt_logprobs] == prompt
    assert [at.token.logprob is None for at in result.prompt_logprobs] == [True] + [False] * 255


@pytest.mark.parametrize("steps_before", [0, 1, 6])
def test_end_thinking_closes_the_block_where_it_says(steps_before, engine):
    job = make_job([1, 2], 14, sampling={"logit_bias": [(10, 100.0)]}, thinking=ThinkingParams())
    recorder = Recorder(engine, [job])
    for _ in range(steps_before):
        recorder.step()
    engine.end_thinking(job.rid)
    result = recorder.finish()[job.rid]
    assert result.tokens == [10] * steps_before + list(MARKERS.force) + [10] * (10 - steps_before)
    assert [extras.close_thinking_at for extras in result.extras if extras.close_thinking_at] == [
        2 + steps_before
    ]


def test_a_stopped_sample_leaves_nothing_to_the_next_in_its_slot(engine):
    plain = make_job([1, 2, 9], 12)
    expected = run(engine, [plain])[0].tokens
    noisy = make_job(
        [1, 2], 99, sampling={"presence_penalty": 2, "top_k": 1}, thinking=ThinkingParams(budget=1)
    )
    recorder = Recorder(engine, [noisy])
    recorder.step()
    recorder.step()
    engine.stop(noisy.rid)
    engine.add(plain, attempt=1)
    results = recorder.finish()
    assert (len(results[noisy.rid].tokens), results[plain.rid].tokens) == (1, expected)


def test_the_budget_costs_nothing_unless_a_sequence_has_one(folder, engine, monkeypatch):
    assert make_engine(folder).worker.sampler.budget is None
    launched = []
    for name in ("scan_history", "force_phrase"):
        monkeypatch.setattr(
            f"tokenbus.stages.executor.sampling.thinking_budget.{name}", lambda *_, n=name: launched.append(n)
        )
    run(engine, [make_job([1, 2], thinking=ThinkingParams())])
    assert launched == []
    run(engine, [make_job([1, 2], thinking=ThinkingParams(budget=3))])
    assert launched.count("scan_history") == 1


def test_a_grammar_that_cannot_be_compiled_fails_alone(folder):
    engine = make_engine(folder, eos=(0,))
    broken, sound = make_job([9], sampling={"grammar": "start: ("}), make_job([9], 5)
    failed, served = run(engine, [broken, sound])
    assert (failed.tokens, failed.extras[-1].failure.code, len(served.tokens)) == ([], "grammar_error", 5)


@pytest.mark.parametrize(("length", "max_tokens", "rows"), [(32, 1, [1]), (100, 1, [0, 1]), (100, 0, [0])])
def test_only_a_prefill_of_several_steps_is_reported_before_its_end(folder, length, max_tokens, rows):
    engine = make_engine(folder, max_num_batched_tokens=32)
    engine.add(make_job(random_tokens(length, seed=1), max_tokens), attempt=1)
    batches = []
    while engine.busy:
        batches.append(engine.step())
    assert [len(tokens) for batch in batches for tokens in batch.token_ids] == rows
    assert all(extras.stats for batch in batches for extras in batch.extras)
    assert bool(batches[0]) == (len(rows) == 2)
