"""Runs a network on a few tokens, to learn what each of its layers asks of attention.

Configs name these things in many ways, and a layer's own call cannot be wrong. A window is read from
the layer's mask, since many layers do not pass it on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tokenbus.stages.executor.models.hf.hooks import (
    INTROSPECTED,
    Unfit,
    decoder_of,
    handled_by,
    use_attention,
)

TOKENS = 3
_REASONS = {
    "s_aux": "has attention sinks",
    "sinks": "has attention sinks",
    "position_bias": "adds a position bias to its attention scores",
    "indices": "has sparse attention",
    "block_indices": "has sparse attention",
}


class Call(NamedTuple):
    """One use of attention in a forward pass. Each gets a KV cache, even if two share a module."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    window: int
    """How many tokens it sees, the current one included. 0 is all."""
    cap: float
    """Scores are squashed to stay within this. 0 leaves them alone."""


class Introspection:
    def __init__(self, max_len: int) -> None:
        self.calls: list[Call] = []
        self._max_len = max_len
        self._masks: list[tuple[torch.Tensor, Callable[..., torch.Tensor]]] = []

    def run(self, network: Any) -> Any:
        """The output of the network's decoder."""
        use_attention(network, INTROSPECTED)
        ones = torch.ones(1, TOKENS, dtype=torch.long, device=network.device)
        with handled_by(self):
            output = decoder_of(network)(
                input_ids=ones, attention_mask=ones, position_ids=ones.cumsum(1) - 1, use_cache=False
            )
        if not self.calls:
            raise Unfit("does not use transformers' attention interface")
        if len({call.heads for call in self.calls}) > 1:
            raise Unfit("has more query heads in some layers than in others")
        return output

    def mask(self, *, mask_function: Callable[..., torch.Tensor], **arguments: Any) -> torch.Tensor:
        """A stand-in, which `attend` knows again."""
        mask = torch.zeros(1, 1, TOKENS, TOKENS, dtype=arguments.get("dtype"), device=arguments.get("device"))
        self._masks.append((mask, mask_function))
        return mask

    def attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        **options: Any,
    ) -> torch.Tensor:
        for name, reason in _REASONS.items():
            if options.get(name) is not None:
                raise Unfit(reason)
        batch, heads, tokens, size = query.shape
        if (batch, tokens, key.shape[2]) != (1, TOKENS, TOKENS):
            raise Unfit("attends to something other than its tokens")
        rule = next((rule for mask, rule in self._masks if mask is attention_mask), None)
        if rule is None:
            raise Unfit("is not causal" if attention_mask is None else "makes an attention mask of its own")
        scale, window = size**-0.5 if scaling is None else float(scaling), self._window(rule, query.device)
        self.calls.append(Call(heads, key.shape[1], size, value.shape[3], scale, window, softcap or 0.0))
        return query.new_zeros(1, TOKENS, heads, value.shape[3])

    def _window(self, rule: Callable[..., torch.Tensor], device: torch.device) -> int:
        """Asks the mask's rule about positions all along the context, and not only the few tokens here."""
        keys = torch.arange(self._max_len, device="cpu" if device.type == "meta" else device)
        queries = torch.cat([keys[:: len(keys) // 7 + 1], keys[-1:]])[:, None]
        visible = rule(keys[0], keys[0], queries, keys[None]).expand(len(queries), -1)
        behind, window = queries - keys, int(visible.sum(1).max())
        if (visible & (behind < 0)).any():
            raise Unfit("is not causal")
        if not torch.equal(visible, (behind >= 0) & (behind < window)):
            raise Unfit("attends in chunks, or in another pattern that is no sliding window")
        return window if window < self._max_len else 0
