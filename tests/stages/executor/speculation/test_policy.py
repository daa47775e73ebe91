"""The number of drafts, for the 27B's shape in FP8 on Hopper."""

from unittest import mock

import pytest
import torch

from benchmarks.make_model import write_model
from tokenbus.kernels.backend import Gpu
from tokenbus.stages.executor.layers import quantization
from tokenbus.stages.executor.models.registry import define_decoder
from tokenbus.stages.executor.scheduler.drafts import DraftPolicy
from tokenbus.stages.executor.speculation.costs import PassTime


@pytest.fixture(scope="module")
def step_time(tmp_path_factory):
    write_model("qwen3.5-27b-fp8", folder := tmp_path_factory.mktemp("27b"))
    model = define_decoder(folder, 4096)
    model.device, model.dtype = torch.device("cuda"), torch.bfloat16
    with mock.patch.object(quantization, "gpu_of", lambda _: Gpu(132, 227 * 1024, True, True)):
        target, head = PassTime.of(model, model.layers), PassTime.of(model, [model.mtp_head.layer])
    return lambda rows, passes, each: target(rows) + passes * head(each)


@pytest.mark.parametrize(("streams", "measured"), [(1, 1.29), (64, 1.99)])
def test_the_estimate_for_three_drafts_is_near_an_h200_s_time(streams, measured, step_time):
    assert step_time(4 * streams, 3, streams) / step_time(streams, 0, 0) == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("percent", "counts"), [(90, [3, 3, 1]), (60, [3, 1, 0]), (20, [1, 0, 0]), (0, [0, 0, 0])]
)
def test_it_falls_with_acceptance_and_with_load(percent, counts, step_time):
    policy = DraftPolicy(3, step_time)
    for _ in range(200):
        policy.record(100, percent)
    assert [policy.choose(streams, streams, 256) for streams in (1, 64, 256)] == counts


@pytest.mark.parametrize("streams", [1, 64])
def test_useless_drafts_are_tried_again_but_seldom(streams, step_time):
    policy, counts = DraftPolicy(3, step_time), []
    for _ in range(2000):
        counts.append(policy.choose(streams, streams, 256))
        policy.record(streams * bool(counts[-1]), 0)
    assert any(counts[1000:])
    time = sum(step_time(streams * (1 + count), count, streams) for count in counts)
    assert time < 1.01 * len(counts) * step_time(streams, 0, 0)
