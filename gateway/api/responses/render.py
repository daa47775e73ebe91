"""A reply as a response object, or as the events that build it. Each block is an output item."""

from collections import defaultdict
from collections.abc import Callable

from msgspec import DecodeError, Raw, Struct, json, msgpack

from tokenbus.gateway.api.common import logprobs
from tokenbus.gateway.api.common.content_blocks import BlockRenderer, ContentBlock, Piece, encode_reasoning
from tokenbus.gateway.api.common.custom_tools import InputReader, input_in
from tokenbus.gateway.api.common.errors import openai_error_body
from tokenbus.gateway.api.responses.items import ID_PREFIXES, flat_name, reasoning_part, text_part
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.http.json_body import Json
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import PositionLogprobs
from tokenbus.schemas.records import RequestRecord

ID_PREFIX = "resp_"

_ITEMS = {"reasoning": "reasoning", "text": "message", "call": "function_call"}
_EVENTS = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
"""By the type of item. A `tool_search_call` has no events of its own."""
_STATUSES = {"length": "incomplete", "abort": "cancelled"}


class View(Struct, frozen=True, kw_only=True, omit_defaults=True):
    echoed: Json
    namespaces: dict[str, str] = {}
    call_types: dict[str, str] = {}
    top_logprobs: int | None = None
    omit_reasoning: bool = False
    seal_reasoning: bool = False
    return_token_ids: bool = False
    name_tokens_by_id: bool = False


def response_object(record: RequestRecord, view: View, model: str, result: Json) -> Json:
    head = {"id": ID_PREFIX + record.rid, "object": "response", "created_at": int(record.received_time)}
    return head | {"model": model} | result | view.echoed


def bare_result(status: str, failure: Failure | None = None) -> Json:
    """The fields of a response that change as it runs, before any output."""
    code = "rate_limit_exceeded" if failure and failure.status == 429 else "server_error"
    return {
        "status": status,
        "completed_at": None,
        "error": failure and {"code": code, "message": failure.message},
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": [],
        "usage": None,
    }


class ResponseRenderer(BlockRenderer):
    ID_PREFIX = ID_PREFIX
    OPENS_AT_ONCE = True  # With the id, a client can cancel a request that is still queued.
    NUMBER_FIELD = "sequence_number"

    def __init__(
        self, view: View, state: ReqState, model: str, keep: Callable[[Json], object] | None
    ) -> None:
        """`keep` is called with the result, if the response has reached its end in the log."""
        super().__init__(state, return_token_ids=view.return_token_ids)
        self._view, self._model, self._keep = view, model, keep
        self._name = logprobs.name_by_id if view.name_tokens_by_id else logprobs.name_by_text
        self._inputs: defaultdict[int, InputReader] = defaultdict(InputReader)
        """For the calls of custom tools, by the block's index."""

    def receipt(self) -> Json:
        return self._response(bare_result("queued"))

    def _whole(self) -> Json:
        finish, failure = self._sample.finish, self.state.failure
        status = "failed" if failure or not finish else _STATUSES.get(finish.reason, "completed")
        output = [self._item(block, "completed") for block in self._splitter.blocks]
        if output and status != "completed":
            output[-1]["status"] = "incomplete"
        result = (
            bare_result(status, failure) | {"output": output, "usage": self._usage()} | self._extensions()
        )
        if status == "completed":
            result["completed_at"] = int(self._sample.stamps.decoded) or None
        if self._keep is not None and finish is not None:
            self._keep(result)
        return self._response(result)

    def _beginning(self) -> list[Json]:
        response = self._response(bare_result("in_progress"))
        return [{"type": f"response.{kind}", "response": response} for kind in ("created", "in_progress")]

    def _block_opened(self, block: ContentBlock) -> list[Json]:
        empty = ContentBlock(block.kind, block.index, block.call_id, block.name)
        item = self._item(empty, "in_progress")
        if block.kind == "call":
            return [_item_event("added", block, item)]
        part = self._about("content_part.added", block) | {"part": self._part(empty)}
        return [_item_event("added", block, item | {"content": []}), part]

    def _block_grew(self, piece: Piece) -> Json | None:
        block, text = piece.block, piece.text
        match self._type(block):
            case "message":
                return self._delta(block, text) | {"logprobs": self._logprobs(piece.logprobs)}
            case "reasoning" if self._view.omit_reasoning:
                return self._delta(block, "")  # Clients give up on a silent stream.
            case "custom_tool_call":
                return self._delta(block, text) if (text := self._inputs[block.index].read(text)) else None
            case "tool_search_call":
                return None
        return self._delta(block, text)

    def _block_closed(self, block: ContentBlock) -> list[Json]:
        return self._done(block, self._item(block, "completed"))

    def _ending(self, failure: Failure | None) -> list[Json]:
        if failure is not None and self.state.reads_back and self._sample.finish is None:
            # This reading has failed, and the response may not have. The SDK raises only for `error`.
            about = {"code": failure.code, "message": failure.message, "param": failure.param}
            return [{"type": "error"} | about | openai_error_body(failure)]
        response = self._whole()
        closing = self._done(self._open, response["output"][-1]) if self._open and not failure else []
        kind = "incomplete" if response["status"] == "cancelled" else response["status"]
        return [*closing, {"type": f"response.{kind}", "response": response}]

    def _delta(self, block: ContentBlock, text: str) -> Json:
        return self._about(f"{_EVENTS[self._type(block)]}.delta", block) | {"delta": text}

    def _done(self, block: ContentBlock, item: Json) -> list[Json]:
        if item["type"] == "tool_search_call":
            return [_item_event("done", block, item)]
        done = self._about(f"{_EVENTS[item['type']]}.done", block)
        if item["type"] == "function_call":
            events = [done | {"name": item["name"], "arguments": item["arguments"]}]
        elif item["type"] == "custom_tool_call":
            rest = self._inputs[block.index].finish()
            events = [self._delta(block, rest)] if rest else []
            events.append(done | {"input": item["input"]})
        else:
            (part,) = item["content"]
            done |= {key: part[key] for key in ("text", "logprobs") if key in part}
            events = [done, self._about("content_part.done", block) | {"part": part}]
        return [*events, _item_event("done", block, item)]

    def _about(self, kind: str, block: ContentBlock) -> Json:
        event = {"type": f"response.{kind}", "item_id": self._item_id(block), "output_index": block.index}
        return event if block.kind == "call" else event | {"content_index": 0}

    def _type(self, block: ContentBlock) -> str:
        return self._view.call_types.get(block.name) or _ITEMS[block.kind]

    def _item_id(self, block: ContentBlock) -> str:
        """An item's id includes its response's, so that an `item_reference` can be looked up."""
        return f"{ID_PREFIXES[self._type(block)]}_{self._record.rid}{block.index:x}"

    def _item(self, block: ContentBlock, status: str) -> Json:
        if status == "completed" and block.kind == "call" and not _is_object(block.text):
            status = "incomplete"
        item: Json = {"type": self._type(block), "id": self._item_id(block), "status": status}
        match block.kind:
            case "reasoning":
                item |= {"summary": [], "content": [self._part(block)]}
                if (self._view.seal_reasoning or self._view.omit_reasoning) and block.parts:
                    item["encrypted_content"] = encode_reasoning(block.text)
            case "text":
                item |= {"role": "assistant", "content": [self._part(block)]}
            case "call" if item["type"] == "tool_search_call":
                item |= {"call_id": block.call_id, "execution": "client", "arguments": _query(block.text)}
            case "call":
                item |= {"call_id": block.call_id, "name": block.name} | _payload(item["type"], block.text)
                if namespace := self._view.namespaces.get(block.name):
                    item |= {
                        "namespace": namespace,
                        "name": block.name.removeprefix(flat_name(namespace, "")),
                    }
        return item

    def _part(self, block: ContentBlock) -> Json:
        if block.kind == "reasoning":
            return reasoning_part("" if self._view.omit_reasoning else block.text)
        return text_part(block.text) | {"logprobs": self._logprobs(block.logprobs)}

    def _logprobs(self, positions: list[PositionLogprobs]) -> object:
        if not positions:
            return []
        return logprobs.chat_logprobs(positions, self._view.top_logprobs or 0, self._name)["content"]

    def _usage(self) -> Json:
        usage = self.state.usage([self._sample])
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }

    def _response(self, result: Json) -> Json:
        return response_object(self._record, self._view, self._model, result)


def _payload(kind: str, arguments: str) -> Json:
    return {"input": input_in(arguments)} if kind == "custom_tool_call" else {"arguments": arguments}


def _query(arguments: str) -> object:
    """A tool search's arguments as an object, or as written if they are none that can be stored."""
    try:
        query = json.decode(arguments or "{}", type=dict[str, object])
        msgpack.encode(query)
    except (DecodeError, OverflowError, RecursionError):
        return arguments
    return query


def _is_object(arguments: str) -> bool:
    try:
        json.decode(arguments, type=dict[str, Raw])
    except (DecodeError, RecursionError):
        return False
    return True


def _item_event(kind: str, block: ContentBlock, item: Json) -> Json:
    return {"type": f"response.output_item.{kind}", "output_index": block.index, "item": item}
