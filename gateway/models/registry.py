"""The models that a gateway serves: which pipeline a request, or a response's id, belongs to."""

import re
from collections.abc import Iterator, Mapping

from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.infra.bus.archive import find_record
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.ids import REQUEST_ID
from tokenbus.schemas.model import ModelCard, Task
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.tenants import may_see

_RESPONSE_ID = re.compile(rf"(.*)({REQUEST_ID})")
_DOING: dict[Task, str] = {
    "generate": "generate text",
    "embed": "embed text",
    "classify": "classify text",
    "score": "score documents",
}


class ModelRegistry:
    def __init__(self, default: Pipeline) -> None:
        self.default = default
        """The model that the gateway was started for."""
        self._pipelines = {default.card.name: default}

    def __iter__(self) -> Iterator[Pipeline]:
        """The default model, then the others by name. The order in which they came differs between
        gateways.
        """
        return iter(
            sorted(self._pipelines.values(), key=lambda one: (one is not self.default, one.card.name))
        )

    def get(self, name: str) -> Pipeline | None:
        return self._pipelines.get(name)

    def add(self, pipeline: Pipeline) -> None:
        self._pipelines[pipeline.card.name] = pipeline

    def remove(self, name: str) -> None:
        self._pipelines.pop(name, None)

    def shut(self) -> None:
        for pipeline in self:
            pipeline.dispatcher.shut()

    def all_paused(self) -> bool:
        return all(pipeline.membership.paused() for pipeline in self)

    def named(self, name: object, task: Task | None = None) -> Pipeline:
        """The pipeline for a body's `model`. Without a name, the one that suits the task best."""
        if not name:
            pipeline = self._suited(task)
        elif isinstance(name, str) and name in self._pipelines:
            pipeline = self._pipelines[name]
        elif self._adapted(name):
            raise invalid("model", f"`{name}` is an adapter, and this route takes a model")
        else:
            served = ", ".join(f"`{one.card.name}`" for one in self)
            message = f"The model `{name!s:.200}` does not exist. This server has {served}."
            raise refusal(message, status=404, param="model", code="model_not_found")
        if task is not None and task not in pipeline.card.tasks:
            able = " and ".join(_DOING[one] for one in pipeline.card.tasks)
            message = f"The model `{pipeline.card.name}` cannot {_DOING[task]}. It can {able}."
            raise refusal(message, param="model", code="unsupported_task")
        return pipeline

    def chosen(
        self, fields: Mapping[str, object], task: Task | None = None
    ) -> tuple[Pipeline, Adapter | None]:
        """Like `named`, but `model` may also be ADAPTER or MODEL:ADAPTER, and `lora_path` may name an
        adapter.
        """
        name, other = fields.get("model"), fields.get("lora_path")
        pipeline, adapter = self._adapted(name) or (self.named(name, task), None)
        if other and adapter and other != adapter.name:
            raise invalid("lora_path", "it conflicts with `model`")
        return pipeline, pipeline.adapters.named(other, "lora_path") if other else adapter

    def _adapted(self, name: object) -> tuple[Pipeline, Adapter] | None:
        if not isinstance(name, str) or name in self._pipelines:
            return None
        base, _, own = name.rpartition(":")
        if pipeline := self.get(base):
            return pipeline, pipeline.adapters.named(own, "model")
        return next(((one, found) for one in self if (found := one.adapters.loaded.get(name))), None)

    def _suited(self, task: Task | None) -> Pipeline:
        if task is None or task in self.default.card.tasks:
            return self.default
        able = [one for one in self if task in one.card.tasks]
        return min(able, key=lambda one: _is_makeshift(one.card, task), default=self.default)

    async def response(self, response_id: str, tenant: str) -> tuple[Pipeline, RequestRecord] | None:
        """The accepted request with this id, which is its dialect's prefix and its id on the bus.

        To a tenant that may not see it, there is none.
        """
        if (parts := _RESPONSE_ID.fullmatch(response_id)) is None:
            return None
        for pipeline in self:
            record = pipeline.dispatcher.record_of(parts[2]) or await find_record(pipeline.bus, parts[2])
            if record is not None and record.accepted_time is not None and record.id_prefix == parts[1]:
                return (pipeline, record) if may_see(tenant, record.tenant) else None
        return None


def _is_makeshift(card: ModelCard, task: Task) -> bool:
    """An embedding model can score, and a cross-encoder can classify, but neither was made for that."""
    return (task == "score" and "embed" in card.tasks) or (task == "classify" and "score" in card.tasks)
