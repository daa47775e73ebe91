"""The budget kernels and their twins against the plain-Python rule, for any markers, history and drafts."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.properties import tried
from tokenbus.kernels import budget
from tokenbus.kernels.budget_state import FORCED_LOGIT, Field, MarkerTable
from tokenbus.kernels.layout import SampleRows
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import INT32_MAX, ThinkingParams
from tokenbus.schemas.thinking import ThinkingScan

PIECES = [b"a", b"b", b"c", b"", b"\xf0", b"x\xe2\x82", b"\x9f", b"\x9f\xa6"]
TOKEN = st.integers(0, len(PIECES) - 1)
SLOT = 1


@st.composite
def histories(draw):
    """Markers from a small alphabet overlap and nest, and texts are built from their pieces."""

    def marker(least, most):
        return tuple(draw(st.lists(TOKEN, min_size=least, max_size=most)))

    end = marker(1, 3)
    markers = Markers(start=marker(1, 2), end=end, force=marker(0, 1) * 2 + end, tool=marker(0, 1) * 2)
    parts = [markers.start] * 3 + [markers.end, markers.tool, markers.force[:-1], markers.force[:1]]

    def text(most):
        pieces = draw(st.lists(st.sampled_from(parts) | st.tuples(TOKEN), max_size=most))
        return [token for piece in pieces for token in piece]

    prompt, resumed = [draw(TOKEN), *text(10)], text(10)
    params = ThinkingParams(
        scan_from=draw(st.just(0) | st.integers(0, len(prompt))),
        budget=draw(st.integers(0, 8) | st.just(INT32_MAX)),
        close_at=draw(st.just(INT32_MAX) | st.integers(0, 40)),
    )
    steps = [(text(2)[:3], text(2)) for _ in range(draw(st.integers(1, 4)))]
    return markers, params, prompt, resumed, steps


class OnDevice:
    def __init__(self, which, device, markers, params, prompt, resumed):
        self.which, self.device = which, device
        self.table = MarkerTable.build(
            markers.start, markers.end, markers.tool, markers.force, PIECES, device
        )
        self.committed = prompt + resumed
        stale = list(itertools.islice(itertools.cycle(markers.start), len(self.committed) + 40))
        self.tokens = self.ints([stale] * 2)
        self.tokens[SLOT, : len(self.committed)] = self.ints(self.committed)
        state = [params.scan_from, len(prompt), params.budget, params.close_at, len(self.committed), 7, 7, 1]
        self.states = self.ints([[-1] * len(Field), state])
        getattr(budget.scan_history, which)(self.states, self.ints([SLOT]), self.tokens, self.table)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def forced(self, drafts):
        """Each row's forced token, between a row of a slot without a budget and a row of padding."""
        length, depths = len(self.committed), range(len(drafts) + 1)
        self.tokens[SLOT, : length + len(drafts)] = self.ints(self.committed + drafts)
        rows = [(0, 3, 0), *((SLOT, length - 1 + depth, depth) for depth in depths), (-1, 0, 0)]
        logits = torch.zeros(len(rows), len(PIECES), device=self.device)
        columns = SampleRows(*map(self.ints, zip(*rows, strict=True)))
        getattr(budget.force_phrase, self.which)(logits, columns, self.states, self.tokens, self.table)
        assert ((logits == 0) | (logits == FORCED_LOGIT)).all()
        changed = [row.nonzero()[:, 0].tolist() for row in logits]
        assert changed[0] == changed[-1] == []
        return changed[1:-1]

    def assert_cache_is(self, scan):
        opened_at = -1 if scan.opened_at is None else scan.opened_at
        assert self.states[SLOT, Field.SCANNED :].tolist() == [
            scan.position,
            opened_at,
            scan.spent,
            scan.in_tool_call,
        ]


def check(which, device, markers, params, prompt, resumed, steps):
    scan = ThinkingScan.after_prompt(markers, prompt[params.scan_from :], params.scan_from)
    for token in resumed:
        scan.advance(markers, token)
    subject = OnDevice(which, device, markers, params, prompt, resumed)
    subject.assert_cache_is(scan)
    for drafts, committed in steps:
        ahead, expected = copy.copy(scan), []
        for draft in [*drafts, 0]:
            forced = ahead.forced_token(markers, params, PIECES)
            expected.append([] if forced is None else [forced])
            ahead.advance(markers, draft)
        assert subject.forced(drafts) == expected
        subject.assert_cache_is(scan)
        for token in expected[0] + committed:
            scan.advance(markers, token)
            subject.committed.append(token)


@tried(300)
@given(histories())
def test_the_twins_follow_the_rule(history):
    check("twin", torch.device("cpu"), *history)


@tried(40)
@given(history=histories())
def test_the_kernels_follow_the_rule(history, device):
    with mock.patch.object(budget, "SCAN_SPAN", 8):  # so that markers straddle spans
        check("kernel", device, *history)


@pytest.mark.parametrize("which", ["kernel", "twin"])
def test_a_long_history_is_scanned_across_full_size_spans(which, device):
    markers = Markers(start=(1, 2), end=(2, 2, 3), force=(7, 2, 2, 3), tool=(5,))
    prompt = [1, 2, 0, 2, 2, 3, 0, 1, 2] + [0] * (2 * budget.SCAN_SPAN - 1)
    resumed = [0] * (budget.SCAN_SPAN - 1) + [2, 2, 3] + [1, 2, 0, 0, 2, 2, 3] * 200 + [1, 2, 0]
    params = ThinkingParams(budget=3 * budget.SCAN_SPAN)
    check(which, device, markers, params, prompt, resumed, [([0, 7], [0]), ([7, 2, 2], [])])
