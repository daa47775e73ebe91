"""Replay compares what a boundary carried, not how it was cut into rows. The fixture is the healthy case."""

import functools
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.fixtures.make import RECORDING
from tests.support.properties import tried
from tokenbus.cli import recording, replay
from tokenbus.schemas.outputs import Extras, Finish
from tokenbus.stages.decoding.offsets import OVERLOADED

HISTORY = recording.read(RECORDING)
TEXT = [entry for entry in HISTORY.logs["text"] if hasattr(entry.message, "texts")]
ROWS = [entry.message.select([row]) for entry in TEXT for row in range(len(entry.message))]
"""One for each token."""


@pytest.fixture(scope="module", autouse=True)
def one_tokenizer():
    loaded = functools.cache(functools.partial(replay.model_of, HISTORY, None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replay, "model_of", lambda *_: loaded())
        yield


def detokenizer_with(rows, **fields):
    entries = [replace(TEXT[0], position=position, message=row) for position, row in enumerate(rows, 1)]
    history = replace(HISTORY, logs=HISTORY.logs | {"text": entries}, **fields)
    return replay.rerun(history, None)[1]


def merged(rows):
    extras = [row.extras[0] for row in rows]
    logprobs = [entry for one in extras for entry in one.logprobs]
    return replace(
        rows[0],
        token_ids=[[token for row in rows for token in row.token_ids[0]]],
        texts=["".join(row.texts[0] for row in rows)],
        reasonings=["".join(row.reasonings[0] for row in rows)],
        reasoning_tokens=rows[-1].reasoning_tokens,
        extras=[replace(extras[0], logprobs=logprobs, finish=extras[-1].finish)],
    )


@tried(50)
@given(st.sets(st.integers(1, len(ROWS) - 1)), st.data())
def test_grouping_and_repeats_make_no_difference(cuts, data):
    edges = [0, *sorted(cuts), len(ROWS)]
    rows = [merged(ROWS[start:end]) for start, end in pairwise(edges)]
    died = data.draw(st.integers(0, len(rows)))
    resumed = data.draw(st.integers(0, died))
    check = detokenizer_with(rows[:died] + rows[resumed:])
    assert (check.differences, check.notes, check.tokens) == ([], [], len(ROWS))


def extras_with(row, **fields):
    return [replace(row.extras[0], **fields)]


@pytest.mark.parametrize(
    ("offset", "field", "spoil"),
    [
        (2, "reasoning", lambda row: replace(row, reasonings=[""])),
        (20, "text", lambda row: replace(row, texts=[row.texts[0] + "~"])),
        (9, "token_ids", lambda row: replace(row, token_ids=[[0]])),
        (4, "reasoning_tokens", lambda row: replace(row, reasoning_tokens=[0])),
        (
            6,
            "logprobs",
            lambda row: replace(row, extras=extras_with(row, logprobs=ROWS[0].extras[0].logprobs)),
        ),
        (0, "stats", lambda row: replace(row, extras=extras_with(row, stats=None))),
        (3, "finish", lambda row: replace(row, extras=extras_with(row, finish=Finish(reason="stop")))),
        (7, "offsets", lambda row: row.select([])),
    ],
)
def test_each_aspect_is_compared(offset, field, spoil):
    [difference] = detokenizer_with([*ROWS[:offset], spoil(ROWS[offset]), *ROWS[offset + 1 :]]).differences
    assert (difference.offset, difference.field) == (offset, field)


def test_missing_rows_differ_only_if_the_stage_has_been_through_their_input():
    assert detokenizer_with(ROWS[:10], handled={}).differences == []
    [difference] = detokenizer_with(ROWS[:10], handled={"tokens": 10**6}).differences
    assert (difference.offset, difference.recorded) == (10, None)


def test_a_failure_that_other_traffic_caused_is_no_difference():
    failure = Extras(finish=Finish(reason="error", failure=OVERLOADED))
    check = detokenizer_with([*ROWS[:5], replace(ROWS[5], token_ids=[[]], reasonings=[""], extras=[failure])])
    assert (check.differences, check.tokens) == ([], 5) and "overloaded" in check.notes[0]
