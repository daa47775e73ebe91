"""/v1/chat/completions. A whole reply's message is what a client gets by adding up the deltas."""

from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.api.common import logprobs
from tokenbus.gateway.api.common.custom_tools import InputReader
from tokenbus.gateway.api.common.options import GenerateBody
from tokenbus.gateway.api.openai.render import ChoiceRenderer, View, view_of
from tokenbus.gateway.dispatch.state import Delta, Mark, ReqState, Sample
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http import sse
from tokenbus.gateway.http.json_body import Json
from tokenbus.schemas.outputs import ToolCallDelta
from tokenbus.schemas.requests import ChatPrompt, GenerateReqInput

_EMPTY_MESSAGE: Json = {"role": "assistant", "content": None, "reasoning": None, "reasoning_content": None}

HAS_OUTPUT = 1
"""The lowest bit: the choice has had reasoning, content or a call."""
_MEMO_BITS = 31


class ChatBody(GenerateBody, kw_only=True):
    logprobs: bool = False
    top_logprobs: limits.TopLogprobs = 0

    @property
    def top(self) -> int | None:
        return self.top_logprobs if self.logprobs else None

    def translate(self, route: str, prompt: ChatPrompt) -> GenerateReqInput:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs `logprobs: true`")
        return self.request(route, [prompt], top_logprobs=self.top, default_max_tokens=None)

    def view(self, prompt: ChatPrompt, custom_tools: frozenset[str]) -> View:
        if custom_tools and self.lifetime != "plain":  # An event's id cannot hold an `InputReader`.
            raise invalid(self.lifetime, "in chat it cannot be combined with custom tools. Use /v1/responses")
        last = prompt.messages[-1]
        echoed = last["content"] if self.echo and last["role"] == "assistant" else ""
        return replace(
            view_of(self, self.top),
            echoed=echoed,
            include_reasoning=self.shows_reasoning,
            custom_tools=custom_tools,
        )


class ChatRenderer(ChoiceRenderer):
    ID_PREFIX = "chatcmpl-"
    WHOLE_OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, view: View, state: ReqState, model: str) -> None:
        super().__init__(view, state, model)
        self._inputs: dict[int, dict[int, InputReader]] = {}
        """For the calls of custom tools, by the index of the choice and then of the call."""

    def ahead(self, delta: Delta) -> list[tuple[bytes, Mark]]:
        """Clients commonly read `reasoning or content`, so each kind of output gets a chunk of its own."""
        reasoning, text = self._texts(delta)
        has_calls = delta.tool_calls or (delta.finish and self._inputs.get(delta.sample.index))
        if not (has_calls or (reasoning and text)):
            return []
        sample, events = delta.sample, []
        sent_reasoning, sent_text = ahead_in(sample.memo)
        if len(reasoning) > sent_reasoning:
            sample.memo = with_ahead(len(reasoning), sent_text)
            events.append(self._early(delta, _with_texts(reasoning[sent_reasoning:], "")))
        if has_calls and len(text) > sent_text:
            sample.memo = with_ahead(max(len(reasoning), sent_reasoning), len(text))
            events.append(self._early(delta, _with_texts("", text[sent_text:])))
        return events

    def event(self, delta: Delta) -> bytes:
        message = self._message(delta)
        if (delta.tool_calls or delta.finish) and (calls := self._calls(delta)):
            message["tool_calls"] = [{"index": i} | call for i, call in calls.items()]
        return sse.event(self._chunk(delta.sample, self._chat_choice(delta, "delta", message)))

    def whole(self, deltas: list[Delta]) -> object:
        choices = []
        for delta in deltas:
            message = _EMPTY_MESSAGE | self._message(delta)
            if delta.tool_calls:
                message["tool_calls"] = list(self._calls(delta).values())
            choices.append(self._chat_choice(delta, "message", message))
        return self._whole(choices) | self._about_chat_prompt(deltas[0].sample)

    def opening(self, first: Sample) -> list[bytes]:
        """Every choice's role, in order, as the SDK needs. These wait for output, so they fake no low
        latency.
        """
        chunks = []
        for sample in self._state.samples:
            choice = {
                "index": sample.index,
                "delta": {"role": "assistant"},
                "logprobs": None,
                "finish_reason": None,
            }
            chunks.append(
                self._chunk(Sample(sample.rid, sample.index, cached_tokens=sample.cached_tokens), choice)
            )
        chunks[0] |= self._about_chat_prompt(first)
        return [sse.event(chunk) for chunk in chunks]

    def _about_chat_prompt(self, sample: Sample) -> Json:
        top = self._view.prompt_logprobs
        return self._about_prompt(sample, self._top_logprobs if top is None and self._view.echo else top)

    def _early(self, delta: Delta, message: Json) -> tuple[bytes, Mark]:
        """A chunk with none of the delta's tokens."""
        now, tokens = delta.sample, delta.offset
        before = Sample(now.rid, now.index, tokens, min(now.reasoning_tokens, tokens))
        before.cached_tokens, before.memo = now.cached_tokens, now.memo
        empty = Delta(before, delta.position, tokens, [], [], [], [], [])
        return sse.event(self._chunk(before, self._chat_choice(empty, "delta", message))), before.mark()

    def _texts(self, delta: Delta) -> tuple[str, str]:
        reasoning = "".join(delta.reasonings) if self._view.include_reasoning else ""
        text = "".join(delta.texts)
        return reasoning, text if delta.offset else self._view.echoed + text

    def _message(self, delta: Delta) -> Json:
        sample, (reasoning, text) = delta.sample, self._texts(delta)
        if sample.memo > HAS_OUTPUT:
            sent_reasoning, sent_text = ahead_in(sample.memo)
            sample.memo = with_ahead(sent_reasoning - len(reasoning), sent_text - len(text))
            reasoning, text = reasoning[sent_reasoning:], text[sent_text:]
        message = _with_texts(reasoning, text)
        if message or delta.tool_calls:
            sample.memo |= HAS_OUTPUT
        elif delta.finish and not sample.memo:
            message["content"] = ""  # Content is null only beside reasoning or calls.
        return message

    def _calls(self, delta: Delta) -> dict[int, Json]:
        """What the delta adds to each call, by the call's index."""
        calls = _function_calls(delta.tool_calls)
        if not self._view.custom_tools:
            return calls
        readers = self._inputs.setdefault(delta.sample.index, {})
        for index, call in calls.items():
            if call["function"].get("name") in self._view.custom_tools:
                call["type"], readers[index] = "custom", InputReader()
            if index in readers:
                call["custom"] = custom = call.pop("function")
                custom["input"] = readers[index].read(custom.pop("arguments"))
        if delta.finish:
            for index, reader in readers.items():
                if rest := reader.finish():
                    calls.setdefault(index, {"custom": {"input": ""}})["custom"]["input"] += rest
        return calls

    def _chat_choice(self, delta: Delta, key: str, message: Json) -> Json:
        choice = self._choice(delta, key, message)
        if self._top_logprobs is not None:
            choice["logprobs"] = logprobs.chat_logprobs(delta.logprobs, self._top_logprobs, self._name)
        return choice


def _with_texts(reasoning: str, text: str) -> Json:
    message = {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
    if text:
        message["content"] = text
    return message


def _function_calls(parts: list[ToolCallDelta]) -> dict[int, Json]:
    """The parts of each call, joined, by the call's index."""
    calls: dict[int, Json] = {}
    arguments: dict[int, list[str]] = {}
    for part in parts:
        if part.name is not None:
            calls[part.index] = {"id": part.id, "type": "function", "function": {"name": part.name}}
        arguments.setdefault(part.index, []).append(part.arguments)
    for index, pieces in arguments.items():
        calls.setdefault(index, {"function": {}})["function"]["arguments"] = "".join(pieces)
    return dict(sorted(calls.items()))


def with_ahead(reasoning: int, content: int) -> int:
    """A value for `Sample.memo`, which the id of an event carries to any gateway.

    A stream is resumed at a row of the log, but one row may give several chunks. So the memo counts the
    characters that were sent ahead of their tokens, and those are left out when the row is read again.
    """
    return (max(content, 0) << _MEMO_BITS | max(reasoning, 0)) << 1 | HAS_OUTPUT


def ahead_in(memo: int) -> tuple[int, int]:
    """Characters of reasoning, and of content."""
    content, reasoning = divmod(memo >> 1, 1 << _MEMO_BITS)
    return reasoning, content
