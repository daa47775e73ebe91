"""Renders a chat with its template, and finds where the current assistant turn begins in the result."""

import inspect
import re
from contextlib import suppress
from itertools import takewhile

import jinja2
from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.formats import FORMATS, ToolFormat
from tokenbus.stages.tokenizer.images import Images
from tokenbus.stages.tokenizer.refusal import Refusal
from tokenbus.stages.tokenizer.rewrites import RESULT_END, RESULT_START, SYSTEM_ROLES, Message, tools_as_text
from tokenbus.stages.tokenizer.template import Template

OUR_ARGUMENTS = {*inspect.signature(render_jinja_template).parameters, "messages"} - {"documents", "kwargs"}
HISTORY_END = "TOKENBUS_HISTORY_END"
MAX_ERROR_LENGTH = 300
BETWEEN_RESULTS = re.compile(rf"{RESULT_END}\s*{RESULT_START}")


class ChatTemplates:
    def __init__(
        self,
        templates: dict[str, str],
        tokens: dict[str, str],
        form: ToolFormat | None,
        images: Images | None,
    ) -> None:
        self.source = "\n".join(templates.values())
        self._tokens = tokens
        self._form = form or FORMATS["hermes"]  # A history may have calls, whatever the model's format.
        for template in templates.values():
            try:
                render_jinja_template([], chat_template=template)  # Compiles it, for every later call.
            except jinja2.TemplateSyntaxError as error:
                raise StartupError(
                    f"The chat template is invalid at line {error.lineno} ({error.message}). Repair the "
                    "model's chat_template.jinja or tokenizer_config.json, or give one with --chat-template."
                ) from None
        default = templates.get("default")
        self._templates = {
            with_tools: Template(source, tokens, self._form, images, with_tools)
            for with_tools, source in [(False, default), (True, templates.get("tool_use", default))]
            if source is not None
        }

    def render(self, chat: ChatPrompt) -> str:
        if chat.tool_choice == "none":  # A model that sees tools would call them.
            chat = replace(chat, tools=[])
        if (template := self._templates.get(bool(chat.tools))) is None:
            message = (
                "This model has no chat template. Use /v1/completions, or serve it with --chat-template."
            )
            raise Refusal(message, "messages")
        if not chat.messages:
            raise Refusal("messages must hold at least one message.", "messages")
        if taken := sorted(chat.template_kwargs.keys() & (OUR_ARGUMENTS | self._tokens.keys())):
            raise Refusal(f"chat_template_kwargs cannot set {', '.join(taken)}.", "chat_template_kwargs")
        try:
            return template.render(chat)
        except Exception as error:  # A template is a program, and may raise anything.
            if chat.tools:  # Templates that walk a tool's schema fail on shapes that they do not expect.
                with suppress(Exception):
                    return self._templates.get(False, template).render(chat, tools_as_text)
            reason = str(error)[:MAX_ERROR_LENGTH]
            raise Refusal(f"The chat template cannot render these messages: {reason}", "messages") from None

    def unwrapped(self, chat: ChatPrompt) -> ChatPrompt:
        """With tool messages for the results that a client has put in the template's tags, as a user's.

        The template then writes the same tags itself, so they are control tokens and the results are text.
        """
        if RESULT_START not in self.source:
            return chat
        messages = chat.messages[:1]
        for message in chat.messages[1:]:
            text = message.get("content") or ""
            wrapped = text.startswith(RESULT_START) and text.endswith(RESULT_END)
            if wrapped and message["role"] == "user" and (calls := self._count_calls(messages[-1])):
                results = BETWEEN_RESULTS.split(text[len(RESULT_START) : -len(RESULT_END)])
                if len(results) == calls:
                    bare = (result.removeprefix("\n").removesuffix("\n") for result in results)
                    messages += [{"role": "tool", "content": result} for result in bare]
                    continue
            messages.append(message)
        return replace(chat, messages=messages)

    def turn_start(self, chat: ChatPrompt, text: str) -> int:
        """Where in `text`, the rendered chat, the messages before the current assistant turn have ended.

        Templates share no syntax, so this renders the chat again with a tag for each of their texts.
        """
        cut = len(chat.messages) - chat.continue_final_message
        history, current = chat.messages[:cut], chat.messages[cut:]
        if current and current[0]["role"] != "assistant":
            return len(text)
        if not history or history[-1]["role"] not in ("user", "tool"):
            # Templates write more after other roles' content: tools, or calls.
            history = [*history, {"role": "user"}]
        tagged = self.render(replace(chat, messages=[*map(_tagged, history), *current]))
        turn = tagged.rpartition(HISTORY_END)[2] if HISTORY_END in tagged else ""
        backwards = zip(reversed(turn), reversed(text), strict=False)
        return len(text) - sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], backwards))

    def _count_calls(self, message: Message) -> int:
        if message["role"] != "assistant":
            return 0
        written = (message.get("content") or "").count(self._form.opener) if self._form.opener else 0
        return len(message.get("tool_calls") or ()) or written


def answer_start(chat: ChatPrompt, text: str) -> int | None:
    """Where in `text` the content of a continued assistant message begins."""
    if not chat.continue_final_message or chat.messages[-1]["role"] != "assistant":
        return None
    content: str = chat.messages[-1].get("content") or ""
    start = text.rfind(content if text.endswith(content) else content.strip())  # Templates may trim it.
    return start if start >= 0 else None


def _tagged(message: Message) -> Message:
    """A system message is kept, since it may hold a switch. So is an assistant's lack of text."""
    kept = message["role"] in SYSTEM_ROLES or (message["role"] == "assistant" and not message.get("content"))
    return message if kept else message | {"content": HISTORY_END}
