"""The sampling kernels against their references, and both against the intended distribution."""

import itertools
import math

import pytest
import torch

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.sampling.gumbel import NO_TOKEN, sample
from tokenbus.kernels.sampling.logits import log_normalizer, mask_tokens, penalize
from tokenbus.kernels.sampling.topk_topp import Filters, cutoffs

VOCAB = 9001


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def filters_of(settings, device):
    temperature, min_p, top_k, top_p = torch.tensor(settings, device=device).T.contiguous()
    return Filters(temperature, min_p, top_k.int(), top_p)


def intended(logits, temperature, min_p, top_k, top_p):
    """The distribution as the options define it, by sorting."""
    weights = sorted(
        ((math.exp(logit / temperature), token) for token, logit in enumerate(logits)), reverse=True
    )
    weights = [entry for entry in weights if entry[0] >= min_p * weights[0][0]][: top_k or None]
    before = itertools.accumulate((weight for weight, _ in weights), initial=0)
    total = sum(weight for weight, _ in weights)
    weights = [
        entry for entry, mass in zip(weights, before, strict=False) if top_p == 1 or mass < top_p * total
    ]
    total = sum(weight for weight, _ in weights)
    return {token: weight / total for weight, token in weights}


def draw(op, logits, slots, positions, temperatures, seeds, levels=None):
    rows = SampleRows(slots, positions, torch.zeros_like(slots))
    op(logits, rows, temperatures, seeds, levels, out := torch.zeros_like(slots))
    return out


@pytest.mark.parametrize("which", ["kernel", "reference"])
def test_cutoffs_keep_exactly_the_intended_tokens(which, device):
    settings = [
        (0.6, 0, 20, 0.95),
        (1.0, 0, 1, 1),
        (1.0, 0, 500, 1),
        (0.3, 0, 0, 0.9),
        (2.0, 0, 0, 0.5),
        (1.0, 0, 0, 1e-9),
        (0.8, 0.05, 0, 1),
        (1.5, 0.01, 40, 0.7),
        (1.0, 1, 0, 1),
        (1.0, 0, 0, 1),
    ]
    logits = 3 * torch.randn(len(settings), VOCAB, device=device)
    slots = ints(range(len(settings)), device)
    levels = getattr(cutoffs, which)(logits, slots, filters_of(settings, device))
    for row, level, setting in zip(logits, levels, settings, strict=True):
        assert set((row >= level).nonzero()[:, 0].tolist()) == set(intended(row.tolist(), *setting)), setting


@pytest.mark.parametrize("which", ["kernel", "reference"])
def test_ties_masks_and_forced_logits_still_give_a_valid_token(which, device):
    logits = torch.randn(4, VOCAB, device=device)
    logits[0, [5, 700, 8000]] = 9
    logits[1], logits[1, 4500] = -torch.inf, -50
    logits[2, 8999] = 1e9
    filters = filters_of([(1.0, 0, 2, 0.5), (1.0, 0.1, 20, 0.9), (1000.0, 0, 20, 0.99)], device)
    slots = ints([0, 1, 2, -1], device)
    levels = getattr(cutoffs, which)(logits, slots, filters)
    assert (logits[0] >= levels[0]).sum() == 3
    seeds = torch.arange(5, device=device)
    drawn = draw(
        getattr(sample, which), logits, slots, slots * 0, filters.temperature, seeds, levels
    ).tolist()
    assert drawn[0] in (5, 700, 8000)
    assert drawn[1:3] == [4500, 8999]


def broken_logits(device):
    """Every row but the first is not finite, in one place or in many."""
    logits = torch.randn(8, VOCAB, device=device)
    logits[0, ::2] = -torch.inf
    logits[1], logits[2, 0], logits[3, -1] = torch.nan, torch.nan, torch.nan
    logits[4, 5000], logits[5, ::2], logits[5, 1::2] = torch.inf, torch.inf, -torch.inf
    logits[6], logits[6, 17] = torch.nan, 1e9
    logits[7] = -torch.inf
    return logits


@pytest.mark.parametrize("which", ["kernel", "reference"])
@pytest.mark.parametrize(
    "setting", [(0, 0, 0, 1), (1.0, 0, 0, 1), (0.7, 0, 5, 1), (0.7, 0, 0, 0.9), (0.7, 0.1, 20, 0.9)]
)
def test_a_row_that_is_not_finite_gives_no_token(which, setting, device):
    logits = broken_logits(device)
    slots, filters = ints([0] * len(logits), device), filters_of([setting], device)
    levels = getattr(cutoffs, which)(logits, slots, filters) if setting[1:] != (0, 0, 1) else None
    drawn = draw(getattr(sample, which), logits, slots, slots, filters.temperature, slots.long(), levels)
    assert logits[0, drawn[0]].isfinite()
    assert (drawn == NO_TOKEN).tolist() == [False] + [True] * 7


@pytest.mark.parametrize("which", ["kernel", "reference"])
def test_a_row_with_nan_or_infinity_has_no_normalizer(which, device):
    normalizers = getattr(log_normalizer, which)(broken_logits(device)[:-1])
    assert normalizers.isnan().tolist() == [False] + [True] * 6


def test_the_draw_matches_its_reference(device):
    count = 24
    logits = torch.randn(count, VOCAB, device=device)
    slots, positions = (
        torch.randperm(count, device=device).int(),
        torch.randint(5000, [count], device=device).int(),
    )
    temperatures = torch.tensor([0, 0.5, 1, 2] * 6, device=device)
    arguments = (logits, slots, positions, temperatures, torch.randint(2**63 - 1, [count], device=device))
    drawn = draw(sample.kernel, *arguments)
    assert torch.equal(drawn, draw(sample.reference, *arguments))
    likeliest, greedy = drawn == logits.argmax(1), temperatures[slots] == 0
    assert likeliest[greedy].all()
    assert not likeliest[~greedy].all()


@pytest.mark.parametrize("varied", ["seed", "position"])
@pytest.mark.parametrize(
    "setting",
    [
        (1.0, 0, 0, 1),
        (0.5, 0, 0, 1),
        (2.0, 0, 7, 1),
        (1.0, 0, 0, 0.8),
        (1.0, 0.1, 0, 1),
        (1.5, 0.02, 20, 0.9),
    ],
)
def test_frequencies_follow_the_intended_distribution(setting, varied, device):
    """Pearson's test on 40,000 draws, failing beyond about 4.5 standard deviations."""
    draws, logits = 40_000, torch.randn(1, 48, device=device)
    filters = filters_of([setting], device)
    level = cutoffs(logits, ints([0], device), filters)
    steps = ints(range(draws), device)
    slots, positions = (steps, steps * 0) if varied == "seed" else (steps * 0, steps)
    seeds = torch.arange(int(slots.max()) + 1, device=device)
    temperatures = filters.temperature.repeat(len(seeds))
    drawn = draw(sample, logits.repeat(draws, 1), slots, positions, temperatures, seeds, level.repeat(draws))

    counts, expected = drawn.bincount(minlength=48).tolist(), intended(logits[0].tolist(), *setting)
    assert sum(counts[token] for token in expected) == draws
    statistic = sum(
        (counts[token] - draws * share) ** 2 / (draws * share) for token, share in expected.items()
    )
    spread = 2 / (9 * (len(expected) - 1))  # Wilson and Hilferty's approximation
    assert ((statistic / (len(expected) - 1)) ** (1 / 3) - 1 + spread) / spread**0.5 < 4.5


def test_masks_match_their_reference(device):
    logits = torch.randn(4, VOCAB, device=device)
    masks = torch.randint(-(2**31), 2**31, (2, math.ceil(VOCAB / 32)), device=device).int()
    ours, reference = logits.clone(), logits.clone()
    mask_tokens.kernel(ours, ints([3, 1], device), masks)
    mask_tokens.reference(reference, ints([3, 1], device), masks)
    assert torch.equal(ours, reference)
    assert ours[3, :32].isfinite().tolist() == [bool(int(masks[0, 0]) >> bit & 1) for bit in range(32)]


def test_penalties_match_their_reference(device):
    rows = SampleRows(
        *(ints(column, device) for column in ([1, 1, 1, 0, -1], [4, 5, 6, 9, 0], [0, 1, 2, 0, 0]))
    )
    penalties = torch.tensor([[1, 0, 0], [1.3, 0.25, -0.5]], device=device)
    seen, tokens = (
        torch.randint(6, (2, VOCAB), device=device).int(),
        torch.randint(3, (2, 12), device=device).int(),
    )
    logits = torch.randn(5, VOCAB, device=device)
    ours, reference = logits.clone(), logits.clone()
    penalize.kernel(ours, rows, penalties, seen, tokens)
    penalize.reference(reference, rows, penalties, seen, tokens)
    torch.testing.assert_close(ours, reference)
    assert (ours != logits).any(1).tolist() == [True, True, True, False, False]


def test_the_normalizer_matches_its_reference(device):
    logits = 10 * torch.randn(3, VOCAB, device=device)
    torch.testing.assert_close(log_normalizer.kernel(logits), log_normalizer.reference(logits))
