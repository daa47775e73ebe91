"""What each layer needs of the KV cache, and how layers with different needs share one pool of blocks.

Layers that keep the same positions form groups of one size. A block holds `block_size` positions of every
layer of one group, and any block can serve any group. So full attention can use what a sliding window frees.
Where one window's layers have less KV than another's, its groups pack several in the room of one.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MAX_PADDING = 1 / 8
"""The share of a group's layers that may be absent. Smaller groups waste less, but take more bookkeeping."""


class CacheSpec(NamedTuple):
    kv_heads: int
    head_size: int
    window: int = 0
    """How many tokens the layer attends to, the current one included. 0 is all."""
    rotary_size: int = 0
    """Only in latent attention. Its one head is key and value at once, and the key has these lanes too."""
    index_size: int = 0
    """Of the key that a layer's indexer keeps."""

    @property
    def is_latent(self) -> bool:
        return self.rotary_size > 0

    @property
    def values_per_token(self) -> int:
        if self.is_latent:
            return self.head_size + self.rotary_size + self.index_size
        return 2 * self.kv_heads * self.head_size


class StateSpec(NamedTuple):
    """A recurrent layer, which keeps as much for any length."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    """Of its convolution."""


class CacheGroups:
    def __init__(self, layers: Sequence[CacheSpec | StateSpec]) -> None:
        """Only attention layers are grouped."""
        self.states = [spec for spec in layers if isinstance(spec, StateSpec)]
        specs = [spec for spec in layers if isinstance(spec, CacheSpec)]
        widths = {
            spec.window: spec.values_per_token for spec in sorted(specs, key=lambda s: s.values_per_token)
        }
        self.room = math.lcm(*widths.values())
        """The values of a token that a block has for each of its `layers_per_group`."""
        packs = {window: self.room // width for window, width in widths.items()}
        counts = {
            window: -(-sum(spec.window == window for spec in specs) // packs[window]) for window in packs
        }

        def padding(size: int) -> int:
            return sum(-count % size for count in counts.values())

        self.specs = specs
        self.layers_per_group = size = max(
            size
            for size in range(1, min(counts.values()) + 1)
            if padding(size) <= MAX_PADDING * sum(counts.values())
        )
        self.windows = [window for window in sorted(counts) for _ in range(-(-counts[window] // size))]
        """Of each group. Full attention comes first."""
        self.packs = [packs[window] for window in self.windows]
        """Of each group: how many layers share one room."""
        self.places: list[tuple[int, int]] = []
        """Of each of `specs`: its group, and its index in the group."""
        seen: Counter[int] = Counter()
        for spec in specs:
            group, index = divmod(seen[spec.window], size * packs[spec.window])
            self.places.append((self.windows.index(spec.window) + group, index))
            seen[spec.window] += 1

    def __len__(self) -> int:
        return len(self.windows)

    @property
    def values_per_token(self) -> int:
        """In a block. Latent layers form one group, so each takes only what it needs."""
        if self.specs[0].is_latent:
            return sum(spec.values_per_token for spec in self.specs)
        return self.layers_per_group * self.room

    def most_blocks(self, length: int, block_size: int, step_tokens: int) -> int:
        """The most blocks that one sequence of this length ever holds."""
        whole = -(-length // block_size)
        spans = (
            -(-(window - 1 + step_tokens) // block_size) + 1 if window else whole for window in self.windows
        )
        return sum(min(span, whole) for span in spans)
