"""Where a request's time went. Every figure of latency that the server reports is defined here.

All times are seconds since the epoch on one clock, the broker's, which stamps each message that it stores.
What a process measures by itself is set relative to those stamps, so hosts' clocks need not agree.

A request's slices follow each other without gap or overlap, and so add up to its latency. The last three
are those of its last token, since the earlier tokens pass those stages while it is still being decoded.
"""

from collections.abc import Iterable
from enum import StrEnum

from tokenbus.schemas.base import Record


class RequestStage(StrEnum):
    """In order. Each lasts until the next begins."""

    TOKENIZE = "tokenize"
    """From the request's arrival at the gateway. It includes the wait for a tokenizer."""
    DISPATCH = "dispatch"
    """From the tokenizer's verdict: on the bus, waiting for an executor."""
    QUEUE = "queue"
    """From the claim of the executor that gave its first token: waiting there for a slot."""
    PREFILL = "prefill"
    TRANSFER = "transfer"
    """Only if the prefill pool had its prompt: fetching the cache, and the decode pool's first step."""
    DECODE = "decode"
    """From its first token in the sampled log. It includes later preemptions and takeovers."""
    OUTPUT_PROCESSING = "output_processing"
    """From its last token, or its abort, in the sampled log."""
    DETOKENIZE = "detokenize"
    """From its finish in the tokens log."""
    SEND = "send"
    """From its finish in the text log."""


class Stamps(Record, frozen=True, kw_only=True, omit_defaults=True):
    """When a sample reached each boundary. 0 for a boundary that it has not reached, or never will."""

    claimed: float = 0.0
    scheduled: float = 0.0
    """The claim's time, plus the wait for a slot that its executor measured."""
    prefilled: float = 0.0
    """Likewise, when the prefill pool was done."""
    first_sampled: float = 0.0
    last_sampled: float = 0.0
    judged: float = 0.0
    """When the sample's finish was stored in the tokens log."""
    decoded: float = 0.0
    """When the finish was stored in the text log. Only a reader of that log knows this."""


class Slice(Record, frozen=True, kw_only=True):
    stage: RequestStage
    start: float
    end: float

    @property
    def duration(self) -> float:
        return self.end - self.start


class Timeline(Record, frozen=True, kw_only=True, omit_defaults=True):
    received_time: float
    slices: list[Slice]
    """The stages that the request has entered. If it is unfinished, the last one is still going on."""
    first_token_time: float | None = None
    """When the gateway had the first token or, if no gateway recorded that, when the token was sampled."""
    response_sent_to_client_time: float | None = None
    """When output was first handed to the client: a stream's first event, or a whole reply."""
    finished_time: float | None = None
    """When the last output was handed over, or the request ended without a client to take it."""

    @property
    def queue_time(self) -> float | None:
        """The whole wait for a slot, on the bus and in the executor. None until the request is tokenized."""
        waits = [
            one.duration for one in self.slices if one.stage in (RequestStage.DISPATCH, RequestStage.QUEUE)
        ]
        return sum(waits) if waits else None

    @property
    def time_to_first_token(self) -> float | None:
        return None if self.first_token_time is None else self.first_token_time - self.received_time

    @property
    def e2e_latency(self) -> float | None:
        return None if self.finished_time is None else self.finished_time - self.received_time

    def durations(self) -> dict[RequestStage, float]:
        return {one.stage: one.duration for one in self.slices}


def build_timeline(
    received: float,
    tokenized: float,
    stamps: Stamps,
    *,
    until: float,
    finished: bool,
    first_token: float = 0.0,
    sent: float = 0.0,
) -> Timeline:
    """`until` is the request's end if it has `finished`, and the present if not. An unknown time is 0.

    Whatever the stamps say, nothing lies outside `received` to `until`, and no slice is negative.
    """
    until = max(until, received)

    def within(time: float) -> float:
        return min(max(time, received), until)

    starts = (received, tokenized, *_boundaries(stamps))
    slices, end = [], until
    for stage, start in reversed(list(zip(RequestStage, starts, strict=True))):
        if start or stage is RequestStage.TOKENIZE:
            slices.append(Slice(stage=stage, start=min(within(start), end), end=end))
            end = slices[-1].start
    first_token = first_token or stamps.first_sampled
    return Timeline(
        received_time=received,
        slices=slices[::-1],
        first_token_time=within(first_token) if first_token else None,
        response_sent_to_client_time=within(sent) if sent else None,
        finished_time=until if finished else None,
    )


def slowest(samples: Iterable[Stamps]) -> Stamps:
    """The sample that a request waits for: the least advanced, and of those the latest to get so far."""

    def lateness(stamps: Stamps) -> tuple[int, float]:
        return min(((-step, time) for step, time in enumerate(_boundaries(stamps)) if time), default=(1, 0))

    return max(samples, key=lateness, default=Stamps())


def clock_offset(asked: float, request_stored: float, answer_stored: float, answered: float) -> float:
    """How far the broker's clock is ahead of one that read `asked` and `answered` around an exchange.

    The exchange bounds it on both sides, as in NTP. If the bounds allow an offset of 0, that is the answer.
    """
    least, most = answer_stored - answered, (request_stored or answer_stored) - asked
    if least <= 0 <= most:
        return 0.0
    return (least + most) / 2 if request_stored else least


def _boundaries(at: Stamps) -> tuple[float, ...]:
    return at.claimed, at.scheduled, at.prefilled, at.first_sampled, at.last_sampled, at.judged, at.decoded
