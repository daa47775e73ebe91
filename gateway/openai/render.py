"""What chat and text completions share on the way out: the envelope, the finish and usage."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tokenbus.gateway import sse
from tokenbus.gateway.openai import logprobs
from tokenbus.gateway.openai.errors import error_body
from tokenbus.gateway.openai.options import GenerateBody
from tokenbus.gateway.state import Delta, ReqState, Sample
from tokenbus.schemas.base import Failure

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"


class ChoiceRenderer(ABC):
    ID_PREFIX: ClassVar[str]
    WHOLE_OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    def __init__(self, body: GenerateBody, state: ReqState, model: str, top_logprobs: int | None) -> None:
        self._body, self._state, self._top_logprobs = body, state, top_logprobs
        self._name = logprobs.name_by_id if body.return_tokens_as_token_ids else logprobs.name_by_text
        self._envelope: Json = {
            "id": self.ID_PREFIX + state.request.rid,
            "object": self.CHUNK_OBJECT if body.stream else self.WHOLE_OBJECT,
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def events(self, deltas: list[Delta]) -> bytes: ...

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> object: ...

    def last_events(self, failure: Failure | None) -> bytes:
        if failure is not None:
            return sse.event(error_body(failure)) + DONE
        if self._body.stream_options.include_usage:
            return sse.event(self._with_usage([])) + DONE
        return DONE

    def _choice(self, delta: Delta, key: str, content: object) -> Json:
        choice: Json = {"index": delta.sample.index, key: content, "logprobs": None, "finish_reason": None}
        if finish := delta.finish:
            choice["finish_reason"] = finish.reason
            choice["matched_stop"] = matched = finish.matched  # SGLang's name. vLLM's leaves out EOS.
            is_eos = isinstance(matched, int) and matched not in self._body.stop_token_ids
            choice["stop_reason"] = None if is_eos else matched
            choice["reasoning_end"] = finish.reasoning_end
        if self._body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _chunk(self, sample: Sample, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage([sample])
        return chunk

    def _with_usage(self, choices: list[Json]) -> Json:
        return {**self._envelope, "choices": choices, "usage": self._usage(self._state.samples)}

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
        if self._body.return_token_ids:
            about["prompt_token_ids"] = self._state.prompt_of(sample).token_ids
        if top_logprobs is not None:
            about["prompt_logprobs"] = logprobs.prompt_logprobs(sample.prompt_logprobs, top_logprobs)
        return about
