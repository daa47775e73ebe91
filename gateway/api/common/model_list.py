"""/v1/models. OpenAI and Anthropic both have this route, and one reply holds the fields of both."""

import re
import time
from datetime import UTC, datetime

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.app import ApiRoute
from tokenbus.gateway.http.json_body import JsonResponse
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.schemas.adapters import Adapter


class ModelListRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._created = int(time.time())

    def routes(self) -> list[ApiRoute]:
        paging = ["limit", "after_id", "before_id"]
        return [
            ApiRoute("GET", "/v1/models", self.models, "List models and adapters", query=paging),
            ApiRoute("GET", "/v1/models/{name:path}", self.model, "Describe a model or an adapter"),
        ]

    async def models(self, http: Request) -> Response:
        models = [self._describe(one, None) for one in self._models]
        models += [self._describe(one, its) for one in self._models for its in one.adapters.loaded.adapters]
        data, more = _page(models, http.query_params)
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        return JsonResponse(
            {"object": "list", "data": data, "first_id": first, "last_id": last, "has_more": more}
        )

    async def model(self, http: Request) -> Response:
        return JsonResponse(self._describe(*self._models.chosen({"model": http.path_params["name"]})))

    def _describe(self, pipeline: Pipeline, adapter: Adapter | None) -> dict[str, object]:
        card = pipeline.card
        name = adapter.name if adapter else card.name
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenbus",
            # vLLM's
            "root": adapter.path if adapter else card.source,
            "parent": card.name if adapter else None,
            "max_model_len": card.max_model_len,
            # Anthropic's
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._created, UTC),
            "lifecycle": "active",
            "max_input_tokens": card.max_model_len,
            "max_tokens": card.max_model_len if "generate" in card.tasks else None,
        }


def _page(models: list[dict[str, object]], query: QueryParams) -> tuple[list[dict[str, object]], bool]:
    """The page that Anthropic's parameters ask for, and whether there are more. The default is all, as at
    OpenAI.
    """
    if "limit" in query and not re.fullmatch(r"[1-9][0-9]{0,2}|1000", query["limit"]):
        raise invalid("limit", "expected a number from 1 to 1000")
    names = [model["id"] for model in models]
    for cursor in ("after_id", "before_id"):
        if cursor in query and query[cursor] not in names:
            raise invalid(cursor, "no model has this id")
    start = names.index(query["after_id"]) + 1 if "after_id" in query else 0
    end = names.index(query["before_id"]) if "before_id" in query else len(names)
    within = models[start:end] if "active" in (query.getlist("lifecycle[]") or ["active"]) else []
    limit = int(query.get("limit", len(models)))
    return within[-limit:] if "before_id" in query else within[:limit], len(within) > limit
