"""Holds a loaded model to its own plain forward pass, so that one that would run wrong does not start.

Two sequences go through our cache, packed and in chunks. Whatever else carries state between tokens,
or takes a row's index for its position, gives other logits that way.
"""

from contextlib import suppress
from typing import Any

import torch

from tokenbus.kernels.layout import KVCache, Layout
from tokenbus.stages.executor.models.hf.hooks import (
    OWN,
    PAGED,
    Unfit,
    decoder_of,
    handled_by,
    use_attention,
)
from tokenbus.stages.executor.models.hf.model import HfModel

LENGTH = 12
"""Of each sequence. It fits in the smallest block."""
STEPS = (((0, 0, 2),), ((1, 0, 5), (0, 2, 7)), ((0, 7, 8), (1, 5, 11)), ((1, 11, 12), (0, 8, 12)))
"""Each step's chunks: a sequence, and where the chunk starts and ends."""
EXACT, ROUNDED = 2e-3, 0.15
"""The error allowed, as a share of the logits' spread: in any row with 32 bits, and in most rows with 16."""


class _Seen(Exception):
    """Ends a pass at its first call to attention."""


class _FirstKeys:
    def __init__(self, network: Any, **inputs: torch.Tensor) -> None:
        with handled_by(self), suppress(_Seen):
            decoder_of(network)(**inputs, use_cache=False)

    def attend(self, _query: torch.Tensor, key: torch.Tensor, *_: Any, **__: Any) -> None:
        self.keys = key.float()
        raise _Seen


def check_against_itself(model: HfModel, max_len: int, block_size: int) -> None:
    shape, length = model.shape, min(LENGTH, max_len)
    generator = torch.Generator().manual_seed(0)
    # Special tokens mostly lie at the vocabulary's ends.
    tokens = torch.randint(shape.vocab_size // 8, shape.vocab_size // 2, (2, length), generator=generator)
    tokens = tokens.to(model.device)
    _check_positions(model, tokens[:1])
    use_attention(model.network, OWN)
    with torch.no_grad():
        plain = torch.cat([model.network(input_ids=row[None], use_cache=False).logits for row in tokens])
    use_attention(model.network, PAGED)
    if plain.dim() != 3 or plain.shape[2] < shape.vocab_size:
        raise Unfit("does not give one logit for each token of its vocabulary")
    plain = plain[..., : shape.vocab_size].float()
    if not plain.isfinite().all():
        raise Unfit(f"gives logits that are not finite in {model.dtype}, so try another --dtype")

    errors = (_paged_logits(model, tokens, max_len, block_size) - plain).std(2)
    rounding = torch.finfo(model.dtype).eps * plain.abs().mean(2)  # GPT-2's logits lie far from zero
    errors = ((errors - rounding) / plain.std(2).clamp(min=1e-9)).nan_to_num(torch.inf)
    error, allowed = (errors.max(), EXACT) if model.dtype.itemsize > 2 else (errors.median(), ROUNDED)
    if error > allowed:
        raise Unfit(f"gives other logits when sequences are packed and chunked (off by {float(error):.1%})")


def _check_positions(model: HfModel, tokens: torch.Tensor) -> None:
    """Both passes round alike, so this finds in any type what the logits' rounding could hide."""
    positions = torch.arange(tokens.shape[1], device=model.device)[None]
    plain = _FirstKeys(model.network, input_ids=tokens).keys
    turned = _FirstKeys(model.network, input_ids=tokens.flip(1), position_ids=positions.flip(1)).keys.flip(2)
    if (turned - plain).norm() > max(torch.finfo(model.dtype).eps / 4, 1e-5) * plain.norm():
        raise Unfit("ignores the positions that it is given, or does not count them from 0")


def _paged_logits(model: HfModel, tokens: torch.Tensor, max_len: int, block_size: int) -> torch.Tensor:
    shape, device = model.shape, model.device
    size = (2, len(tokens), shape.kv_heads, block_size, shape.head_size)
    # A sequence's block has its slot's number.
    table = torch.arange(len(tokens), dtype=torch.int32, device=device)[:, None].repeat(
        1, -(-max_len // block_size)
    )
    pools = (torch.zeros(size, dtype=model.dtype, device=device) for _ in model.cache_specs)
    caches = [KVCache(pool[0], pool[1], table) for pool in pools]
    logits = torch.zeros(*tokens.shape, shape.vocab_size, device=device)
    for chunks in STEPS:
        rows = [(slot, at) for slot, start, end in chunks for at in range(start, min(end, tokens.shape[1]))]
        if not rows:
            continue
        # The padding row is at the last position, which must exist and must not sway the others' RoPE.
        layout = _layout(model, [*rows, (-1, max_len - 1)])
        places = layout.slots[:-1], layout.positions[:-1]
        hidden = torch.empty(len(rows) + 1, shape.hidden_size, dtype=model.dtype, device=device)
        model.embed(torch.cat([tokens[places], tokens[0, :1]]), hidden)
        model.run_layers(caches, layout, hidden)
        projected = logits.new_empty(len(rows), shape.vocab_size)
        model.project(hidden[:-1], projected)
        logits[places] = projected
    return logits


def _layout(model: HfModel, rows: list[tuple[int, int]]) -> Layout:
    """Every real row decodes."""

    def ints(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=model.device)

    shape, real = model.shape, len(rows) - 1
    return Layout(
        slots=ints([slot for slot, _ in rows]),
        positions=ints([position for _, position in rows]),
        sizes=ints([real, real, 0]),
        spans=ints([(row, 0) for row in range(real)]),
        tiles=None,
        partials=torch.zeros(real, shape.heads, shape.head_size + 4, device=model.device),
        arrivals=ints([[[0] * shape.kv_heads] * 2] * real),
    )
