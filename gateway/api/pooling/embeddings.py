"""The routes that reply with each input's vector: OpenAI's embeddings, SGLang's own, and labels."""

import asyncio
from base64 import b64encode
from typing import Any, Literal

import msgspec
from starlette.requests import Request

from tokenbus.gateway.api.pooling.protocol import Inputs, Pooled, PoolingBody, grouped, inputs_of, pool
from tokenbus.gateway.errors import invalid, missing
from tokenbus.gateway.http.json_body import parse
from tokenbus.gateway.limits import TokenId
from tokenbus.gateway.models.pipeline import Pipeline

Encoding = Literal["float", "base64"]

VECTORS_PER_YIELD = 32


class InputBody(PoolingBody, kw_only=True):
    input: Inputs
    encoding_format: Encoding = "float"


class EncodeBody(PoolingBody, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[TokenId | list[TokenId]] | None = None


async def embeddings(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    body = parse(fields, InputBody)
    pooled = await _pool_input(pipeline, http, "embd-", body)
    vectors = await _as_json(pooled, body.encoding_format)
    return pooled.listing(
        [{"object": "embedding", "index": index, "embedding": one} for index, one in enumerate(vectors)]
    )


async def labels(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    """vLLM's /classify, which is SGLang's /v1/classify."""
    body = parse(fields, InputBody)
    if body.encoding_format != "float":
        raise invalid("encoding_format", "probabilities are sent as floats")
    pooled, names = await _pool_input(pipeline, http, "classify-", body), pipeline.card.labels
    return pooled.listing(
        [
            {"index": index, "label": names[row.argmax()], "probs": row.tolist(), "num_classes": len(names)}
            for index, row in enumerate(pooled.vectors)
        ]
    )


async def encode(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    """SGLang's /encode and /classify. The second gives logits, as it does there."""
    body = parse(fields, EncodeBody)
    if body.text is not None and body.input_ids is not None:
        raise invalid("input_ids", "it cannot be combined with `text`")
    param, given = ("input_ids", body.input_ids) if body.text is None else ("text", body.text)
    if given is None:
        raise missing("text", "`text` or `input_ids` is required.")
    inputs = inputs_of(given, param)
    batch = not isinstance(given, str) and not isinstance(given[0], int)
    groups, named = grouped(inputs, param, body.prompt_name), body.labels(len(inputs))
    prefix, activation = ("classify-", False) if pipeline.card.labels else ("embd-", None)
    pooled = await pool(pipeline, http, prefix, groups, body, named, activation=activation)
    replies = [
        {"embedding": vector, "meta_info": meta}
        for vector, meta in zip(
            await _as_json(pooled, "float"), pooled.meta_infos(body.rid, batch=batch), strict=True
        )
    ]
    return replies if batch else replies[0]


async def _pool_input(pipeline: Pipeline, http: Request, id_prefix: str, body: InputBody) -> Pooled:
    inputs = inputs_of(body.input, "input")
    groups = grouped(inputs, "input", body.prompt_name)
    return await pool(pipeline, http, id_prefix, groups, body, body.labels(len(inputs)))


async def _as_json(pooled: Pooled, encoding: Encoding) -> list[msgspec.Raw]:
    """Encodes a few vectors at a time, since millions of numbers would hold up every stream of this
    gateway.
    """
    encoded = []
    for count, vector in enumerate(pooled.vectors, 1):
        value = vector.tolist() if encoding == "float" else b64encode(vector.tobytes()).decode()
        encoded.append(msgspec.Raw(msgspec.json.encode(value)))
        if count % VECTORS_PER_YIELD == 0:
            await asyncio.sleep(0)
    return encoded
