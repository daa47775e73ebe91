"""What the pooling routes share: their options, the forms that inputs come in, and the request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import numpy.typing as npt
from msgspec import Meta, Struct
from starlette.requests import Request

from tokenbus.gateway.api.common.normalize import Label, agreed, raw_prompts
from tokenbus.gateway.api.common.options import UNSET
from tokenbus.gateway.api.common.submit import submit
from tokenbus.gateway.dispatch.state import Delta, ReqState
from tokenbus.gateway.errors import ABORTED, ApiError, invalid
from tokenbus.gateway.limits import MAX_BODY_BYTES, MAX_PROMPTS, Name, Priority, TokenId
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.pooling import AnyRequest, EmbeddingReqInput, Input, InputGroup, PoolingParams, TextPair
from tokenbus.schemas.requests import TextPrompt, TokenPrompt

Inputs = str | list[str | TokenId | list[TokenId]]

# Options of vLLM, SGLang or Cohere that we lack, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "embed_dtype": ("float32",),
    "embedding_add_special_tokens": (),
    "embedding_truncate": ("NONE",),
    "endianness": ("native", "little"),
} | dict.fromkeys(
    (
        "audio_data",
        "background",
        "chat_template_kwargs",
        "decision_layout",
        "embed_override_token_id",
        "embed_overrides",
        "embedding_max_tokens",
        "image_data",
        "input_embeds",
        "input_type",
        "instruct",
        "instruction",
        "is_cross_encoder_request",
        "item_embed_overrides",
        "lora_path",
        "lora_id",
        "max_chunks_per_doc",
        "max_tokens_per_doc",
        "max_tokens_per_query",
        "messages",
        "mm_processor_kwargs",
        "multi_item_delimiter_indices",
        "no_logs",
        "positional_embed_overrides",
        "query_embed_overrides",
        "rank_fields",
        "resumable",
        "return_pooled_hidden_states",
        "return_prompt_token_ids",
        "score_extraction_token",
        "score_extraction_token_id",
        "stream",
        "token_indices_to_pool",
        "video_data",
    ),
    UNSET,
)

GROUP_INPUTS = 64
GROUP_CHARACTERS = 32768
"""A group is a job: large enough that its messages cost little, and small enough to share out and redo."""

MISSING = Failure(message="The server has lost this request's result.", status=500, code="stream_gap")


class PoolingBody(Struct, kw_only=True):
    dimensions: Annotated[int, Meta(ge=1, le=INT32_MAX)] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    activation: bool | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=INT32_MAX)] | None = None
    truncation_side: Literal["left", "right"] = "right"
    prompt_name: Annotated[str, Meta(min_length=1, max_length=256)] | None = None
    priority: Priority = 0
    rid: Name | list[Name] | None = None
    request_id: Name | None = None

    def params(self, activation: bool | None = None) -> PoolingParams:
        """`activation` is the route's default."""
        names = ("use_activation", "normalize", "activation")
        given = agreed({name: getattr(self, name) for name in names})
        return PoolingParams(dimensions=self.dimensions, activation=given[1] if given else activation)

    def labels(self, count: int) -> list[Label]:
        """Each label names the whole request, since a reply has all of its vectors or none."""
        if isinstance(self.rid, list) and len(self.rid) != count:
            raise invalid("rid", f"the list has {len(self.rid)} entries, and there are {count} inputs")
        names = [self.request_id, *(self.rid if isinstance(self.rid, list) else [self.rid])]
        return [Label(name) for name in names if name]


def inputs_of(given: str | Sequence[str | int | list[int]], param: str) -> list[Input]:
    """A string or a flat list of ids is one input, and a list of those is a batch."""
    if not isinstance(given, str) and not given:
        raise invalid(param, "the list is empty")
    prompts = raw_prompts(given, param, add_special_tokens=True)
    texts: list[Input] = [one.text for one in prompts if isinstance(one, TextPrompt)]
    ids: list[Input] = [one.token_ids for one in prompts if isinstance(one, TokenPrompt)]
    if texts and ids:
        raise invalid(param, "a list holds either texts or lists of token ids, not both")
    return texts or ids


def size_of(one: Input) -> int:
    """In characters, or about as many as its ids stand for."""
    if isinstance(one, TextPair):
        return len(one.query) + len(one.document)
    return len(one) if isinstance(one, str) else 4 * len(one)


def check_repeats(query: Input, count: int, param: str) -> None:
    """A query is sent with each of the items in `param`, so a small body could become a huge message."""
    if not 0 < count <= MAX_PROMPTS:
        raise invalid(param, f"it must have from 1 to {MAX_PROMPTS} entries")
    if size_of(query) * count > MAX_BODY_BYTES:
        raise invalid(param, f"with the query before each, they exceed {MAX_BODY_BYTES // 2**20} MiB")


@dataclass(frozen=True)
class Pooled:
    id: str
    model: str
    vectors: npt.NDArray[np.float32]
    """A row for each input."""
    prompt_tokens: list[int]
    received_time: float

    def usage(self) -> dict[str, int]:
        total = sum(self.prompt_tokens)
        return {"prompt_tokens": total, "completion_tokens": 0, "total_tokens": total}

    def listing(self, data: Sequence[object]) -> dict[str, object]:
        """The reply of OpenAI's embeddings, which vLLM's other pooling routes follow."""
        head = {"id": self.id, "object": "list", "created": int(self.received_time), "model": self.model}
        return {**head, "data": data, "usage": self.usage()}

    def meta_infos(self, rid: str | list[str] | None, *, batch: bool = True) -> list[dict[str, object]]:
        """SGLang's `meta_info` for each input."""
        latency, names = time.time() - self.received_time, rid
        if not isinstance(names, list):
            name = names or self.id
            names = [f"{name}_{index}" for index in range(len(self.prompt_tokens))] if batch else [name]
        finish = {"type": "length", "length": 0}
        return [
            {"id": name, "finish_reason": finish, "prompt_tokens": count, "e2e_latency": latency}
            for name, count in zip(names, self.prompt_tokens, strict=True)
        ]


def grouped(inputs: Sequence[Input], param: str, prompt_name: str | None) -> list[InputGroup]:
    groups: list[InputGroup] = []
    size = 0
    for index, one in enumerate(inputs):
        if not groups or len(groups[-1].inputs) == GROUP_INPUTS or size >= GROUP_CHARACTERS:
            groups.append(InputGroup(inputs=[], param=param, start=index, prompt_name=prompt_name))
            size = 0
        groups[-1].inputs.append(one)
        size += size_of(one)
    return groups


async def pool(
    pipeline: Pipeline,
    http: Request,
    id_prefix: str,
    groups: list[InputGroup],
    body: PoolingBody,
    labels: Sequence[Label] = (),
    *,
    activation: bool | None = None,
) -> Pooled:
    """`activation` is the route's default."""
    request = EmbeddingReqInput(
        rid=new_request_id(),
        route=pipeline.route,
        prompts=groups,
        pooling=body.params(activation),
        add_special_tokens=body.add_special_tokens,
        truncate=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        priority=body.priority,
        received_time=time.time(),
    )
    state, _ = await run_to_end(pipeline, http, request, id_prefix, labels)
    rows = [sample.pooled for sample in state.samples if sample.pooled is not None]
    if len(rows) < len(groups):
        raise ApiError(MISSING)
    counts = [count for _, group in rows for count in group]
    vectors = np.frombuffer(b"".join(vectors for vectors, _ in rows), "<f4").reshape(len(counts), -1)
    return Pooled(id_prefix + state.rid, pipeline.card.name, vectors, counts, request.received_time)


async def run_to_end(
    pipeline: Pipeline, http: Request, request: AnyRequest, id_prefix: str, labels: Sequence[Label]
) -> tuple[ReqState, list[Delta]]:
    """Half of the scores or vectors would be no answer, so an abort is an error."""
    async with submit(pipeline, http, request, id_prefix, labels=labels) as opened:
        deltas = await opened.state.joined()
    if any(sample.finish is None or sample.finish.reason == "abort" for sample in opened.state.samples):
        raise ApiError(ABORTED)
    return opened.state, deltas
