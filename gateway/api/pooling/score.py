"""Scoring and reranking.

SGLang's /v1/score gives, for each item after a query, the probability of each label. A model that generates
is asked for one token, with the labels' logprobs. A classifier has its own labels.

Reranking and vLLM's form of scoring say how well documents answer queries. A cross-encoder reads each pair
as one input. An embedding model reads each text once, and a pair's score is the cosine of its two vectors.
"""

from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
from msgspec import Meta, Struct, defstruct
from starlette.requests import Request

from tokenbus.gateway.api.common.normalize import generate_request
from tokenbus.gateway.api.pooling.protocol import (
    Inputs,
    Pooled,
    PoolingBody,
    check_repeats,
    grouped,
    inputs_of,
    pool,
    run_to_end,
)
from tokenbus.gateway.errors import invalid, missing, unsupported
from tokenbus.gateway.http.json_body import Json, parse
from tokenbus.gateway.limits import MAX_CHOSEN_LOGPROBS, TokenId
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.pooling import Input, PoolingParams, TextPair
from tokenbus.schemas.requests import GenerateOptions, Prompt, TextPrompt, TokenPrompt

ID_PREFIX = "score-"


QUERY_FIELDS, DOCUMENT_FIELDS = ("text_1", "data_1", "queries"), ("text_2", "data_2", "documents", "items")
"""vLLM's names for the two sides."""
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
"""The names under which sentence-transformers looks for a model's prompt for documents, in order."""

Side = tuple[str, list[str]]
"""A field's name and its texts."""


class ScoreBody(PoolingBody, kw_only=True):
    query: str | list[TokenId]
    items: Inputs
    label_token_ids: Annotated[list[TokenId], Meta(min_length=1, max_length=MAX_CHOSEN_LOGPROBS)] | None = (
        None
    )
    apply_softmax: bool = False
    temperature: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    return_token_logprobs: bool = False
    item_first: bool = False
    cache_salt: str | None = None

    def inputs(self) -> list[TextPair | list[int]]:
        items: list[Input] = inputs_of(self.items, "items")
        check_repeats(self.query, len(items), "items")
        inputs: list[TextPair | list[int]] = []
        for item in items:
            first, second = (item, self.query) if self.item_first else (self.query, item)
            if isinstance(first, str) and isinstance(second, str):
                inputs.append(TextPair(query=first, document=second))
            elif isinstance(first, list) and isinstance(second, list):
                inputs.append(first + second)
            else:
                raise invalid("items", "it and `query` must both be text or both be token ids")
        return inputs


async def score_items(pipeline: Pipeline, http: Request, fields: dict[str, Any]) -> object:
    body = parse(fields, ScoreBody)
    if body.temperature != 1 and not body.apply_softmax:
        raise invalid("temperature", "it needs `apply_softmax`")
    if pipeline.card.labels:
        if body.return_token_logprobs:
            raise invalid("return_token_logprobs", "a classifier's labels are not tokens")
        groups = grouped(inputs := body.inputs(), "items", body.prompt_name)
        pooled = await pool(
            pipeline, http, ID_PREFIX, groups, body, body.labels(len(inputs)), activation=False
        )
        about: Json = {"id": pooled.id, "usage": pooled.usage()}
        scores = pooled.vectors.astype(np.float64)
        scores = _softmax(scores / body.temperature) if body.apply_softmax else scores
    else:
        about, logprobs = await _label_logprobs(pipeline, http, body)
        scores = _softmax(logprobs / body.temperature) if body.apply_softmax else np.exp(logprobs)
    reply = about | {"object": "scoring", "model": pipeline.card.name, "scores": scores.tolist()}
    return reply | {"token_logprobs": logprobs.tolist()} if body.return_token_logprobs else reply


async def _label_logprobs(
    pipeline: Pipeline, http: Request, body: ScoreBody
) -> tuple[Json, npt.NDArray[np.float64]]:
    if (labels := body.label_token_ids) is None:
        raise missing("label_token_ids", "`label_token_ids` is required of a model that generates text.")
    if max(labels) >= pipeline.card.vocab_size:
        raise invalid("label_token_ids", f"ids must be below the vocabulary size, {pipeline.card.vocab_size}")
    for name in ("truncate_prompt_tokens", "prompt_name", "dimensions"):
        if getattr(body, name) is not None:
            raise unsupported(name)
    if body.params() != PoolingParams():
        raise unsupported("use_activation")
    prompts: list[Prompt] = [
        TextPrompt(text=one.query + one.document, add_special_tokens=body.add_special_tokens, param="items")
        if isinstance(one, TextPair)
        else TokenPrompt(token_ids=one, param="items")
        for one in body.inputs()
    ]
    wanted = LogprobParams(token_ids=labels, mode="raw_logprobs")
    options = GenerateOptions(max_tokens=1, temperature=0, logprobs=wanted)
    request = generate_request(
        pipeline.route,
        prompts,
        options,
        n=1,
        seed=0,
        priority=body.priority,
        cache_salt=body.cache_salt,
        return_prompts=False,
    )
    state, deltas = await run_to_end(pipeline, http, request, ID_PREFIX, body.labels(len(prompts)))
    total = state.usage(state.samples).prompt_tokens
    logprobs = np.array([[one.logprob for one in delta.logprobs[0].chosen] for delta in deltas], np.float64)
    usage = {"prompt_tokens": total, "completion_tokens": 0, "total_tokens": total}
    return {"id": ID_PREFIX + state.rid, "usage": usage, "weight_version": state.weight_version}, logprobs


def _softmax(logits: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares: npt.NDArray[np.float64] = weights / weights.sum(axis=1, keepdims=True)
    return shares


Sides = defstruct(
    "Sides",
    [(name, str | list[str] | None, None) for name in (*QUERY_FIELDS, *DOCUMENT_FIELDS)],
    module=__name__,
)
"""For /openapi.json. `score_pairs` looks these fields up by name."""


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
    pooled = await _scores(
        pipeline, http, "score-", body, _side(fields, QUERY_FIELDS), _side(fields, DOCUMENT_FIELDS)
    )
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
    """The result has a vector of one number for each pair. A single query goes with every document."""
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
