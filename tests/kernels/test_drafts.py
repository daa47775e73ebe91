"""Lengths, acceptance and n-gram drafts on the device, against plain Python."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import tried
from tokenbus.kernels.layout import SEGMENT, Layout, SampleRows
from tokenbus.kernels.lengths import accept_tokens, place_rows
from tokenbus.kernels.sampling import ngram
from tokenbus.kernels.sampling.gumbel import NO_TOKEN

WHICH = pytest.mark.parametrize("which", ["kernel", "reference"])
BITS = st.integers(0, 1)


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def rows_of(lengths, drafts, device):
    """Each slot's rows, and then one of padding."""
    rows = [
        (slot, lengths[slot] - 1 + at, at) for slot, count in enumerate(drafts) for at in range(count + 1)
    ]
    return SampleRows(*(ints(column, device) for column in zip(*rows, (-1, 0, 0), strict=True)))


@WHICH
def test_rows_are_placed_after_each_length(which, device):
    lengths, decodes = [1, SEGMENT, 2 * SEGMENT + 7, 50], 5
    rows = rows_of(lengths, [0, 2, 0, 0], device)
    expected = rows.positions.tolist()
    rows.positions.fill_(99)
    spans, sizes = ints([[-1, -1]] * 12, device), ints([decodes, 99, 1], device)
    layout = Layout(None, ints([99] * 8, device), sizes, spans, None, None, None)
    getattr(place_rows, which)(ints(lengths, device), rows, layout)
    assert rows.positions.tolist() == expected
    assert layout.positions.tolist() == [*expected[:decodes], 99, 99, 99]
    wanted = [[row, segment] for row in range(decodes) for segment in range(expected[row] // SEGMENT + 1)]
    assert (spans.tolist(), sizes.tolist()) == (wanted + [[-1, -1]] * 3, [decodes, 9, 1])


@WHICH
@tried(40)
@given(sequences=st.lists(st.lists(st.tuples(BITS, BITS), min_size=1, max_size=4), min_size=1, max_size=3))
def test_drafts_are_accepted_up_to_the_first_that_differs(which, device, sequences):
    """A sequence is a list of the token in its table after each row, and the token sampled there."""
    tokens = ints([([7, 7] + [draft for draft, _ in pairs] + [9] * 4)[:6] for pairs in sequences], device)
    lengths, rows = (
        ints([2] * len(sequences), device),
        rows_of([2] * 3, [len(s) - 1 for s in sequences], device),
    )
    sampled = ints([token for pairs in sequences for _, token in pairs] + [5], device)
    counts = torch.zeros_like(sampled)
    getattr(accept_tokens, which)(sampled, rows, tokens, lengths, counts)
    for slot, pairs in enumerate(sequences):
        count = next((at for at, (draft, token) in enumerate(pairs, 1) if draft != token), len(pairs))
        assert tokens[slot, : lengths[slot]].tolist() == [7, 7] + [token for _, token in pairs[:count]]
        assert counts[sum(map(len, sequences[:slot]))] == count


@WHICH
def test_a_row_without_a_token_accepts_no_draft_and_leaves_a_valid_id(which, device):
    tokens, lengths = ints([[7, 3, 0, 5, 9]], device), ints([1], device)
    sampled = ints([3, NO_TOKEN, 5, 6, 0], device)
    counts = torch.zeros_like(sampled)
    getattr(accept_tokens, which)(sampled, rows_of([1], [3], device), tokens, lengths, counts)
    assert (tokens[0, : lengths[0]].tolist(), counts[0]) == ([7, 3, 0], 2)


@WHICH
@tried(40)
@given(history=st.lists(st.integers(0, 2), min_size=1, max_size=40))
def test_drafts_continue_the_latest_of_the_longest_matches(which, device, history):
    def match(end):
        return max(
            n
            for n in range(min(end, ngram.LONGEST_MATCH) + 1)
            if history[end - n : end] == history[length - n :]
        )

    length = len(history)
    matched, source = max((match(end), end) for end in range(max(length - 24, 0), length))
    drafts = (history[source:] * 3)[:3]
    tokens, matches = ints([history + [9] * 4], device), ints([-1] * 3, device)
    with mock.patch.multiple(ngram, LOOK_BACK=24, BLOCK=16):
        getattr(ngram.propose_ngrams, which)(
            tokens, ints([length], device), rows_of([length], [1], device), 3, matches
        )
    assert tokens[0].tolist() == [*history, *drafts, 9]
    assert matches.tolist() == [matched, -1, -1]
