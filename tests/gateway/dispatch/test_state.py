"""Delivery is at least once; what a reply takes is exactly once."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.stand import state_for
from tokenbus.gateway.errors import ApiError
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.outputs import Extras, Finish, Logprob, PositionLogprobs
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.requests import (
    GenerateOptions,
    GenerateReqInput,
    PromptInfo,
    TokenizerVerdict,
    TokenPrompt,
)

LENGTH = Finish(reason="length")


def new_state():
    request = GenerateReqInput(
        rid=new_request_id(),
        route="route",
        prompts=[TokenPrompt(token_ids=[1])],
        seed=0,
        options=GenerateOptions(logprobs=LogprobParams(prompt_from=0)),
        received_time=0.0,
    )
    return state_for(request)


def scores(ids):
    return [PositionLogprobs(token=Logprob(token_id=token, logprob=-1.0)) for token in ids]


def spell(ids):
    return "".join(f"<{token}>" for token in ids)


def feed(state, offset, ids, **extras):
    extras = Extras(logprobs=scores(ids), **extras)
    state.on_row(state.samples[0], 1, offset, list(ids), spell(ids), "", 0, extras)


@settings(derandomize=True, deadline=None)
@given(st.data(), st.lists(st.integers(1, 3), max_size=3), st.lists(st.integers(1, 3), max_size=8))
def test_any_replay_and_any_pace_of_reading_give_each_row_once(data, prompt_sizes, sizes):
    rows, prompt_len, length = [], 0, 0
    for size in prompt_sizes:
        part = scores(range(prompt_len, prompt_len + size))
        rows.append((0, [], {"prompt_logprobs": part, "prompt_offset": prompt_len}))
        prompt_len += size
    for size in sizes:
        rows.append((length, range(length, length + size), {}))
        length += size
    rows.append((length, [], {"finish": LENGTH}))

    state, taken = new_state(), []
    for end in range(1, len(rows) + 1):
        for offset, ids, extras in rows[data.draw(st.integers(0, end - 1)) : end] * 2:
            feed(state, offset, ids, **extras)
            if data.draw(st.booleans()):
                taken += state.take()
    taken += state.take()

    assert state.failure is None
    assert [token for delta in taken for token in delta.token_ids] == list(range(length))
    assert "".join(text for delta in taken for text in delta.texts) == spell(range(length))
    assert [entry for delta in taken for entry in delta.logprobs] == scores(range(length))
    assert [delta.finish for delta in taken if delta.finish] == [LENGTH]
    assert [delta.offset for delta in taken].count(0) == 1
    assert state.samples[0].prompt_logprobs == scores(range(prompt_len))


@pytest.mark.parametrize(
    ("offset", "ids", "extras"),
    [
        (3, [3], {}),
        (1, [1, 2], {}),
        (0, [], {"finish": LENGTH}),
        (2, [], {"prompt_logprobs": scores([1]), "prompt_offset": 1}),
    ],
)
def test_a_row_that_does_not_fit_fails_the_request_and_keeps_what_came_before(offset, ids, extras):
    state = new_state()
    feed(state, 0, [0, 1])
    feed(state, offset, ids, **extras)
    feed(state, 2, [2])
    assert (state.failure.status, state.failure.code) == (500, "stream_gap")
    assert [delta.token_ids for delta in state.take()] == [[0, 1]]


@pytest.mark.parametrize("offset", [0, 1, 5])
def test_a_failure_from_upstream_is_reported_wherever_it_lands(offset):
    state, failure = new_state(), Failure(message="out of memory", status=500)
    feed(state, 0, [0])
    feed(state, offset, [], finish=Finish(reason="error", failure=failure))
    with pytest.raises(ApiError, match="out of memory"):
        asyncio.run(state.joined())


def test_rows_that_overtake_the_verdict_are_kept():
    async def reply():
        state = new_state()
        accepted = asyncio.create_task(state.accepted())
        feed(state, 0, [0, 1], finish=LENGTH)
        await asyncio.sleep(0)
        assert not accepted.done()
        for length in (7, 8):
            prompts = [PromptInfo(num_tokens=length)]
            state.on_verdict(TokenizerVerdict(rid=state.rid, route="route", prompts=prompts))
        await accepted
        return await state.joined(), state.usage(state.samples)

    (delta,), usage = asyncio.run(reply())
    assert (delta.token_ids, usage.prompt_tokens, usage.completion_tokens) == ([0, 1], 7, 2)
