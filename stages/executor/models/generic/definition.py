"""What is known of a model before its weights are. Unlike the rest of this package, it is quick to import."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Definition:
    name: str
    kind: Any
    """The network's class."""
    config: Any
    parameters: int
    stored_dtype: torch.dtype | None
