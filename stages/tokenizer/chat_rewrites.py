"""Ways to restate a conversation for a chat template that cannot show it as it is.

Each rewrite edits a `Conversation` in place, and loses nothing of it. `chat_template.PROBES` says which
of them a template needs.
"""

import hashlib
import json
import re
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any

import msgspec

from tokenbus.stages.formats import ToolFormat

Message = dict[str, Any]

SYSTEM_ROLES = ("system", "developer")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
RESULT_START, RESULT_END = "<tool_response>", "</tool_response>"
SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")
_GUARD, _ANCHOR = (str(10**20 + secrets.randbelow(10**20)) for _ in range(2))
"""Marks that pass through a template's filters, and that `Conversation.restore` takes out again."""
_TAG = re.compile(r"<.*?>|\[.*?]")


@dataclass
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    form: ToolFormat
    source: str
    """The template's text."""
    preambles: list[str] = field(default_factory=list)
    """The texts that `text_at_calls` has kept from the template."""

    def restore(self, rendered: str) -> str:
        """Puts back into the template's output what rewrites have kept from it."""
        for index, text in enumerate(self.preambles):
            before, *after = rendered.split(f"{_ANCHOR}{index}_")
            if after:
                history, opener, head = before.rpartition(self.form.opener)
                rendered = "".join([history, text, opener, head, *after])
        return rendered.replace(_GUARD, "")


def normalize(chat: Conversation) -> None:
    """From OpenAI's form to the one that templates expect. The caller's messages are left as they were."""
    chat.tools = [tool | {"function": dict(tool["function"])} for tool in chat.tools or ()] or None
    chat.messages = [_normalized(message, chat.source) for message in chat.messages]
    # Most templates tell which call a result answers only by its position.
    ordered: list[Message] = []
    for turn in _turns(chat.messages):
        indexes = {call["id"]: index for index, call in enumerate(_calls(turn[0])) if call.get("id")}
        rest = sorted(turn[1:], key=lambda message: indexes.get(message.get("tool_call_id"), len(indexes)))
        ordered += [turn[0], *rest]
    chat.messages = ordered


def _normalized(message: Message, source: str) -> Message:
    message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
    if message["role"] == "developer" and not _mentions(source, "developer"):
        message["role"] = "system"
    if reasoning := _reasoning(message):
        message |= dict.fromkeys(REASONING_FIELDS, reasoning)
    if calls := message.pop("tool_calls", None):  # Some templates take an empty list for a call.
        message["tool_calls"] = [call | {"function": dict(call["function"])} for call in calls]
    for function in _functions(message):
        function["arguments"] = function.get("arguments") or "{}"
    return message


def guard_mentions(chat: Conversation) -> None:
    """Templates cut an answer at a thinking marker, so markers that are only text are hidden from them."""
    start, end, _ = chat.form.thinking
    for message in chat.messages:
        if message["role"] == "assistant":
            text = message["content"]
            thinking, closed, _ = text.partition(end)
            if text.lstrip().startswith(start):
                length = len(thinking + closed)
            else:  # The prompt may have opened the block. A mention stands after a space or a quote.
                is_mention = start in thinking or thinking.endswith(tuple(" `'\"(*")) or _reasoning(message)
                length = len(thinking + closed) if closed and not is_mention else 0
            message["content"] = text[:length] + _guarded(text[length:], chat.form)


def _guarded(text: str, form: ToolFormat) -> str:
    start, end, channels = form.thinking
    for tag in () if channels else _TAG.findall(start + end):
        text = text.replace(tag, tag[0] + _GUARD + tag[1:])
    return text


# Tools


def empty_tool_list(chat: Conversation) -> None:
    chat.tools = chat.tools or []


def describe_tools(chat: Conversation) -> None:
    """Gives each tool a description and parameters, if only empty ones."""
    for function in (tool["function"] for tool in chat.tools or ()):
        function["description"] = function.get("description") or ""
        function["parameters"] = function.get("parameters") or {"type": "object", "properties": {}}


def parameters_in_description(chat: Conversation) -> None:
    """For a template that takes a parameter named `type`, say, for a keyword, and leaves it out."""
    for function in (tool["function"] for tool in chat.tools or ()):
        properties = (function.get("parameters") or {}).get("properties") or {}
        if hidden := {name: properties[name] for name in SCHEMA_WORDS if name in properties}:
            more = f"Further parameters: {json.dumps(hidden, ensure_ascii=False)}"
            function["description"] = _joined(function.get("description"), more)


def tools_as_text(chat: Conversation) -> None:
    if not chat.tools:
        return
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
    example = chat.form.write([("NAME", {"PARAMETER": "VALUE"})])
    lesson = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if chat.messages[0]["role"] not in SYSTEM_ROLES:
        chat.messages.insert(0, {"role": "system", "content": ""})
    chat.messages[0]["content"] = _joined(chat.messages[0]["content"], lesson)
    chat.tools = None


# Roles


def one_system_message(chat: Conversation) -> None:
    """Joins the leading system messages. A later one stays where it is, as the user's."""
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat.messages))
    if leading:
        text = _joined(*(message["content"] for message in leading))
        chat.messages[: len(leading)] = [leading[0] | {"content": text}]
    for message in chat.messages[1:]:
        if message["role"] in SYSTEM_ROLES:
            message["role"] = "user"


def system_as_user(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] in SYSTEM_ROLES:
            message["role"] = "user"
    _merge_neighbours(chat, "user")


def other_roles_as_user(chat: Conversation) -> None:
    for message in chat.messages:
        role = message["role"]
        known = role != "function" and _mentions(chat.source, role)  # That word is a key of calls too.
        if role not in (*SYSTEM_ROLES, "user", "assistant", "tool") and not known:
            message["role"] = "user"


def begin_with_user(chat: Conversation) -> None:
    """Puts an empty user message before an assistant that speaks first."""
    first = sum(1 for _ in takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat.messages))
    if first == len(chat.messages) or chat.messages[first]["role"] != "user":
        chat.messages.insert(first, {"role": "user", "content": ""})


def ensure_user(chat: Conversation) -> None:
    if all(message["role"] != "user" for message in chat.messages):
        begin_with_user(chat)


def drop_empty_answers(chat: Conversation) -> None:
    *history, last = chat.messages
    chat.messages = [
        *(m for m in history if m["role"] != "assistant" or m["content"] or _calls(m) or _reasoning(m)),
        last,
    ]


def alternate(chat: Conversation) -> None:
    _merge_neighbours(chat, "user")
    _merge_neighbours(chat, "assistant")


def answer_before_user(chat: Conversation) -> None:
    """Ends a turn that stopped at its calls or their results, before the user speaks again."""
    messages: list[Message] = []
    unanswered = False
    for message in chat.messages:
        if message["role"] == "user" and unanswered:
            messages.append({"role": "assistant", "content": "OK."})
        if message["role"] not in SYSTEM_ROLES:
            unanswered = message["role"] == "tool" or bool(_calls(message))
        messages.append(message)
    chat.messages = messages


def _merge_neighbours(chat: Conversation, role: str) -> None:
    merged: list[Message] = []
    for message in chat.messages:
        if merged and merged[-1]["role"] == message["role"] == role and not _calls(merged[-1]):
            before = merged.pop()
            message["content"] = _joined(before["content"], message["content"])
            if reasoning := _joined(_reasoning(before), _reasoning(message)):
                message |= dict.fromkeys(REASONING_FIELDS, reasoning)
        merged.append(message)
    chat.messages = merged


# Calls


def short_ids(chat: Conversation) -> None:
    """Nine letters and digits, the same for a call and its result."""

    def short(name: str) -> str:
        fits = re.fullmatch("[A-Za-z0-9]{9}", name)
        return name if fits else hashlib.sha256(name.encode()).hexdigest()[:9]

    for message in chat.messages:
        for call in _calls(message):
            call["id"] = short(call.get("id") or "")
        if message["role"] == "tool":
            message["tool_call_id"] = short(message.get("tool_call_id", ""))


def parse_arguments(chat: Conversation) -> None:
    for message in chat.messages:
        for function in _functions(message):
            if isinstance(text := function["arguments"], str):
                with suppress(msgspec.DecodeError, RecursionError):  # `max_tokens` may have cut it short.
                    function["arguments"] = msgspec.json.decode(text, type=dict)


def arguments_as_objects(chat: Conversation) -> None:
    """Arguments that are not a JSON object become the one value of an object."""
    parse_arguments(chat)
    for message in chat.messages:
        for function in _functions(message):
            if isinstance(function["arguments"], str):
                function["arguments"] = {"arguments": function["arguments"]}


def one_call_a_message(chat: Conversation) -> None:
    """Each call is followed by its own result."""
    messages: list[Message] = []
    for first, *rest in _turns(chat.messages):
        calls = _calls(first)
        if len(calls) < 2:
            messages.append(first)
        else:
            answered = {message.get("tool_call_id") for message in rest}
            by_id = any(call.get("id") in answered - {None} for call in calls)
            for index, call in enumerate(calls):
                head = {"role": "assistant", "content": ""} if index else first
                messages.append(head | {"tool_calls": [call]})
                has_result = rest and rest[0]["role"] == "tool"
                if has_result and (not by_id or rest[0].get("tool_call_id") == call.get("id")):
                    messages.append(rest.pop(0))
        messages += rest
    chat.messages = messages


def calls_as_text(chat: Conversation) -> None:
    arguments_as_objects(chat)
    for message in chat.messages:
        if calls := [(function["name"], function["arguments"]) for function in _functions(message)]:
            written = _guarded(chat.form.write(calls), chat.form)
            message["content"] = _joined(message["content"], written, by="\n")
            del message["tool_calls"]


def text_before_calls(chat: Conversation) -> None:
    """What the assistant said beside its calls becomes a message of its own."""
    for index, message in reversed(list(enumerate(chat.messages))):
        if _calls(message) and message["content"].strip():
            calls = {"role": "assistant", "content": "", "tool_calls": message.pop("tool_calls")}
            chat.messages.insert(index + 1, calls)


def text_at_calls(chat: Conversation) -> None:
    """For a template that puts the text beside calls after their results, and ends the turn there.

    It gets the calls alone, with an anchor in the first one's name, and `restore` puts the text before that.
    """
    _merge_neighbours(chat, "assistant")
    for message in chat.messages[:-1]:
        if _calls(message) and message["content"]:
            _functions(message)[0]["name"] += f"{_ANCHOR}{len(chat.preambles)}_"
            chat.preambles.append(message["content"].strip())
            message["content"] = ""


def text_into_reasoning(chat: Conversation) -> None:
    """For a template that shows either reasoning or text in a message with calls, but not both."""
    for message in chat.messages:
        if _calls(message) and message["content"] and (reasoning := _reasoning(message)):
            message |= dict.fromkeys(REASONING_FIELDS, _joined(reasoning, message["content"]))
            message["content"] = ""


def reasoning_as_parts(chat: Conversation) -> None:
    for message in chat.messages:
        if message["role"] == "assistant" and (reasoning := _reasoning(message)):
            text = {"type": "text", "text": message["content"]}
            message["content"] = [{"type": "thinking", "thinking": reasoning}, text]


# Results


def name_results(chat: Conversation) -> None:
    for first, *rest in _turns(chat.messages):
        names = {call.get("id"): call["function"]["name"] for call in _calls(first)}
        for message in rest:
            if message["role"] == "tool":
                message.setdefault("name", names.get(message.get("tool_call_id"), "unknown"))


def results_as_text(chat: Conversation) -> None:
    _as_user_text(chat, [message for message in chat.messages if message["role"] == "tool"])


def stray_results_as_text(chat: Conversation) -> None:
    """For results that follow no call, as when a client has cut the history."""
    strays, after_call = [], False
    for message in chat.messages:
        if message["role"] != "tool":
            after_call = bool(_calls(message))
        elif not after_call:
            strays.append(message)
    _as_user_text(chat, strays)


def _as_user_text(chat: Conversation, results: list[Message]) -> None:
    chosen, messages = set(map(id, results)), []
    for is_result, run in groupby(chat.messages, key=lambda message: id(message) in chosen):
        if is_result:
            blocks = [f"{RESULT_START}\n{message['content']}\n{RESULT_END}" for message in run]
            messages.append({"role": "user", "content": "\n".join(blocks)})
        else:
            messages += run
    chat.messages = messages


def _turns(messages: list[Message]) -> list[list[Message]]:
    """Cuts the messages before each of the assistant's."""
    turns: list[list[Message]] = []
    for message in messages:
        if not turns or message["role"] == "assistant":
            turns.append([])
        turns[-1].append(message)
    return turns


def _calls(message: Message) -> list[dict[str, Any]]:
    return list(message.get("tool_calls", ()))


def _functions(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in _calls(message)]


def _reasoning(message: Message) -> str:
    return next((message[name] for name in REASONING_FIELDS if message.get(name)), "")


def _mentions(source: str, role: str) -> bool:
    return f"'{role}'" in source or f'"{role}"' in source


def _joined(*texts: str | None, by: str = "\n\n") -> str:
    return by.join(filter(None, texts))
