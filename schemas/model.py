"""What all stages must agree on about the model that they serve."""

from typing import Literal

from tokenbus.schemas.base import Record
from tokenbus.schemas.images import Vision

Task = Literal["generate", "embed", "classify", "score"]


class Markers(Record, frozen=True, kw_only=True):
    """The token sequences that delimit thinking."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    force: tuple[int, ...]
    """Written when the budget is spent. It ends with `end`, and closes the block nowhere earlier."""
    tool: tuple[int, ...] = ()
    """Opens a tool call, which also ends thinking. Empty when the model has none."""


class ModelCard(Record, frozen=True, kw_only=True):
    name: str
    """The name that clients use."""
    source: str
    """The hub name or folder that it was loaded from."""
    vocab_size: int
    """The width of the model's logits, which may exceed the tokenizer's vocabulary."""
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    markers: Markers | None
    """None when the model does not reason."""
    tool_format: str | None
    hidden_size: int = 0
    vision: Vision | None = None
    """None when it takes no images."""
    tasks: tuple[Task, ...] = ("generate",)
    labels: tuple[str, ...] = ()
    """A classifier's."""
    prompt_names: tuple[str, ...] = ()
    """Of the texts that an embedding model may put before its inputs."""
