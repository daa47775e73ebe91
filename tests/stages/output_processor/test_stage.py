"""Claims, offsets, aborts and finishes. Text is covered by the properties in tests/stages/text."""

import pytest

from tests.stages.decoding.harness import APPLE, EOS, Stages, encode, logprobs_of, markers_of
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import AbortReq, EndThinkingReq, StopReq
from tokenbus.schemas.outputs import Extras, Finish
from tokenbus.schemas.params import ThinkingParams
from tokenbus.stages.decoding.offsets import EARLY_FACTOR, MAX_RECENT
from tokenbus.stages.output_processor.stage import OutputProcessor

ABORT = AbortReq(rid="a", route="r", rids=["a"])
END_THINKING = EndThinkingReq(rid="a", route="r", rids=["a"])
STOP = StopReq(rids=["a"])


@pytest.fixture
def stages():
    return Stages(markers=markers_of())


def test_a_later_claim_keeps_the_state_and_voids_the_older_attempt(stages):
    first = stages.claim(strings=["le ap"])
    stages.row(0, [APPLE])
    stages.claim(strings=["le ap"])
    stages.row(1, [EOS], Extras(failure=Failure(message="late")), attempt=first)
    reply = stages.row(1, [APPLE, APPLE])
    assert (reply.text, reply.tokens, reply.finish.matched) == (" app", [APPLE] * 2, "le ap")
    assert stages.control == [STOP]


def test_a_claim_on_a_finished_sample_is_answered_with_a_stop(stages):
    stages.claim()
    stages.row(0, [EOS])
    stages.restart()
    stages.claim()
    stages.send(ABORT)
    assert stages.row(0, [APPLE]).tokens == [EOS]
    assert (stages.control, len(stages.processor)) == ([STOP, STOP], 0)


@pytest.mark.parametrize(
    ("offset", "tokens", "extras"),
    [
        (2, [APPLE], None),
        (1, [49152], None),
        (1, [-1], None),
        (1, [APPLE, APPLE], Extras(logprobs=logprobs_of([APPLE]))),
    ],
)
def test_a_bad_row_fails_its_sample_alone(stages, offset, tokens, extras):
    stages.claim("a")
    stages.claim("b")
    stages.rows(("a", 0, [APPLE], None), ("a", offset, tokens, extras), ("b", 0, [APPLE, EOS], None))
    a, b = stages.replies.values()
    assert (a.text, a.finish.reason, a.finish.failure.code) == (" apple", "error", "bad_row")
    assert (b.text, b.finish.reason) == (" apple", "stop")
    assert stages.control == [StopReq(rids=["a", "b"])]


def test_a_row_without_a_claim_is_an_error_once(stages):
    stages.row(7, [APPLE])
    assert stages.row(8, [APPLE]).finish.failure.code == "stream_lost"
    assert stages.control == [STOP]


def test_an_abort_sends_what_was_held_back(stages):
    failure = Failure(message="Out of time.", status=504)
    stages.claim(strings=[" apple pie"])
    assert stages.row(0, [APPLE]).text == ""
    stages.send(AbortReq(rid="a", route="r", rids=["a"], failure=failure))
    reply = stages.row(1, [APPLE])
    assert (reply.text, reply.finish) == (" apple", Finish(reason="abort", failure=failure))


def test_an_abort_that_overtakes_its_claim_ends_the_sample_once(stages):
    stages.send(ABORT)
    stages.send(ABORT)
    stages.restart()
    stages.claim()
    reply = stages.row(0, [APPLE])
    assert (reply.tokens, reply.finish.reason, len(stages.judged)) == ([], "abort", 1)
    assert (stages.control, len(stages.processor)) == ([STOP, STOP], 0)


def test_the_memory_of_finished_samples_is_bounded(stages):
    sizes = []
    for batch in range(2):
        rids = [f"{batch}{index:08}" for index in range(EARLY_FACTOR * MAX_RECENT)]
        stages.send(EndThinkingReq(rid="a", route="r", rids=[f"e{rid}" for rid in rids]))
        stages.send(AbortReq(rid="a", route="r", rids=rids))
        sizes.append((len(stages.processor.snapshot()), len(stages.detokenizer.snapshot())))
    assert sizes[0] == sizes[1]


def test_a_claim_beyond_capacity_is_refused_and_the_rest_go_on(stages):
    stages.processor = OutputProcessor(stages.vocab, stages.card, capacity=1)
    stages.claim("b")
    stages.claim("a")
    assert (stages.replies["a"].finish.failure.status, stages.control) == (503, [STOP])
    assert stages.row(0, [APPLE, EOS], rid="b").text == " apple"


@pytest.mark.parametrize(
    ("stop", "reason", "matched"),
    [
        ({"max_tokens": 1, "strings": ["pp"], "token_ids": [APPLE]}, "stop", APPLE),
        ({"max_tokens": 1, "strings": ["pp"]}, "stop", "pp"),
        ({"max_tokens": 1, "strings": [""]}, "length", None),
        ({"max_tokens": 2}, "error", None),
    ],
)
def test_verdicts_come_in_order(stages, stop, reason, matched):
    stages.claim(**stop)
    finish = stages.row(0, [APPLE], Extras(failure=Failure(message="No memory.", status=500))).finish
    assert (finish.reason, finish.matched) == (reason, matched)


def test_max_tokens_0_ends_with_a_row_of_no_tokens(stages):
    stages.claim(max_tokens=0)
    assert stages.row(0, []).finish.reason == "length"


def test_prompt_logprobs_pass_once_and_hold_the_finish_until_they_are_all_in(stages):
    prompt = encode("one two three four five")
    stages.claim(prompt=prompt, max_tokens=0)
    for start, stop in [(1, 3), (1, 2), (2, 4), (1, 5)]:
        reply = stages.row(
            0, [], Extras(prompt_logprobs=logprobs_of(prompt[start:stop]), prompt_offset=start)
        )
    assert b"".join(at.token.piece for at in reply.prompt_logprobs) == b" two three four five"
    assert reply.finish.reason == "length"


def test_a_gap_in_prompt_logprobs_is_an_error(stages):
    stages.claim(prompt=[APPLE] * 5)
    for start in (0, 3):
        reply = stages.row(0, [], Extras(prompt_logprobs=logprobs_of([APPLE] * 2), prompt_offset=start))
    assert reply.finish.failure.code == "bad_row"


def test_end_thinking_is_passed_to_each_new_holder_until_it_takes_effect(stages):
    job = {"prompt": encode("<think>"), "thinking": ThinkingParams()}
    stages.send(END_THINKING)
    stages.restart()
    stages.claim(**job)
    stages.row(0, [APPLE])
    stages.claim(**job)
    assert stages.control == [END_THINKING] * 3
    stages.row(1, list(markers_of().force), Extras(close_thinking_at=4))
    stages.claim(**job)
    assert stages.row(9, [EOS]).finish.reasoning_end == "requested"
    stages.send(END_THINKING)
    assert stages.control == [END_THINKING] * 3 + [STOP]
