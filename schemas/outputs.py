"""The three output logs: sampled tokens, the tokens that count, and text.

One message holds an engine step's rows for one partition or route, never a single token. A row has
only what is new, and says where it starts: `offsets` counts the sample's output tokens before it.
Delivery is at least once, so a reader drops what lies behind its own offset, and treats a row ahead
of it as an error: see `unseen`. What few rows need travels in `extras`, which is None for the rest.
"""

from typing import Literal, TypeVar

from tokenbus.schemas.base import BaseBatchReq, Failure, Record
from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.timeline import Stamps
from tokenbus.schemas.weights import DEFAULT_VERSION

T = TypeVar("T")

ReasoningEnd = Literal["natural", "budget", "tool_call", "requested"]


class GapError(ValueError):
    """A row starts beyond what its reader has received, so an earlier row was lost."""


def unseen(items: list[T], offset: int, received: int, what: str = "output") -> list[T]:
    """Drop what a row repeats. Its `items` start at `offset`, and the reader has all before `received`.

    A reader on the per-token path need only call it when the two numbers differ.
    """
    if offset > received:
        raise GapError(f"{what} arrived for position {offset} where {received} was due")
    return items[received - offset :]


class Logprob(Record, frozen=True, kw_only=True, omit_defaults=True):
    token_id: int
    logprob: float | None
    """Finite, and of the kind that `LogprobParams.mode` names. None for a prompt's first token."""
    piece: bytes | None = None
    """The token's true bytes, which the detokenizer adds."""


class PositionLogprobs(Record, frozen=True, kw_only=True, omit_defaults=True):
    token: Logprob
    top: list[Logprob] = []
    """Likeliest first."""
    chosen: list[Logprob] = []
    """For `LogprobParams.token_ids`, in that order."""
    state: bytes | None = None
    """The model's last hidden state at the position before, as little-endian float32."""
    skipped: bool = False
    """From the detokenizer: a special token, which an output's text leaves out."""
    forced: bool = False
    """From the detokenizer: the token is among `Extras.forced`."""


class TransferStats(Record, frozen=True, kw_only=True):
    """How a sample's cache came from the prefill pool."""

    executor: str
    prefilled_time: float
    """When that executor was done, on the clock of the decode executor."""
    bytes: int
    seconds: float
    """Of the fetch alone."""


class SampleStats(Record, frozen=True, kw_only=True):
    """The executor's figures for a sample. Sent with its first row, and again when it changes."""

    executor: str
    cached_tokens: int
    preemptions: int
    queued_time: float
    scheduled_time: float
    """When the sample first got a slot. Both times are on the executor's clock."""
    transfer: TransferStats | None = None
    """With this, `cached_tokens` and the slot are those of the prefill executor."""
    weight_version: str = DEFAULT_VERSION
    """From the output processor, which takes it from the claim."""


class Finish(Record, frozen=True, kw_only=True):
    reason: Literal["stop", "length", "tool_calls", "abort", "error"]
    matched: int | str | None = None
    """The stop id or stop string."""
    failure: Failure | None = None
    reasoning_end: ReasoningEnd | None = None
    weight_version: str = DEFAULT_VERSION
    """Of all of the sample's output. It means nothing with a failure, or if the sample never ran."""


class ToolCallDelta(Record, frozen=True, kw_only=True, omit_defaults=True):
    index: int
    id: str | None = None
    name: str | None = None
    """Sent once, with `id`, in a call's first delta."""
    arguments: str = ""


class Extras(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The sparse part of a row. Each stage passes on what it was given and adds its own."""

    logprobs: list[PositionLogprobs] = []
    """One for each of the row's tokens."""
    prompt_logprobs: list[PositionLogprobs] = []
    prompt_offset: int = 0
    """The prompt position of `prompt_logprobs[0]`. All of them precede the first output token."""
    forced: list[int] = []
    """The output positions of the row's tokens that the model did not choose. The executor lists those for
    which a grammar left no choice, and the detokenizer adds those of the thinking budget."""
    stats: SampleStats | None = None
    close_thinking_at: int | None = None
    """From the executor: `end_thinking` took effect at this position of prompt plus output."""
    failure: Failure | None = None
    """From the executor: it cannot go on with this sample."""
    spec: OutputSpec | None = None
    """From the output processor to the detokenizer, on a sample's first row."""
    source: int = 0
    """With `spec`: the position in the sampled log that gave rise to that row."""
    finish: Finish | None = None
    """From the output processor, on a sample's last row."""
    tool_calls: list[ToolCallDelta] = []
    """From the detokenizer."""
    pieces: dict[int, bytes] = {}
    """From the detokenizer: the bytes of those tokens whose text decided what is thinking, by id."""
    stamps: Stamps | None = None
    """From the output stages, up to a sample's first token and on its last row: the stamps known so far."""
    sealed: bytes = b""
    """Only in a stored row of a private request: its tokens, text and true extras, encrypted."""


class BatchOutput(BaseBatchReq, frozen=True, kw_only=True):
    attempts: list[int] = []
    """The log position of the claim under which the row was sampled."""
    offsets: list[int] = []
    token_ids: list[list[int]] = []
    extras: list[Extras | None] = []

    def append(
        self, rid: str, route: str, attempt: int, offset: int, token_ids: list[int], extras: Extras | None
    ) -> None:
        """Add a row. A subclass's own columns follow these."""
        self.rids.append(rid)
        self.routes.append(route)
        self.attempts.append(attempt)
        self.offsets.append(offset)
        self.token_ids.append(token_ids)
        self.extras.append(extras)


class BatchSampledOutput(BatchOutput, frozen=True, kw_only=True, tag="BatchSampledOutput"):
    """Executor to output processor. It may run past a finish that the executor cannot see."""


class BatchTokenIDOutput(BatchOutput, frozen=True, kw_only=True, tag="BatchTokenIDOutput"):
    """Output processor to detokenizer. Nothing follows a row with a finish."""

    reasoning_tokens: list[int] = []
    """How many of the sample's tokens so far, this row's included, belong to thinking blocks."""

    def append(
        self,
        rid: str,
        route: str,
        attempt: int,
        offset: int,
        token_ids: list[int],
        extras: Extras | None,
        reasoning_tokens: int = 0,
    ) -> None:
        BatchOutput.append(self, rid, route, attempt, offset, token_ids, extras)
        self.reasoning_tokens.append(reasoning_tokens)


class BatchStrOutput(BatchOutput, frozen=True, kw_only=True, tag="BatchStrOutput"):
    """Detokenizer to gateway. Text may lag its tokens while it is held back."""

    reasoning_tokens: list[int] = []
    texts: list[str] = []
    reasonings: list[str] = []

    def append(
        self,
        rid: str,
        route: str,
        attempt: int,
        offset: int,
        token_ids: list[int],
        extras: Extras | None,
        reasoning_tokens: int = 0,
        text: str = "",
        reasoning: str = "",
    ) -> None:
        BatchOutput.append(self, rid, route, attempt, offset, token_ids, extras)
        self.reasoning_tokens.append(reasoning_tokens)
        self.texts.append(text)
        self.reasonings.append(reasoning)
