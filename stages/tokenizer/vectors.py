"""Checks the vectors that a request gives for a prompt against the model's width."""

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import EmbedsPrompt
from tokenbus.stages.tokenizer.refusal import Refusal


def stand_in_ids(prompt: EmbedsPrompt, card: ModelCard) -> list[int]:
    """One for each vector, so that lengths and positions work as for any prompt."""
    if prompt.width != card.hidden_size:
        message = f"Each vector of input_embeds has {prompt.width} numbers, and the model takes"
        raise Refusal(f"{message} {card.hidden_size}.", "input_embeds")
    count, rest = divmod(len(prompt.vectors), 4 * prompt.width)
    if rest:
        raise Refusal("input_embeds ends in the middle of a vector.", "input_embeds")
    return [0] * count
