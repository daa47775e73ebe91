"""How any part of the tokenizer turns a request down."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenbus.schemas.base import Failure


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
