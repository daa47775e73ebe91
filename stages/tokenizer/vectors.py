"""Checks the vectors that a request gives, or asks for, against the model's width."""

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import EmbedsPrompt, TokenizedGenerateReqInput
from tokenbus.stages.tokenizer.refusal import Refusal

MAX_HIDDEN_VALUES = 2**23
"""In one request's hidden states. A gateway holds them all, and then their JSON."""


def stand_in_ids(prompt: EmbedsPrompt, card: ModelCard) -> list[int]:
    """One for each vector, so that lengths and positions work as for any prompt."""
    if prompt.width != card.hidden_size:
        message = f"Each vector of input_embeds has {prompt.width} numbers, and the model takes"
        raise Refusal(f"{message} {card.hidden_size}.", "input_embeds")
    count, rest = divmod(len(prompt.vectors), 4 * prompt.width)
    if rest:
        raise Refusal("input_embeds ends in the middle of a vector.", "input_embeds")
    return [0] * count


def check_hidden_states(jobs: list[TokenizedGenerateReqInput], card: ModelCard) -> None:
    positions = sum(
        len(job.samples) * (job.stop.max_tokens + _scored(job.logprobs.prompt_from, len(job.input_ids)))
        for job in jobs
        if job.logprobs and job.logprobs.hidden_states
    )
    if positions * card.hidden_size > MAX_HIDDEN_VALUES:
        most = MAX_HIDDEN_VALUES // card.hidden_size
        message = f"A request may have hidden states for {most} tokens, and this one may need {positions}."
        raise Refusal(f"{message} Ask for fewer new tokens, or send fewer prompts.", "return_hidden_states")


def _scored(prompt_from: int | None, prompt_len: int) -> int:
    return 0 if prompt_from is None else prompt_len - prompt_from
