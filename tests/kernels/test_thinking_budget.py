"""The budget kernels and their references against the Python rule, for any markers, history and drafts."""

import copy
import itertools
from typing import get_args
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.properties import tried
from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling import thinking_budget as budget
from tokenbus.kernels.sampling.thinking_budget_table import FORCED_LOGIT, Field, RuleTable
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import INT32_MAX, Phrase, ThinkingParams
from tokenbus.schemas.thinking import Rule, State, ThinkingScan

PIECES = [b"{", b"b", b" c", b'"', b"\n", b" ", b"\xf0", b"x\xe2\x82", b"\x9f", b"\x9f\xa6"]
TOKEN = st.integers(0, len(PIECES) - 1)
SLOT = 1


@st.composite
def histories(draw):
    """Markers from a small alphabet overlap and nest, and texts are built from their pieces."""

    def marker(least, most):
        return tuple(draw(st.lists(TOKEN, min_size=least, max_size=most)))

    end = marker(1, 3)
    markers = Markers(
        start=marker(1, 2),
        end=end,
        force=marker(0, 1) * 2 + end,
        sentence=marker(1, 3) + end,
        tool=marker(0, 2),
        tool_closer=marker(0, 2),
        channels=draw(st.booleans()),
    )
    parts = [markers.start] * 3 + [end, markers.tool, (*markers.tool, 0), markers.tool_closer]
    parts += [markers.force[:-1], markers.sentence[:1]]

    def text(most):
        pieces = draw(st.lists(st.sampled_from(parts) | st.tuples(TOKEN), max_size=most))
        return [token for piece in pieces for token in piece]

    history = [*text(2), *draw(st.sampled_from([markers.start, (1,)])), *text(12)]
    params = ThinkingParams(
        budget=draw(st.integers(0, 8) | st.just(INT32_MAX)),
        close_at=draw(st.just(INT32_MAX) | st.integers(0, 40)),
        phrase=draw(st.sampled_from(get_args(Phrase))),
    )
    first = draw(st.integers(0, min(len(history), 3)))
    steps = [(text(2)[:3], text(2)) for _ in range(draw(st.integers(1, 4)))]
    return markers, params, ThinkingScan(State(draw(st.booleans()), params.phrase), first), history, steps


class OnDevice:
    def __init__(self, which, device, markers, params, scan, history):
        self.which, self.device = which, device
        self.table = RuleTable.build(Rule(markers, PIECES), device)
        self.committed = list(history)
        stale = list(itertools.islice(itertools.cycle(markers.start), len(history) + 60))
        self.tokens = self.ints([stale] * 2)
        self.tokens[SLOT, : len(history)] = self.ints(history)
        self.scans = self.ints([[-1] * len(Field), [*self.row_of(scan), params.budget, params.close_at]])
        getattr(budget.scan_history, which)(
            self.scans, self.ints([[SLOT, len(history)]]), len(history), self.tokens, self.table
        )

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def row_of(self, scan):
        return [self.table.numbers[scan.state], scan.position, scan.spent]

    def forced(self, drafts):
        """Each row's forced token, between a row of a slot without a budget and a row of padding."""
        length, depths = len(self.committed), range(len(drafts) + 1)
        self.tokens[SLOT, : length + len(drafts)] = self.ints(self.committed + drafts)
        rows = [(0, 3, 0), *((SLOT, length - 1 + depth, depth) for depth in depths), (-1, 0, 0)]
        logits = torch.zeros(len(rows), len(PIECES), device=self.device)
        columns = SampleRows(*map(self.ints, zip(*rows, strict=True)))
        getattr(budget.force_phrase, self.which)(logits, columns, self.scans, self.tokens, self.table)
        assert ((logits == 0) | (logits == FORCED_LOGIT)).all()
        changed = [row.nonzero()[:, 0].tolist() for row in logits]
        assert changed[0] == changed[-1] == []
        return changed[1:-1]

    def phrase(self, most):
        """The drafts of what will be forced, and how many such tokens were counted."""
        length, certain = len(self.committed), self.ints([9] * 4)
        self.tokens[SLOT, :length], before = self.ints(self.committed), self.tokens.clone()
        rows = SampleRows(*map(self.ints, ([0, SLOT, SLOT, -1], [0] * 4, [0, 0, 1, 0])))
        arguments = self.scans, self.tokens, self.ints([3, length]), self.table, most
        getattr(budget.draft_phrase, self.which)(certain, rows, *arguments)
        end = length + min(count := int(certain[1]), most)
        assert certain.tolist() == [0, count, 0, 0]
        assert self.tokens[SLOT, end:].equal(before[SLOT, end:])
        return self.tokens[SLOT, length:end].tolist(), count

    def assert_cache_is(self, scan):
        assert self.scans[SLOT, : Field.BUDGET].tolist() == self.row_of(scan)


def check(which, device, markers, params, scan, history, steps):
    rule, scan = Rule(markers, PIECES), copy.copy(scan)
    subject = OnDevice(which, device, markers, params, scan, history)
    for token in history[scan.position :]:
        scan.advance(rule, token)
    subject.assert_cache_is(scan)
    for drafts, committed in steps:
        ahead, phrase = copy.copy(scan), []
        while len(phrase) < 5 and (forced := ahead.forced(rule, params)):
            phrase.append(forced.token)
            ahead.advance(rule, forced.token)
        assert subject.phrase(2) == (phrase[:2], len(phrase))
        ahead, expected = copy.copy(scan), []
        for draft in [*drafts, 0]:
            forced = ahead.forced(rule, params)
            expected.append([] if forced is None else [forced.token])
            ahead.advance(rule, draft)
        assert subject.forced(drafts) == expected
        subject.assert_cache_is(scan)
        for token in expected[0] + committed:
            scan.advance(rule, token)
            subject.committed.append(token)


@tried(150)
@given(histories())
def test_the_references_follow_the_rule(history):
    check("reference", torch.device("cpu"), *history)


@tried(40)
@given(history=histories())
def test_the_kernels_follow_the_rule(history, device):
    with mock.patch.object(budget, "SCAN_SPAN", 8):  # so that markers straddle spans
        check("kernel", device, *history)


@pytest.mark.parametrize("which", ["kernel", "reference"])
def test_a_long_history_is_scanned_across_full_size_spans(which, device):
    markers = Markers(start=(1, 2), end=(2, 2, 3), force=(7, 2, 2, 3), tool=(5,), tool_closer=(3,))
    history = [1, 2, 0, 2, 2, 3, 4, 1, 2] + [0] * (2 * budget.SCAN_SPAN - 11) + [2, 2, 3]
    history += [1, 2, 5, 0, 3, 0, 2, 2, 3] * 60 + [1, 2, 0]
    params, scan = ThinkingParams(budget=2 * budget.SCAN_SPAN), ThinkingScan(State(True, "force"), 0)
    check(which, device, markers, params, scan, history, [([0, 7], [0]), ([7, 2, 2], [])])
