"""SGLang's /v1/score: for each item after a query, the probability of each label.

A model that generates is asked for one token, with the labels' logprobs. A classifier has its own labels.
"""

from typing import Annotated, Any

import numpy as np
import numpy.typing as npt
from msgspec import Meta
from starlette.requests import Request

from tokenbus.gateway.errors import invalid, missing, unsupported
from tokenbus.gateway.inbound.body import parse
from tokenbus.gateway.inbound.normalize import generate_request
from tokenbus.gateway.limits import MAX_CHOSEN_LOGPROBS, TokenId
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.pooling.call import grouped, pool, whole
from tokenbus.gateway.pooling.options import Inputs, PoolingBody, check_repeats, inputs_of
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.pooling import Input, PoolingParams, TextPair
from tokenbus.schemas.requests import GenerateOptions, Prompt, TextPrompt, TokenPrompt

ID_PREFIX = "score-"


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
        name, usage, scores = pooled.id, pooled.usage(), pooled.vectors.astype(np.float64)
        scores = _softmax(scores / body.temperature) if body.apply_softmax else scores
    else:
        name, usage, logprobs = await _label_logprobs(pipeline, http, body)
        scores = _softmax(logprobs / body.temperature) if body.apply_softmax else np.exp(logprobs)
    model = pipeline.card.name
    reply = {"id": name, "object": "scoring", "model": model, "scores": scores.tolist(), "usage": usage}
    return reply | {"token_logprobs": logprobs.tolist()} if body.return_token_logprobs else reply


async def _label_logprobs(
    pipeline: Pipeline, http: Request, body: ScoreBody
) -> tuple[str, dict[str, int], npt.NDArray[np.float64]]:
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
    options = GenerateOptions(max_tokens=1, temperature=0, logprobs=LogprobParams(token_ids=labels))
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
    state = pipeline.track(http, request, ID_PREFIX, labels=body.labels(len(prompts)))
    deltas = await whole(pipeline, http, state)
    total = state.usage(state.samples).prompt_tokens
    logprobs = np.array([[one.logprob for one in delta.logprobs[0].chosen] for delta in deltas], np.float64)
    usage = {"prompt_tokens": total, "completion_tokens": 0, "total_tokens": total}
    return ID_PREFIX + request.rid, usage, logprobs


def _softmax(logits: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    shares: npt.NDArray[np.float64] = weights / weights.sum(axis=1, keepdims=True)
    return shares
