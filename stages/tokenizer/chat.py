"""Renders a chat with its template, and finds where the current assistant turn begins in the result."""

import inspect
import json
import re
from itertools import takewhile
from typing import Any

import jinja2
import msgspec
from transformers.utils.chat_template_utils import render_jinja_template

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.formats import ToolFormat
from tokenbus.stages.tokenizer.images import Images
from tokenbus.stages.tokenizer.refusal import Refusal

ChatMessage = dict[str, Any]

OUR_ARGUMENTS = {*inspect.signature(render_jinja_template).parameters, "messages"} - {"documents", "kwargs"}
HISTORY_END = "TOKENBUS_HISTORY_END"
MAX_ERROR_LENGTH = 300


class ChatTemplates:
    def __init__(
        self,
        templates: dict[str, str],
        tokens: dict[str, str],
        form: ToolFormat | None,
        images: Images | None,
    ) -> None:
        self._templates = templates
        self._tokens = tokens
        self._form = form
        self._images = images
        for template in templates.values():
            try:
                render_jinja_template([], chat_template=template)  # Compiles it, for every later call.
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(
                    f"The chat template is invalid at line {error.lineno} ({error.message}). "
                    "Give a valid one with --chat-template."
                ) from None

    def render(self, chat: ChatPrompt) -> str:
        if chat.tool_choice == "none":  # A model that sees tools would call them.
            chat = msgspec.structs.replace(chat, tools=[])
        template = self._template(chat)
        if not chat.messages:
            raise Refusal("messages must hold at least one message.", "messages")
        if taken := sorted(chat.template_kwargs.keys() & (OUR_ARGUMENTS | self._tokens.keys())):
            raise Refusal(f"chat_template_kwargs cannot set {', '.join(taken)}.", "chat_template_kwargs")
        variables = self._tokens | chat.template_kwargs
        try:
            try:
                return self._apply(template, chat, variables, parse_arguments=True)
            except TypeError:  # DeepSeek's templates join a call's arguments to a string.
                return self._apply(template, chat, variables, parse_arguments=False)
        except Exception as error:  # A template is a program, and may raise anything.
            reason = str(error)[:MAX_ERROR_LENGTH]
            raise Refusal(f"The chat template cannot render these messages: {reason}", "messages") from None

    def turn_start(self, chat: ChatPrompt, text: str) -> int:
        """Where in `text`, the rendered chat, the messages before the current assistant turn have ended.

        Templates share no syntax, so this renders the chat again with a tag at that place.
        """
        cut = len(chat.messages) - chat.continue_final_message
        history, current = chat.messages[:cut], chat.messages[cut:]
        if current and current[0].get("role") != "assistant":
            return len(text)
        if history and history[-1].get("role") in ("user", "tool"):
            history = [*history[:-1], history[-1] | {"content": HISTORY_END}]
        else:  # Templates write more after other roles' content: tools, or calls.
            history = [*history, {"role": "user", "content": HISTORY_END}]
        tagged = self.render(msgspec.structs.replace(chat, messages=history + current))
        turn = tagged.partition(HISTORY_END)[2]
        backwards = zip(reversed(turn), reversed(text), strict=False)
        return len(text) - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], backwards))

    def _template(self, chat: ChatPrompt) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if name not in self._templates:
            message = (
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
            )
            raise Refusal(message, "messages")
        return self._templates[name]

    def _apply(
        self, template: str, chat: ChatPrompt, variables: dict[str, Any], parse_arguments: bool
    ) -> str:
        messages = [_normalize(message, template, parse_arguments) for message in chat.messages]
        if self._form is not None and "tool_calls" not in template:
            messages = [_with_calls_as_text(message, self._form) for message in messages]
        if self._form is not None and chat.tools and not re.search(r"\btools\b", template):
            messages = _with_tools_as_text(messages, chat.tools, self._form)
        if self._images is not None:
            messages = [self._images.for_template(message, template) for message in messages]
        texts, _ = render_jinja_template(  # type: ignore[str-unpack]
            [messages],
            tools=list(chat.tools) or None,
            chat_template=template,
            continue_final_message=chat.continue_final_message,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            **variables,
        )
        return str(texts[0])


def _normalize(message: ChatMessage, template: str, parse_arguments: bool) -> ChatMessage:
    """From OpenAI's form to the one that templates expect."""
    message = {"content": ""} | {key: value for key, value in message.items() if value is not None}
    if message.get("role") == "developer" and not re.search("""["']developer["']""", template):
        message["role"] = "system"
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message |= {"reasoning_content": reasoning, "reasoning": reasoning}
    if calls := message.pop("tool_calls", None):  # Some templates take an empty list for a call.
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls] if parse_arguments else calls
    return message


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = msgspec.json.decode(arguments)
        except (msgspec.DecodeError, RecursionError):  # `max_tokens` cut it short, and the chat goes on.
            return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _call_text(form: ToolFormat, name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)
    return call if form.opener_optional else f"{form.opener}\n{call}\n{form.closer}"


def _with_calls_as_text(message: ChatMessage, form: ToolFormat) -> ChatMessage:
    """For templates such as SmolLM3's, which would leave the model's earlier calls out."""
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [_call_text(form, function["name"], function["arguments"]) for function in functions]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _with_tools_as_text(
    messages: list[ChatMessage], tools: list[dict[str, Any]], form: ToolFormat
) -> list[ChatMessage]:
    """For templates that would not show the tools to the model."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = _call_text(form, "NAME", {"PARAMETER": "VALUE"})
    lesson = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    first, *rest = messages
    if first.get("role") == "system":
        return [first | {"content": f"{first['content']}\n\n{lesson}"}, *rest]
    return [{"role": "system", "content": lesson}, *messages]
