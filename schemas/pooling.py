"""The messages of requests that want one vector for each input: embeddings, labels and scores.

A request's inputs travel in groups, so that many short texts are not a message each. To the code that
tracks, leases and ends requests, a group is a prompt with one sample, which asks for no tokens.
"""

from typing import ClassVar, Literal, Self

from tokenbus.schemas.base import BaseBatchReq, BaseReq, Record
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, Sample, TokenizedGenerateReqInput


class TextPair(Record, frozen=True, kw_only=True):
    """What a cross-encoder reads as one input."""

    query: str
    document: str


Input = str | list[int] | TextPair


class InputGroup(Record, frozen=True, kw_only=True):
    inputs: list[Input]
    param: str
    """The request field to blame for these inputs."""
    start: int = 0
    """The index of the first input in that field's list."""
    prompt_name: str | None = None
    """Which of the model's own prompts goes before each text. None: its default, if it has one."""


class PoolingParams(Record, frozen=True, kw_only=True):
    """What becomes of the model's output."""

    dimensions: int | None = None
    """Keep only this many of an embedding's dimensions."""
    activation: bool | None = None
    """Whether an embedding is normalized, or logits become probabilities. None: as the model says."""


class EmbeddingReqInput(BaseReq, frozen=True, kw_only=True, tag="EmbeddingReqInput"):
    """One HTTP call. The tokenizer accepts all of its inputs or none."""

    prompts: list[InputGroup]
    pooling: PoolingParams = PoolingParams()
    add_special_tokens: bool = True
    truncate: int | None = None
    """Cut each input to this many tokens, or with -1 to the model's limit. None refuses a long one."""
    truncation_side: Literal["left", "right"] = "right"
    priority: int = 0
    tenant: str = ""
    subqueue: int = 0
    received_time: float

    n: ClassVar[int] = 1
    seed: ClassVar[int] = 0
    options: ClassVar[GenerateOptions] = GenerateOptions(max_tokens=0)

    def terms_of(self, prompt: int) -> Self:
        return self

    def options_of(self, prompt: int) -> GenerateOptions:
        return self.options


class TokenizedEmbeddingReqInput(BaseReq, frozen=True, kw_only=True, tag="TokenizedEmbeddingReqInput"):
    """An executor's job: one group. `rid` is its sample's."""

    inputs: list[list[int]]
    type_ids: list[list[int]] | None = None
    """For pairs: which of its texts each token belongs to."""
    pool_from: int = 0
    """The tokens before this position are a prompt, which the model leaves out of its pooling."""
    pooling: PoolingParams = PoolingParams()
    priority: int = 0
    tenant: str = ""
    subqueue: int = 0
    received_time: float = 0.0

    @property
    def samples(self) -> list[Sample]:
        return [Sample(rid=self.rid, seed=0)]

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self.inputs))


class BatchEmbeddingOutput(BaseBatchReq, frozen=True, kw_only=True, tag="BatchEmbeddingOutput"):
    """Executor to gateway, a row for each job. It is stored before the job's finish is sent on its way."""

    vectors: list[bytes] = []
    """A vector for each of the job's inputs, end to end, as little-endian float32."""
    prompt_tokens: list[list[int]] = []


AnyRequest = GenerateReqInput | EmbeddingReqInput
AnyJob = TokenizedGenerateReqInput | TokenizedEmbeddingReqInput
