"""The number of drafts, for the 27B's shape on a GPU."""

import pytest
import torch

from tokenbus.stages.executor.scheduler.drafts import DraftPolicy
from tokenbus.stages.executor.speculation.costs import PassTime

GPU = torch.device("cuda")
MODEL, HEAD = PassTime(GPU, 64, 25_600 * 10**6), PassTime(GPU, 1, 1_650 * 10**6)


def new_policy():
    return DraftPolicy(3, lambda rows, passes, each: MODEL(rows) + passes * HEAD(each))


@pytest.mark.parametrize(
    ("percent", "counts"), [(90, [3, 3, 1]), (60, [3, 2, 0]), (20, [1, 0, 0]), (0, [0, 0, 0])]
)
def test_it_falls_with_acceptance_and_with_load(percent, counts):
    policy = new_policy()
    for _ in range(200):
        policy.record(100, percent)
    assert [policy.choose(streams, streams, 256) for streams in (1, 64, 256)] == counts


@pytest.mark.parametrize("streams", [1, 64])
def test_useless_drafts_are_tried_again_but_seldom(streams):
    policy, counts = new_policy(), []
    for _ in range(2000):
        counts.append(policy.choose(streams, streams, 256))
        policy.record(streams * bool(counts[-1]), 0)
    assert any(counts[1000:])
    time = sum(MODEL(streams * (1 + count)) + count * HEAD(streams) for count in counts)
    assert time < 1.01 * len(counts) * MODEL(streams)
