"""Sends a pooling request and waits for its vectors, as the dispatcher does for any other request."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
from starlette.requests import Request

from tokenbus.gateway.dispatch.samples import Delta
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ABORTED, ApiError
from tokenbus.gateway.inbound.labels import Label
from tokenbus.gateway.outbound.reply import serving
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pooling.options import PoolingBody, size_of
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.pooling import EmbeddingReqInput, Input, InputGroup

GROUP_INPUTS = 64
GROUP_CHARACTERS = 32768
"""A group is a job: large enough that its messages cost little, and small enough to share out and redo."""

MISSING = Failure(message="The server has lost this request's result.", status=500, code="stream_gap")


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
        """SGLang's account of each input."""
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
    state = pipeline.track(http, request, id_prefix, labels=labels)
    await whole(pipeline, http, state)
    rows = [sample.pooled for sample in state.samples if sample.pooled is not None]
    if len(rows) < len(groups):
        raise ApiError(MISSING)
    counts = [count for _, group in rows for count in group]
    vectors = np.frombuffer(b"".join(vectors for vectors, _ in rows), "<f4").reshape(len(counts), -1)
    return Pooled(id_prefix + request.rid, pipeline.card.name, vectors, counts, request.received_time)


async def whole(pipeline: Pipeline, http: Request, state: ReqState) -> list[Delta]:
    """Half of the scores or vectors would be no answer, so an abort is an error."""
    async with serving(pipeline.dispatcher, state, http.receive):
        deltas = await state.joined()
    if any(sample.finish is None or sample.finish.reason == "abort" for sample in state.samples):
        raise ApiError(ABORTED)
    return deltas
