"""The handler and the task of each path. Where SGLang and vLLM share one, the body tells them apart."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.common.errors import openai_error_response, sglang_error_response
from tokenbus.gateway.api.common.options import refuse_unsupported
from tokenbus.gateway.api.pooling.embeddings import EncodeBody, InputBody, embeddings, encode, labels
from tokenbus.gateway.api.pooling.protocol import UNSUPPORTED, PoolingBody
from tokenbus.gateway.api.pooling.score import (
    DOCUMENT_FIELDS,
    QUERY_FIELDS,
    RerankBody,
    ScoreBody,
    Sides,
    rerank_array,
    rerank_results,
    score_items,
    score_pairs,
)
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.app import ApiRoute, Dialect, Handler
from tokenbus.gateway.http.json_body import JsonResponse, read_fields
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.schemas.model import Task

Fields = dict[str, Any]
Action = Callable[[Pipeline, Request, Fields], Awaitable[object]]
Choice = tuple[Action, Task]


def pooling_dialects(models: ModelRegistry) -> list[Dialect]:
    def serve(choose: Choice | Callable[[ModelRegistry, Fields], Choice]) -> Handler:
        return partial(_serve, models, choose)

    native, plain = (EncodeBody,), (InputBody,)
    ranks = "Rank documents for a query", (RerankBody,)
    scores = "Score labels, or pairs of texts", (ScoreBody,), (PoolingBody, Sides)
    classifies = "Classify texts, in SGLang's or vLLM's form", native, plain
    embeds = "Embed texts, in OpenAI's form", plain
    openai = [ApiRoute("POST", "/v1/embeddings", serve((embeddings, "embed")), *embeds)]
    others = [
        ApiRoute("POST PUT", "/encode", serve((encode, "embed")), "Embed texts, in SGLang's form", native),
        ApiRoute("POST PUT", "/classify", serve(_classify), *classifies),
        ApiRoute("POST", "/v1/classify", serve((labels, "classify")), "Classify texts", plain),
        ApiRoute("POST PUT", "/v1/rerank", serve((rerank_array, "score")), *ranks),
        ApiRoute("POST", "/rerank", serve((rerank_results, "score")), *ranks),
        ApiRoute("POST", "/v2/rerank", serve((rerank_results, "score")), *ranks),
        ApiRoute("POST", "/v1/score", serve(_score), *scores),
        ApiRoute("POST", "/score", serve(_score), *scores),
    ]
    return [Dialect(openai_error_response, openai), Dialect(sglang_error_response, others)]


async def _serve(
    models: ModelRegistry, choose: Choice | Callable[[ModelRegistry, Fields], Choice], http: Request
) -> Response:
    fields = await read_fields(http)
    handler, task = choose(models, fields) if callable(choose) else choose
    pipeline = models.named(fields.get("model"), task)
    refuse_unsupported(fields, UNSUPPORTED)
    return JsonResponse(await handler(pipeline, http, fields))


def _classify(models: ModelRegistry, fields: Fields) -> Choice:
    if "input" not in fields:
        return encode, "classify"
    _refuse_beside("input", fields, "text", "input_ids")
    return labels, "classify"


def _score(models: ModelRegistry, fields: Fields) -> Choice:
    if name := next(
        (name for name in (*QUERY_FIELDS, *DOCUMENT_FIELDS) if name in fields and name != "items"), None
    ):
        _refuse_beside(name, fields, "query", "label_token_ids", "item_first")
        _refuse_beside(name, fields, "apply_softmax", "temperature", "return_token_logprobs")
        return score_pairs, "score"
    able = [models.named(fields["model"])] if fields.get("model") else list(models)
    generates = "label_token_ids" in fields or all("generate" in one.card.tasks for one in able)
    return score_items, "generate" if generates else "classify"


def _refuse_beside(name: str, fields: Fields, *others: str) -> None:
    for other in others:
        if fields.get(other, False) is not False:
            raise invalid(other, f"it cannot be combined with `{name}`")
