"""A reply as Anthropic's message or as the events that add up to it, and Anthropic's error body."""

import re

import jiter
from msgspec import Struct
from starlette.responses import Response

from tokenbus.gateway.api.common.content_blocks import BlockRenderer, ContentBlock, Piece, encode_reasoning
from tokenbus.gateway.api.common.errors import failure_response
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ABORTED, ApiError
from tokenbus.gateway.http.json_body import Json
from tokenbus.schemas.base import Failure

_LIMITS = ("max_tokens", "model_context_window_exceeded")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_TOO_LONG = re.compile(
    r"length is (?P<limit>\d+) tokens, but the request needs (?:more than )?(?P<needed>\d+)"
)


class View(Struct, frozen=True, kw_only=True, omit_defaults=True):
    omit_thinking: bool = False
    return_token_ids: bool = False


class MessageRenderer(BlockRenderer):
    ID_PREFIX = "msg_"

    def __init__(self, view: View, state: ReqState, model: str) -> None:
        super().__init__(state, return_token_ids=view.return_token_ids)
        self._model, self._omit_thinking = model, view.omit_thinking

    def receipt(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._input_usage() | {"output_tokens": 0},
        }

    def _whole(self) -> Json:
        if (stop := self._stop()) is None:
            raise ApiError(ABORTED)
        blocks, cut = self._splitter.blocks, stop["stop_reason"] in _LIMITS
        content = [self._content(block, block.text) for block in blocks]
        for block, shown in zip(blocks, content, strict=True):
            if block.kind == "call":
                shown["input"] = input_of(block.text, cut=cut and block is blocks[-1])
        return self.receipt() | {"content": content, "usage": self._usage()} | stop | self._extensions()

    def _beginning(self) -> list[Json]:
        return [{"type": "message_start", "message": self.receipt()}]

    def _block_opened(self, block: ContentBlock) -> list[Json]:
        content = self._content(block, "")
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _block_grew(self, piece: Piece) -> Json:
        match piece.block.kind:
            case "reasoning":  # Even if it is empty, since clients give up on a silent stream.
                delta = {"type": "thinking_delta", "thinking": "" if self._omit_thinking else piece.text}
            case "text":
                delta = {"type": "text_delta", "text": piece.text}
            case "call":
                delta = {"type": "input_json_delta", "partial_json": piece.text}
        return _delta(piece.block, delta)

    def _block_closed(self, block: ContentBlock) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        return [_delta(block, {"type": "signature_delta", "signature": encode_reasoning(block.text)}), stop]

    def _ending(self, failure: Failure | None) -> list[Json]:
        if failure is not None or (stop := self._stop()) is None:
            return [error_body(failure or ABORTED)]
        last = {"type": "message_delta", "delta": stop, "usage": self._usage()} | self._extensions()
        return [*self._closing(), last, {"type": "message_stop"}]

    def _content(self, block: ContentBlock, text: str) -> Json:
        match block.kind:
            case "reasoning":
                shown = "" if self._omit_thinking else text
                return {"type": "thinking", "thinking": shown, "signature": text and encode_reasoning(text)}
            case "text":
                return {"type": "text", "text": text}
            case "call":
                return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}

    def _stop(self) -> Json | None:
        finish, sequence = self._sample.finish, None
        if finish is None or finish.reason == "abort":
            return None
        if finish.reason == "length":
            spent = self._sample.tokens == self._record.options.max_tokens
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        elif isinstance(finish.matched, str):
            reason, sequence = "stop_sequence", finish.matched
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _input_usage(self) -> Json:
        """The three counts add up to the prompt's length."""
        usage = self.state.usage([self._sample])
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        details = {"thinking_tokens": self._sample.reasoning_tokens}
        return self._input_usage() | {"output_tokens": self._sample.tokens, "output_tokens_details": details}


def input_of(arguments: str, *, cut: bool) -> Json:
    """Arguments that were `cut` go as far as their last whole value, as Anthropic's SDK reads a stream.

    Any that cannot be read are wrapped as Anthropic's guide to streaming tools suggests.
    """
    try:
        value = jiter.from_json((arguments or "{" * cut).encode(), partial_mode=cut, allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}


def _delta(block: ContentBlock, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def error_body(failure: Failure) -> dict[str, object]:
    """There is no field for the parameter, so the message names it."""
    kind = _TYPES.get(failure.status, "invalid_request_error" if failure.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _message(failure)}}


def error_response(failure: Failure) -> Response:
    return failure_response(error_body(failure), failure)


def _message(failure: Failure) -> str:
    """Clients shorten their history when they read "prompt is too long", by the numbers after it."""
    if failure.code != "context_length_exceeded" or not (sizes := _TOO_LONG.search(failure.message)):
        return failure.message
    limit = int(sizes["limit"])
    needed = max(int(sizes["needed"]), limit + 1)
    return f"prompt is too long: {needed} tokens > {limit} maximum. {failure.message}"
