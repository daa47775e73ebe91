"""Routing, grouping, the grouped matmul and the combining, against their references."""

import pytest
import torch

from tests.kernels.test_four_bit import KINDS, random_four_bit
from tests.kernels.test_fp8 import random_fp8
from tests.kernels.test_layers import assert_close
from tests.kernels.test_scaled_matmul import random_blocks
from tokenbus.kernels.gemm.matmul import Epilogue
from tokenbus.kernels.moe.grouped_matmul import grouped_matmul
from tokenbus.kernels.moe.reorder import reorder_inputs
from tokenbus.kernels.moe.routing import SigmoidRule, combine, group, route, route_by_sigmoid


def slots_of(rows, padding, device):
    return torch.tensor([0] * (rows - padding) + [-1] * padding, dtype=torch.int32, device=device)


def random_routes(rows, experts, picks, device):
    """The last two rows are padding, nobody picks expert 1, and all pick expert 2."""
    logits = torch.randn(rows, experts, device=device)
    logits[:, 1], logits[:, 2] = -9, 4
    return route.reference(logits, slots_of(rows, 2, device), picks, True)


def random_weight(fp8, rows, depth, device, dtype):
    if fp8 == "blocks":
        return random_blocks(rows, depth, device)
    if fp8 in KINDS:
        return random_four_bit(fp8, rows, depth, device, dtype)[0]
    if fp8:
        return random_fp8(rows, depth, device, dtype)
    return torch.randn(rows, depth, device=device, dtype=dtype) / depth**0.5


@pytest.mark.parametrize(("experts", "picks", "normalize"), [(128, 8, True), (6, 3, False), (5, 5, True)])
def test_routing_matches_its_reference_and_the_lower_expert_wins_a_tie(experts, picks, normalize, device):
    logits, slots = (2 * torch.randn(7, experts, device=device)).round(), slots_of(7, 2, device)
    ours, exact = (way(logits, slots, picks, normalize) for way in (route.kernel, route.reference))
    torch.testing.assert_close(ours, exact)
    assert ours.experts[0].tolist() == sorted(range(experts), key=lambda one: -logits[0, one])[:picks]
    assert (ours.experts[-2:] == -1).all()


@pytest.mark.parametrize(
    ("experts", "rule"),
    [(256, (8, 8, 4, True, 2.5)), (64, (4, 1, 1, True, 1.8)), (9, (3, 3, 2, False, 1.0))],
)
def test_routing_by_sigmoid_matches_its_reference(experts, rule, device):
    logits, slots = torch.randn(9, experts, device=device), slots_of(9, 2, device)
    bias, rule = torch.randn(experts, device=device) / 4 - 1, SigmoidRule(*rule)
    ours = route_by_sigmoid.kernel(logits, bias, slots, rule)
    torch.testing.assert_close(ours, route_by_sigmoid.reference(logits, bias, slots, rule))
    broken = route_by_sigmoid.kernel(logits * torch.nan, bias, slots, rule)
    assert broken.experts[0].tolist() == list(range(rule.picks))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_still_picks_different_experts(value, device):
    routes = route.kernel(torch.full((1, 6), value, device=device), slots_of(1, 0, device), 4, True)
    assert routes.experts.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("rows", [3, 800])
@pytest.mark.parametrize("way", [group.kernel, group.reference], ids=["kernel", "reference"])
def test_grouping_lists_each_experts_pairs_in_order(way, rows, device):
    experts = random_routes(rows, 6, 3, device).experts
    groups = way(experts, experts.new_full((6,), 99))
    for expert, count in enumerate(groups.counts.tolist()):
        expected = [pair for pair, one in enumerate(experts.flatten().tolist()) if one == expert]
        assert groups.pairs[expert, :count].tolist() == expected


@pytest.mark.parametrize(
    ("rows", "epilogue", "fp8"),
    [
        (3, Epilogue.STORE, True),
        (20, Epilogue.SWIGLU, True),
        (20, Epilogue.STORE, False),
        (3, Epilogue.CLAMPED_SWIGLU, "mxfp4"),
        (20, Epilogue.STORE, "symmetric"),
        (140, Epilogue.SWIGLU, "with zero points"),
        (20, Epilogue.CLAMPED_SWIGLU, False),
        (140, Epilogue.SWIGLU, False),
    ],
)
def test_the_grouped_matmul_matches_its_reference(rows, epilogue, fp8, device, dtype):
    experts, picks, columns, depth = 5, 2, 80, 136 if rows < 100 else 40
    routes = random_routes(rows, experts, picks, device)
    groups, real = group.reference(routes.experts, routes.experts.new_empty(experts)), (rows - 2) * picks
    x = torch.randn(rows * (picks if epilogue is Epilogue.STORE else 1), depth, device=device, dtype=dtype)
    weight = random_weight(fp8, experts * columns, depth, device, dtype)
    bias = exact_bias = None
    if epilogue is Epilogue.CLAMPED_SWIGLU:  # large enough to reach the clamps
        bias = 6 * torch.randn(experts * columns, device=device, dtype=dtype)
        exact_bias = bias.double()
    exact_weight = weight if fp8 else weight.double()
    exact = grouped_matmul.reference(x.double(), exact_weight, groups, epilogue, exact_bias)
    assert_close(grouped_matmul.kernel(x, weight, groups, epilogue, bias)[:real], exact[:real])


@pytest.mark.parametrize(
    ("rows", "epilogue"), [(3, Epilogue.STORE), (20, Epilogue.SWIGLU), (140, Epilogue.STORE)]
)
@pytest.mark.usefixtures("fp8_device")
def test_with_rounded_activations_it_matches_its_reference(rows, epilogue, device, half):
    experts, picks, columns, depth = 5, 2, 256, 384
    routes = random_routes(rows, experts, picks, device)
    groups, real = group.reference(routes.experts, routes.experts.new_empty(experts)), (rows - 2) * picks
    x = torch.randn(rows * (picks if epilogue is Epilogue.STORE else 1), depth, device=device, dtype=half)
    weight = random_blocks(experts * columns, depth, device)
    exact = grouped_matmul.reference(x.double(), weight, groups, epilogue)
    assert_close(grouped_matmul.kernel(x, weight, groups, epilogue)[:real], exact[:real])


@pytest.mark.parametrize("rows_a_token", [1, 2])
def test_each_pair_gets_its_inputs_in_its_experts_order(rows_a_token, device):
    routes = random_routes(20, 5, 2, device)
    groups = group.reference(routes.experts, routes.experts.new_empty(5))
    x, orders = torch.randn(20 * rows_a_token, 40, device=device), torch.rand(5, 40, device=device).argsort(1)
    expected = x.repeat_interleave(2 // rows_a_token, 0).gather(1, orders[routes.experts.flatten()])
    for way in (reorder_inputs.kernel, reorder_inputs.reference):
        assert torch.equal(way(x, orders.int(), groups)[:36], expected[:36])


@pytest.mark.parametrize("scaled", [False, True])
def test_combining_matches_its_reference_and_leaves_padding_alone(scaled, device, dtype):
    scales = torch.randn(6, device=device, dtype=dtype) if scaled else None
    routes = random_routes(5, 6, 3, device)
    residual, outputs = (torch.randn(rows, 1096, device=device, dtype=dtype) for rows in (5, 15))
    outputs[-6:] = torch.nan
    exact = residual.double()
    combine.kernel(residual, outputs, routes, scales)
    combine.reference(exact, outputs.double(), routes, scales)
    assert_close(residual, exact)


@pytest.mark.parametrize("fp8", [False, True, "blocks", "with zero points", "mxfp4"])
def test_a_row_has_the_same_bits_in_any_batch(fp8, gpu, request):
    if fp8 == "blocks":
        request.getfixturevalue("fp8_device")
    x, logits = torch.randn(4096, 1024, device=gpu, dtype=torch.bfloat16), torch.randn(4096, 32, device=gpu)
    gate_up, down = (random_weight(fp8, 32 * n, k, gpu, x.dtype) for n, k in [(768, 1024), (1024, 384)])

    def mixed(rows):
        routes, out = route(logits[-rows:].clone(), slots_of(rows, 0, gpu), 4, True), x[-rows:].clone()
        groups = group(routes.experts, routes.experts.new_empty(32))
        inner = grouped_matmul(out, gate_up, groups, Epilogue.SWIGLU)
        combine(out, grouped_matmul(inner, down, groups, Epilogue.STORE), routes)
        return out

    whole = mixed(len(x))
    for rows in (1, 16, 64, 128, 256, 1024):
        assert torch.equal(mixed(rows), whole[-rows:]), rows
