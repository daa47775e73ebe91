"""Each --logprobs-mode against transformers' model and its logits processors."""

import pytest
import torch
from transformers import generation

from tests.stages.executor.harness import (
    DEVICE,
    VOCAB,
    make_engine,
    make_job,
    random_tokens,
    run,
    save_model,
)
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import LogprobParams, ThinkingParams
from tokenbus.stages.model.vocab import Vocab

MARKERS = Markers(start=(1, 2), end=(3, 4), force=(5, 6, 3, 4), tool=())
EOS, RULED_OUT = 200, -9999
MODES = ["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
FEW = [(token, 12.0) for token in (10, 11, 12)]
"""So that drafts are often right."""
OPTIONS = [
    {},
    {"temperature": 0, "top_k": 2, "repetition_penalty": 1.5},
    {"temperature": 0.5, "top_k": 30, "top_p": 0.8, "min_p": 0.01},
    {"temperature": 2, "top_k": 2, "logit_bias": FEW, "frequency_penalty": 0.1, "presence_penalty": 0.5},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder).double()


@pytest.fixture(scope="module")
def engine(model):
    dtype = "float32" if DEVICE == "cuda" else "float64"
    return make_engine(model[0], MARKERS, eos=(EOS,), dtype=dtype, speculative_ngram=3, max_num_seqs=16)


def everything(mode, **fields):
    return LogprobParams(token_ids=[*range(VOCAB)], mode=mode, **fields)


def processed(logits, job, output):
    params, seen = job.sampling, torch.tensor([job.input_ids + output])
    scores = logits.clone()[None]
    for token, bias in params.logit_bias:
        scores[0, token] += bias
    scores = generation.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(seen, scores)
    counts = torch.tensor(output, dtype=torch.long).bincount(minlength=VOCAB)
    scores = scores - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    warpers = params.temperature and [
        generation.TemperatureLogitsWarper(float(params.temperature)),
        generation.MinPLogitsWarper(params.min_p),
        generation.TopKLogitsWarper(params.top_k or VOCAB),
        generation.TopPLogitsWarper(params.top_p),
    ]
    return generation.LogitsProcessorList(warpers or [])(seen, scores)[0]


def check(at, logits, mode):
    expected = (logits.log_softmax(0) if mode.endswith("logprobs") else logits).clamp(min=RULED_OUT)
    assert [one.logprob for one in at.chosen] == pytest.approx(expected.tolist(), abs=1e-3)
    assert at.token.logprob == at.chosen[at.token.token_id].logprob > RULED_OUT
    ranked = expected.sort(descending=True, stable=True).indices
    assert [one.token_id for one in at.top] == ranked[:4].tolist()


@torch.no_grad()
def test_every_mode_gives_its_values_in_one_batch_with_drafts(model, engine):
    jobs = [
        make_job(random_tokens(5, seed), 24, [seed], options, logprobs=everything(mode, top=4, prompt_from=0))
        for seed, options in enumerate(OPTIONS)
        for mode in MODES
    ]
    for job, result in zip(jobs, run(engine, jobs), strict=True):
        mode, length = job.logprobs.mode, len(job.input_ids)
        logits = model[1](torch.tensor([job.input_ids + result.tokens])).logits[0]
        for at, row in zip(result.prompt_logprobs[1:], logits[: length - 1], strict=True):
            check(at, row, mode)
        assert len(result.logprobs) == 24
        for index, at in enumerate(result.logprobs):
            row = logits[length - 1 + index]
            check(at, row if "raw" in mode else processed(row, job, result.tokens[:index]), mode)
    assert engine.stats().accepted_tokens > 0


def test_tokens_are_drawn_as_often_as_their_processed_logprobs_say(engine):
    options = {"temperature": 1.5, "top_k": 4, "top_p": 0.9}
    results = run(engine, [make_job([9], 1, range(400), options, logprobs=everything("processed_logprobs"))])
    chances = torch.tensor([one.logprob for one in results[0].logprobs[0].chosen]).exp()
    shares = torch.tensor([one.tokens[0] for one in results]).bincount(minlength=VOCAB) / len(results)
    assert torch.equal(shares > 0, chances > 0)
    assert (shares - chances).abs().max() < 0.07 < chances.sort().values[-2]


def test_a_token_of_the_budgets_phrase_was_certain(engine):
    logprobs, thinking = everything("processed_logprobs"), ThinkingParams(budget=2)
    [result] = run(engine, [make_job([1, 2], 8, thinking=thinking, logprobs=logprobs)])
    assert tuple(result.tokens[2:6]) == MARKERS.force
    assert [at.token.logprob == 0 for at in result.logprobs] == [False] * 2 + [True] * 4 + [False] * 2


def test_a_grammar_shares_all_probability_among_what_it_allows_and_says_where_that_is_no_choice(
    model, engine
):
    sampling = {"grammar": 'start: "abcd" /[xy]/ "abcdabcd" /[xy]/'}
    job = make_job([9], 20, sampling=sampling, stop={"eos_token_ids": [EOS]}, logprobs=everything(MODES[1]))
    [result], pieces = run(engine, [job]), Vocab.load(model[0]).pieces
    assert [at for extras in result.extras for at in extras.forced] == [*range(4), *range(5, 13), 14]
    for index, at in enumerate(result.logprobs):
        allowed = {pieces[one.token_id]: one.logprob for one in at.chosen if one.logprob > RULED_OUT}
        assert set(allowed) == ({b"x", b"y"} if index in (4, 13) else {pieces[at.token.token_id]})
        assert torch.tensor([*allowed.values()]).exp().sum() == pytest.approx(1, abs=1e-5)
