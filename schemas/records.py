"""What outlives a gateway: the record of each request, and the notices that say who attends to it."""

from typing import Any, Literal

from tokenbus.schemas.base import BaseReq, Failure, Message, Record
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.ids import sample_id
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.pooling import AnyJob, AnyRequest
from tokenbus.schemas.requests import GenerateOptions
from tokenbus.schemas.timeline import Timeline

Lifetime = Literal["plain", "resumable", "background"]
"""Without a client, a request is aborted, runs on for a grace period, or runs to its end."""

TIMED_OUT = Failure(
    message="The request ran past the server's deadline.", status=504, code="deadline_exceeded"
)
LOST = Failure(message="The server has lost this request. Try again.", status=500, code="request_lost")


class Outcome(Record, frozen=True, kw_only=True, omit_defaults=True):
    kind: Literal["completed", "refused", "aborted", "failed"]
    failure: Failure | None = None
    finished_time: float
    timeline: Timeline | None = None
    """None when the request was ended on behalf of a gateway that had gone."""
    completion_tokens: int | None = None
    last_position: int | None = None
    """The position of the last finish in the text log. None when the request was ended before that came."""
    unread: bool = False
    """Its client had left by then."""


class RequestRecord(BaseReq, frozen=True, kw_only=True, tag="RequestRecord"):
    """Written on acceptance and again at the end; the latest counts. It holds no prompt and no output.

    Times are seconds since the epoch, on the gateway's clock. Those of its outcome are on the broker's.
    """

    partition: int
    num_prompts: int
    n: int
    seed: int
    priority: int
    options: GenerateOptions
    """Where a batch's prompts differ, `seed`, `priority` and `options` are the first prompt's."""
    tenant: str = ""
    logprobs_from: list[int] = []
    """For each prompt, the position of its first logprob. Empty if that is 0 for all."""
    lifetime: Lifetime
    id_prefix: str
    """The start of the response's id, such as "chatcmpl-". It names the dialect."""
    view: dict[str, Any] = {}
    """The dialect's own options, with which any gateway renders the same events. Empty if plain."""
    secret: bytes = b""
    """The key that signs the request's event ids."""
    grace: float
    received_time: float
    deadline: float
    """`received_time` plus the time that it is allowed. A background request uses that only as it runs."""
    accepted_time: float | None = None
    tokenized_time: float = 0.0
    """When the broker stored the tokenizer's verdict, on the broker's clock."""
    clock_offset: float = 0.0
    """How far the broker's clock was ahead of the gateway's."""
    log_ends: dict[str, int] = {}
    """For each log, a position that precedes all of the request's messages."""
    first_position: int = 0
    """The position of the request's first message in the text log."""
    verdict_position: int = 0
    prompt_tokens: int | None = None
    outcome: Outcome | None = None
    erased: bool = False
    """The request's prompt and output are gone, and with them most of `options`."""

    @property
    def timeout(self) -> float:
        return self.deadline - self.received_time

    @property
    def response_id(self) -> str:
        """The id by which the client knows the request."""
        return self.id_prefix + self.rid

    def sample_ids(self) -> list[str]:
        return [sample_id(self.rid, index) for index in range(self.num_prompts * self.n)]

    def abort(self, failure: Failure | None = None) -> AbortReq:
        return AbortReq(rid=self.rid, route=self.route, rids=self.sample_ids(), failure=failure)


class PromptRecord(BaseReq, frozen=True, kw_only=True, tag="PromptRecord"):
    """An accepted request, and what the tokenizer made of it. The queues forget both when they are done."""

    request: AnyRequest
    jobs: list[AnyJob]
    card: ModelCard | None = None
    """The model as it was served then, so that the output can be read when no worker is left to ask."""


class LabelRecord(BaseReq, frozen=True, kw_only=True, tag="LabelRecord"):
    """Leads from a caller's own name for a request, which others may use too, to its id."""

    key: str
    """The name, by `label_key`."""
    prompt: int | None = None
    """Set if the label names only one prompt of a batch."""
    samples: tuple[int, int] = (0, 0)
    """The range of samples that the label names, so that they can be aborted before there is a record."""
    tenant: str = ""

    def abort(self) -> AbortReq:
        rids = [sample_id(self.rid, index) for index in range(*self.samples)]
        return AbortReq(rid=self.rid, route=self.route, rids=rids)


class IdempotencyRecord(Message, frozen=True, kw_only=True, tag="IdempotencyRecord"):
    """Says what the first call with an `Idempotency-Key` has created. The latest counts."""

    key: str
    """A hash of the tenant and the header."""
    digest: bytes
    """Of the call's path and body."""
    id: str
    """Of the response or the batch."""
    gateway: str
    time: float
    state: Literal["claimed", "confirmed", "released"]


class Notice(Message, frozen=True, kw_only=True):
    """Broadcast every second and never stored. A long one is sent in parts."""

    rids: list[str] = []
    oldest: dict[str, int] = {}
    """For each log that the sender is reading, the position up to which all of its readers have come."""


class RouteLease(Notice, frozen=True, kw_only=True, tag="RouteLease"):
    """From a gateway: it is alive, and `rids` are the requests that it wants to go on."""

    route: str


class ClaimsNotice(Notice, frozen=True, kw_only=True, tag="ClaimsNotice"):
    """From a partition's owner: `rids` are the samples that are claimed and have no token yet."""


class Withdrawal(Notice, frozen=True, kw_only=True, tag="Withdrawal"):
    """From a gateway, once and ahead of their aborts: nobody can ever read the requests in `rids`."""


class Ledger(Message, frozen=True, kw_only=True, tag="Ledger"):
    """From a gateway to one that is starting: the totals of /metrics, those of departed workers included."""

    totals: dict[str, float] = {}
    counted: dict[str, dict[str, float]] = {}
    """The part of the totals that each recent worker has reported."""
