"""How the tokenizer turns a request down, and the checks of ids, lengths and a reply's size."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import TokenizedGenerateReqInput

MAX_HIDDEN_VALUES = 2**23
MAX_PROMPT_LOGPROBS = 2**21
MAX_RETURNED_TOKENS = 2**24


class Refusal(Exception):
    """Becomes a 400 that names the field to blame."""

    def __init__(self, message: str, param: str | None, code: str | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(message=message, param=param, code=code)


@contextmanager
def blaming(index: int, count: int) -> Iterator[None]:
    """Say which of a batch's `count` prompts a refusal is about."""
    try:
        yield
    except Refusal as refusal:
        if count == 1:
            raise
        failure = refusal.failure
        message = f"{failure.message} (Item {index} of the batch.)"
        raise Refusal(message, failure.param, failure.code) from None


def too_long(limit: int, asked: str, param: str) -> Refusal:
    """Clients recognise this refusal by its code and its first words."""
    message = f"This model's maximum context length is {limit} tokens, but the request needs {asked}."
    return Refusal(message, param, code="context_length_exceeded")


def check_ids(ids: list[int], vocab_size: int, param: str) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        wrong = next(token for token in ids if not 0 <= token < vocab_size)
        raise Refusal(f"Token id {wrong} in {param} is outside the vocabulary, 0 to {vocab_size - 1}.", param)


def check_reply_size(jobs: list[TokenizedGenerateReqInput], card: ModelCard, *, return_prompts: bool) -> None:
    """Refuses a request whose reply no gateway should have to hold, as far as its prompts tell."""
    _check_hidden_states(jobs, card)
    logprobs = sum(
        len(job.samples)
        * _scored(asked.prompt_from, len(job.input_ids))
        * (1 + asked.top + len(asked.token_ids))
        for job in jobs
        if (asked := job.logprobs)
    )
    if logprobs > MAX_PROMPT_LOGPROBS:
        message = f"A request may have {MAX_PROMPT_LOGPROBS} logprobs of prompts, and asks for {logprobs}."
        raise Refusal(f"{message} Ask for fewer alternatives, choices or prompts.", "prompt_logprobs")
    returned = sum(len(job.samples) * len(job.input_ids) for job in jobs) if return_prompts else 0
    if returned > MAX_RETURNED_TOKENS:
        message = f"A reply may repeat {MAX_RETURNED_TOKENS} tokens of prompts, and this would be {returned}."
        raise Refusal(f"{message} Ask for fewer choices, or do without `echo` and token ids.", "n")


def _check_hidden_states(jobs: list[TokenizedGenerateReqInput], card: ModelCard) -> None:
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
