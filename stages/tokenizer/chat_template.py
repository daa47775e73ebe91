"""Renders a chat with the model's chat template, and finds where the current assistant turn begins in it.

Some templates would refuse a conversation, or leave part of it out, without the rewrites of `chat_rewrites`.
A template is a program, so what it can show is found by running it at start-up, on small conversations
whose every part carries a sentinel. A template that shows them all gets each request as it came.
"""

import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import jinja2
from msgspec.structs import replace
from transformers.utils.chat_template_utils import render_jinja_template

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.formats import FORMATS, ToolFormat
from tokenbus.stages.tokenizer import chat_rewrites as rewrite
from tokenbus.stages.tokenizer.chat_rewrites import (
    RESULT_END,
    RESULT_START,
    SYSTEM_ROLES,
    Conversation,
    Message,
    tools_as_text,
)
from tokenbus.stages.tokenizer.multimodal import ImageInputs
from tokenbus.stages.tokenizer.validation import Refusal

Rewrite = Callable[[Conversation], None]

OUR_ARGUMENTS = {*inspect.signature(render_jinja_template).parameters, "messages"} - {"documents", "kwargs"}
HISTORY_END = "TOKENBUS_HISTORY_END"
MAX_ERROR_LENGTH = 300
BETWEEN_RESULTS = re.compile(rf"{RESULT_END}\s*{RESULT_START}")
SENTINEL = re.compile(r"probe_\w+")


def _says(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def _calls(*names: str, content: str = "", arguments: str = '{"key": "probe_NAME_value"}') -> Message:
    functions = [{"name": f"probe_{name}", "arguments": arguments.replace("NAME", name)} for name in names]
    calls = [{"id": f"id_{one['name'][-1]}", "type": "function", "function": one} for one in functions]
    return _says("assistant", content, tool_calls=calls)


def _result(name: str) -> Message:
    return _says("tool", f"probe_{name}_result", tool_call_id=f"id_{name}")


def _tool(name: str = "tool", parameter: str = "key", about: str = "A key.") -> dict[str, Any]:
    schema = {"type": "object", "properties": {parameter: {"type": "string", "description": about}}}
    return {"name": name, "description": "A tool.", "parameters": schema | {"required": [parameter]}}


TOOL = _tool()
SYSTEM, LATE = _says("system", "probe_system"), _says("system", "probe_late")
USER, AGAIN = _says("user", "probe_user"), _says("user", "probe_again")
ANSWER, MORE = _says("assistant", "probe_answer"), _says("assistant", "probe_more")
ROUND = [_calls("a"), _result("a")]
PARALLEL_ROUND = [_calls("a", "b"), _result("a"), _result("b")]
SPOKEN_A, SPOKEN_B = _calls("a", content="probe_a_text"), _calls("b", content="probe_b_text")


class Probe(NamedTuple):
    rewrite: Rewrite
    messages: list[Message]
    function: dict[str, Any] = TOOL
    order: tuple[str, ...] = ()
    """Sentinels that must be rendered in this order."""


PROBES = (
    Probe(rewrite.describe_tools, [USER], {"name": "probe_tool"}),
    Probe(rewrite.parameters_in_description, [USER], _tool(parameter="type", about="probe_parameter")),
    Probe(rewrite.tools_as_text, [USER], _tool("probe_tool")),
    Probe(rewrite.empty_tool_list, [USER]),
    Probe(rewrite.one_system_message, [SYSTEM, USER, ANSWER, LATE, AGAIN]),
    Probe(rewrite.one_system_message, [SYSTEM, LATE, USER]),
    Probe(rewrite.one_system_message, [SYSTEM, _says("developer", "probe_late"), USER]),
    Probe(rewrite.system_as_user, [SYSTEM, USER]),
    Probe(rewrite.other_roles_as_user, [_says("other", "probe_other")]),
    Probe(rewrite.short_ids, [USER, _calls("a")]),
    Probe(rewrite.arguments_as_objects, [USER, _calls("a", arguments='{"key": "probe_NAME_value')]),
    Probe(rewrite.calls_as_text, [USER, _calls("a")]),
    Probe(rewrite.one_call_a_message, [USER, _calls("a", "b")]),
    Probe(rewrite.calls_as_text, [USER, _calls("a", "b")]),
    Probe(rewrite.name_results, [USER, *ROUND]),
    Probe(rewrite.results_as_text, [USER, *PARALLEL_ROUND]),
    Probe(rewrite.system_as_user, [SYSTEM, USER, *ROUND]),
    Probe(rewrite.text_before_calls, [USER, SPOKEN_A, _result("a"), SPOKEN_B, _result("b")]),
    Probe(rewrite.text_at_calls, [USER, SPOKEN_A, _result("a")], order=("probe_a_text", "probe_a_result")),
    Probe(rewrite.text_into_reasoning, [USER, SPOKEN_A | {"reasoning": "Hm."}, _result("a")]),
    Probe(rewrite.stray_results_as_text, [USER, ANSWER, _result("a"), MORE]),
    Probe(rewrite.begin_with_user, [ANSWER, USER]),
    Probe(rewrite.begin_with_user, [*ROUND, ANSWER, USER]),
    Probe(rewrite.ensure_user, [SYSTEM]),
    Probe(rewrite.drop_empty_answers, [USER, ANSWER, AGAIN, _says("assistant", ""), MORE]),
    Probe(rewrite.alternate, [USER, AGAIN, ANSWER, MORE]),
    Probe(rewrite.answer_before_user, [USER, *ROUND, AGAIN]),
    Probe(rewrite.reasoning_as_parts, [USER, _calls("a") | {"reasoning": "probe_reasoning"}, _result("a")]),
)
"""In the order in which rewrites apply. A template gets a rewrite if it shows the probe only with that."""
LAST_RESORTS = (rewrite.tools_as_text, rewrite.calls_as_text, rewrite.results_as_text)
"""A template gets these whenever it fails their probes."""


class ChatTemplate:
    """A template and the rewrites that it needs, either with tools or without, since the two may differ."""

    def __init__(
        self,
        source: str,
        tokens: dict[str, str],
        form: ToolFormat,
        images: ImageInputs | None,
        with_tools: bool,
    ) -> None:
        self.source = source
        self._tokens, self._form, self._images, self._with_tools = tokens, form, images, with_tools
        self._rewrites: list[Rewrite] = []
        if not self._joins_arguments():
            self._rewrites.append(rewrite.parse_arguments)
        if self._leaves_out_history():
            return
        for remedy, messages, function, order in PROBES:
            if self._shows(messages, function=function, order=order):
                continue
            if remedy in LAST_RESORTS or self._shows(messages, remedy, function=function, order=order):
                self._rewrites.append(remedy)

    def render(self, chat: ChatPrompt, *first: Rewrite) -> str:
        """Raises whatever the template does."""
        return self._render(chat, [*first, *self._rewrites])

    def _render(self, chat: ChatPrompt, rewrites: list[Rewrite]) -> str:
        conversation = Conversation(chat.messages, chat.tools, self._form, self.source)
        for apply in (rewrite.normalize, rewrite.guard_mentions, *rewrites):
            apply(conversation)
        messages = conversation.messages
        if self._images is not None:
            messages = [self._images.for_template(message, self.source) for message in messages]
        variables: dict[str, Any] = self._tokens | chat.template_kwargs
        texts, _ = render_jinja_template(  # type: ignore[str-unpack]
            [messages],
            tools=conversation.tools,  # type: ignore[arg-type]
            chat_template=self.source,
            continue_final_message=chat.continue_final_message,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            **variables,
        )
        return conversation.restore(str(texts[0]))

    def _leaves_out_history(self) -> bool:
        """Such a template is meant to show one message, and a rewrite would show other text instead."""
        return self._shows([USER]) and not self._shows([USER, ANSWER, AGAIN])

    def _joins_arguments(self) -> bool:
        """Whether the template adds a call's arguments to a string, and so needs them unparsed."""
        messages = [USER, _calls("a")]
        return self._shows(messages) and not self._shows(messages, rewrite.parse_arguments)

    def _shows(
        self,
        messages: list[Message],
        *more: Rewrite,
        function: dict[str, Any] = TOOL,
        order: tuple[str, ...] = (),
    ) -> bool:
        """Whether every sentinel is rendered, given the rewrites so far and `more`."""
        tools = [{"type": "function", "function": function}] if self._with_tools else []
        try:
            text = self._render(ChatPrompt(messages=messages, tools=tools), [*self._rewrites, *more])
        except Exception:  # A template may raise anything.
            return False
        if re.search("""type["']: ["']thinking""", text):  # It printed a list of parts without reading it.
            return False
        if sorted(order, key=text.find) != list(order):
            return False
        return all(sentinel in text for sentinel in SENTINEL.findall(json.dumps([messages, tools])))


class ChatRenderer:
    def __init__(
        self,
        templates: dict[str, str],
        tokens: dict[str, str],
        form: ToolFormat | None,
        images: ImageInputs | None,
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
            with_tools: ChatTemplate(source, tokens, self._form, images, with_tools)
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
        if taken := self.reserved(chat.template_kwargs):
            raise Refusal(f"chat_template_kwargs cannot set {taken}.", "chat_template_kwargs")
        try:
            return template.render(chat)
        except Exception as error:  # A template is a program, and may raise anything.
            if chat.tools:  # Templates that walk a tool's schema fail on shapes that they do not expect.
                with suppress(Exception):
                    return self._templates.get(False, template).render(chat, tools_as_text)
            reason = str(error)[:MAX_ERROR_LENGTH]
            raise Refusal(f"The chat template cannot render these messages: {reason}", "messages") from None

    def reserved(self, variables: dict[str, Any]) -> str:
        """The names of those that only the renderer may set."""
        return ", ".join(sorted(variables.keys() & (OUR_ARGUMENTS | self._tokens.keys())))

    def unwrapped(self, chat: ChatPrompt) -> ChatPrompt:
        """Makes tool messages of results that a client has sent as a user's, in the template's tags.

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
