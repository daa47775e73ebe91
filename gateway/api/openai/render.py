"""What chat and text completions share on the way out: the envelope, the finish and usage."""

from abc import ABC, abstractmethod
from typing import ClassVar

from msgspec import Struct

from tokenbus.gateway.api.common import logprobs
from tokenbus.gateway.api.common.errors import openai_error_body
from tokenbus.gateway.api.common.options import GenerateBody
from tokenbus.gateway.dispatch.state import Delta, Mark, ReqState, Sample
from tokenbus.gateway.http import sse
from tokenbus.gateway.http.json_body import Json
from tokenbus.schemas.base import Failure


class View(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options that shape a reply and not its tokens. A request's record keeps them."""

    include_usage: bool = False
    continuous_usage: bool = False
    echo: bool = False
    echoed: str = ""
    """Chat: the message that goes before the reply."""
    include_reasoning: bool = True
    custom_tools: frozenset[str] = frozenset()
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    return_token_ids: bool = False
    name_tokens_by_id: bool = False


def view_of(body: GenerateBody, top_logprobs: int | None) -> View:
    return View(
        include_usage=bool(body.stream_options.include_usage) or not body.stream,
        continuous_usage=bool(body.stream_options.continuous_usage_stats),
        echo=body.echo,
        top_logprobs=top_logprobs,
        prompt_logprobs=body.prompt_logprobs,
        return_token_ids=body.return_token_ids,
        name_tokens_by_id=body.return_tokens_as_token_ids,
    )


class ChoiceRenderer(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    DONE: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, view: View, state: ReqState, model: str) -> None:
        self.id = self.ID_PREFIX + state.rid
        self._view, self._state, self._top_logprobs = view, state, view.top_logprobs
        self._stop_token_ids = state.record.options.stop_token_ids
        self._name = logprobs.name_by_id if view.name_tokens_by_id else logprobs.name_by_text
        self._envelope: Json = {
            "id": self.id,
            "object": self.CHUNK_OBJECT,
            "created": int(state.record.received_time),
            "model": model,
        }

    def opening(self, first: Sample) -> list[bytes]:
        return []

    def ahead(self, delta: Delta) -> list[tuple[bytes, Mark]]:
        return []

    @abstractmethod
    def event(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> object: ...

    def summary(self, failure: Failure | None) -> bytes:
        if failure is not None:
            return sse.event(openai_error_body(failure))
        if self._view.include_usage:
            return sse.event({**self._envelope, "choices": [], "usage": self._usage(self._state.samples)})
        return b""

    def receipt(self) -> object:
        return {**self._envelope, "object": self.WHOLE_OBJECT, "choices": [], "status": "in_progress"}

    def _choice(self, delta: Delta, key: str, content: object) -> Json:
        choice: Json = {"index": delta.sample.index, key: content, "logprobs": None, "finish_reason": None}
        if finish := delta.finish:
            choice["finish_reason"] = finish.reason
            choice["matched_stop"] = matched = finish.matched  # SGLang's name. vLLM's leaves out EOS.
            is_eos = isinstance(matched, int) and matched not in self._stop_token_ids
            choice["stop_reason"] = None if is_eos else matched
            choice["reasoning_end"] = finish.reasoning_end
            choice["weight_version"] = delta.sample.weight_version
        if self._view.return_token_ids:
            choice["token_ids"] = delta.token_ids
        if self._view.return_token_ids or self._top_logprobs is not None:
            choice["forced_positions"] = delta.forced
        return choice

    def _chunk(self, sample: Sample, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._view.continuous_usage:
            chunk["usage"] = self._usage([sample])
        return chunk

    def _whole(self, choices: list[Json]) -> Json:
        whole = {"object": self.WHOLE_OBJECT, "choices": choices, "usage": self._usage(self._state.samples)}
        return self._envelope | whole | {"metadata": {"weight_version": self._state.weight_version}}

    def _usage(self, samples: list[Sample]) -> Json:
        usage = self._state.usage(samples)
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _about_prompt(self, sample: Sample, top_logprobs: int | None) -> Json:
        about: Json = {}
        if self._view.return_token_ids:
            about["prompt_token_ids"] = self._state.prompt_of(sample).token_ids
        if top_logprobs is not None:
            about["prompt_logprobs"] = logprobs.prompt_logprobs(sample.prompt_logprobs, top_logprobs)
        return about
