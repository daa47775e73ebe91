"""What all stages must agree on about the model that they serve."""

from typing import Literal

from tokenbus.schemas.base import Record
from tokenbus.schemas.images import Vision
from tokenbus.schemas.params import Phrase

Task = Literal["generate", "embed", "classify", "score"]


class Markers(Record, frozen=True, kw_only=True):
    """The token sequences that delimit thinking."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    force: tuple[int, ...]
    """The phrase that --reasoning-force gives, or else `end`. Every phrase ends with `end`."""
    sentence: tuple[int, ...] = ()
    """The default phrase: a closing sentence, and then `brief`."""
    brief: tuple[int, ...] = ()
    """The phrase with no words: `end`, on a line of its own if the chat template puts it there."""
    tool: tuple[int, ...] = ()
    """Opens a tool call. Empty when no call can begin inside a block."""
    tool_closer: tuple[int, ...] = ()
    call_lead: str = "{"
    """The characters that can follow the tool opener in a call."""
    value_tags: tuple[str, str] = ('"', '"')
    """What opens and closes free text in a call."""
    channels: bool = False
    """A turn is a series of messages. `end` closes any of them, and a block may open after it."""

    @property
    def on_own_lines(self) -> bool:
        """Whether the chat template puts line breaks between the markers and the thinking."""
        return len(self.brief) > len(self.end)

    @property
    def forcible(self) -> frozenset[int]:
        return frozenset((*self.force, *self.sentence, *self.brief))

    def phrase(self, name: Phrase) -> tuple[int, ...]:
        return {"sentence": self.sentence, "brief": self.brief}.get(name) or self.force


class ModelCard(Record, frozen=True, kw_only=True):
    """The model's config, as far as the stages need it. `stages.model.config` builds it."""

    name: str
    """The name that clients use."""
    source: str
    """The hub name or folder that the model was loaded from."""
    vocab_size: int
    """The width of the model's logits, which may exceed the tokenizer's vocabulary."""
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    markers: Markers | None
    """None when the model does not reason."""
    tool_format: str | None
    hidden_size: int = 0
    vision: Vision | None = None
    """None when the model takes no images."""
    tasks: tuple[Task, ...] = ("generate",)
    labels: tuple[str, ...] = ()
    """A classifier's labels."""
    prompt_names: tuple[str, ...] = ()
    """The names of the texts that an embedding model may put before its inputs."""
