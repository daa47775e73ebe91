"""How well documents answer queries: reranking, and vLLM's form of scoring.

A cross-encoder reads each pair as one input. An embedding model reads each text once, and a pair's
score is the cosine of its two vectors.
"""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from starlette.requests import Request

from tokenbus.gateway.errors import invalid, missing
from tokenbus.gateway.inbound.body import parse
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pooling.call import Pooled, grouped, pool
from tokenbus.gateway.pooling.options import PoolingBody, check_repeats
from tokenbus.schemas.pooling import TextPair

FIRSTS, SECONDS = ("text_1", "data_1", "queries"), ("text_2", "data_2", "documents", "items")
"""vLLM's names for the two sides."""
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
"""The names under which sentence-transformers looks for a model's prompt for documents, in order."""

Side = tuple[str, list[str]]
"""A field's name and its texts."""


class Document(Struct):
    text: str


class RerankBody(PoolingBody, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True

    @property
    def texts(self) -> list[str]:
        return [one if isinstance(one, str) else one.text for one in self.documents]


async def rerank_array(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    """SGLang's reply."""
    body = parse(fields, RerankBody)
    pooled, ranked = await _rerank(pipeline, http, body)
    texts, metas = body.texts, pooled.meta_infos(body.rid)
    return [
        {"score": score, "index": index, "meta_info": metas[index]}
        | ({"document": texts[index]} if body.return_documents else {})
        for index, score in ranked
    ]


async def rerank_results(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    """The reply of vLLM, Jina and Cohere."""
    body = parse(fields, RerankBody)
    pooled, ranked = await _rerank(pipeline, http, body)
    texts = body.texts
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": texts[index]}} if body.return_documents else {})
        for index, score in ranked
    ]
    return {"id": pooled.id, "model": pooled.model, "usage": pooled.usage(), "results": results}


async def score_pairs(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    body = parse(fields, PoolingBody)
    pooled = await _scores(pipeline, http, "score-", body, _side(fields, FIRSTS), _side(fields, SECONDS))
    scores = pooled.vectors[:, 0].tolist()
    return pooled.listing(
        [{"index": index, "object": "score", "score": one} for index, one in enumerate(scores)]
    )


def _side(fields: dict[str, Any], names: tuple[str, ...]) -> Side:
    name, *others = [name for name in names if name in fields] or [names[0]]
    if others:
        raise invalid(others[0], f"it cannot be combined with `{name}`")
    if name not in fields:
        raise missing(name)
    texts = fields[name] if isinstance(fields[name], list) else [fields[name]]
    if not all(isinstance(text, str) for text in texts):
        raise invalid(name, "expected a text or a list of texts")
    return name, texts


async def _rerank(
    pipeline: Pipeline, http: Request, body: RerankBody
) -> tuple[Pooled, list[tuple[int, float]]]:
    pooled = await _scores(
        pipeline, http, "rerank-", body, ("query", [body.query]), ("documents", body.texts)
    )
    ranked = sorted(enumerate(pooled.vectors[:, 0].tolist()), key=lambda entry: -entry[1])
    return pooled, ranked[: body.top_n or None]


async def _scores(
    pipeline: Pipeline, http: Request, id_prefix: str, body: PoolingBody, first: Side, second: Side
) -> Pooled:
    """With a vector of one number for each pair. A single query goes with every document."""
    (query_param, queries), (param, documents) = first, second
    card = pipeline.card
    check_repeats(queries[0] if len(queries) == 1 and card.labels else "", len(documents), param)
    if len(queries) not in (1, len(documents)):
        problem = f"it has {len(queries)} entries, and needs one or as many as `{param}`, {len(documents)}"
        raise invalid(query_param, problem)
    labels, repeats = body.labels(len(documents)), len(documents) // len(queries)
    if card.labels:
        pairs = [TextPair(query=a, document=b) for a, b in zip(queries * repeats, documents, strict=True)]
        return await pool(pipeline, http, id_prefix, grouped(pairs, param, body.prompt_name), body, labels)

    query_prompt = body.prompt_name or ("query" if "query" in card.prompt_names else None)
    document_prompt = next((name for name in DOCUMENT_PROMPTS if name in card.prompt_names), None)
    groups = grouped(queries, query_param, query_prompt) + grouped(documents, param, document_prompt)
    pooled, count = await pool(pipeline, http, id_prefix, groups, body, labels), len(queries)
    units = pooled.vectors / np.linalg.norm(pooled.vectors, axis=1, keepdims=True).clip(min=1e-12)
    tokens = zip(pooled.prompt_tokens[:count] * repeats, pooled.prompt_tokens[count:], strict=True)
    cosines = (units[:count] * units[count:]).sum(axis=1, keepdims=True)
    return replace(pooled, vectors=cosines, prompt_tokens=[a + b for a, b in tokens])
