"""The handler and the task of each path. Where SGLang and vLLM share one, the body tells them apart."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound.body import read_fields
from tokenbus.gateway.openai import errors as openai
from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pooling.options import refuse_unsupported
from tokenbus.gateway.pooling.pairs import FIRSTS, SECONDS, rerank_array, rerank_results, score_pairs
from tokenbus.gateway.pooling.score import score_items
from tokenbus.gateway.pooling.vectors import embeddings, encode, labels
from tokenbus.gateway.sglang import errors as sglang
from tokenbus.schemas.model import Task

Fields = dict[str, Any]
Handler = Callable[[Pipeline, Request, Fields], Awaitable[object]]
Choice = tuple[Handler, Task]


def pooling_dialects(models: Models) -> list[Dialect]:
    def route(path: str, choose: Choice | Callable[[Models, Fields], Choice], *methods: str) -> Route:
        return Route(path, partial(_serve, models, choose), methods=["POST", *methods])

    native = [  # vLLM's errors have the same form as SGLang's
        route("/encode", (encode, "embed"), "PUT"),
        route("/classify", _classify, "PUT"),
        route("/v1/classify", (labels, "classify")),
        route("/v1/rerank", (rerank_array, "score"), "PUT"),
        route("/rerank", (rerank_results, "score")),
        route("/v2/rerank", (rerank_results, "score")),
        route("/v1/score", _score),
        route("/score", _score),
    ]
    return [
        Dialect(openai.error_response, [route("/v1/embeddings", (embeddings, "embed"))]),
        Dialect(sglang.error_response, native),
    ]


async def _serve(
    models: Models, choose: Choice | Callable[[Models, Fields], Choice], http: Request
) -> Response:
    fields = await read_fields(http)
    handler, task = choose(models, fields) if callable(choose) else choose
    pipeline = models.named(fields.get("model"), task)
    refuse_unsupported(fields)
    return JsonResponse(await handler(pipeline, http, fields))


def _classify(models: Models, fields: Fields) -> Choice:
    if "input" not in fields:
        return encode, "classify"
    _refuse_beside("input", fields, "text", "input_ids")
    return labels, "classify"


def _score(models: Models, fields: Fields) -> Choice:
    if name := next((name for name in (*FIRSTS, *SECONDS) if name in fields and name != "items"), None):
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
