"""One chat template, and the rewrites without which it would refuse a conversation or leave part of it out.

A template is a program, so what it can show is found by running it at start-up, on small conversations
whose every part carries a sentinel. A template that shows them all gets each request as it came.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.formats import ToolFormat
from tokenbus.stages.tokenizer import rewrites as r
from tokenbus.stages.tokenizer.images import Images
from tokenbus.stages.tokenizer.rewrites import Conversation, Message

Rewrite = Callable[[Conversation], None]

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


SYSTEM, LATE = _says("system", "probe_system"), _says("system", "probe_late")
USER, AGAIN = _says("user", "probe_user"), _says("user", "probe_again")
ANSWER, MORE = _says("assistant", "probe_answer"), _says("assistant", "probe_more")
ROUND = [_calls("a"), _result("a")]
PARALLEL_ROUND = [_calls("a", "b"), _result("a"), _result("b")]
SPOKEN_A, SPOKEN_B = _calls("a", content="probe_a_text"), _calls("b", content="probe_b_text")


class Probe(NamedTuple):
    rewrite: Rewrite
    messages: list[Message]
    function: dict[str, Any] = _tool()


PROBES = (
    Probe(r.describe_tools, [USER], {"name": "probe_tool"}),
    Probe(r.parameters_in_description, [USER], _tool(parameter="type", about="probe_parameter")),
    Probe(r.tools_as_text, [USER], _tool("probe_tool")),
    Probe(r.empty_tool_list, [USER]),
    Probe(r.one_system_message, [SYSTEM, USER, ANSWER, LATE, AGAIN]),
    Probe(r.one_system_message, [SYSTEM, LATE, USER]),
    Probe(r.one_system_message, [SYSTEM, _says("developer", "probe_late"), USER]),
    Probe(r.system_as_user, [SYSTEM, USER]),
    Probe(r.other_roles_as_user, [_says("other", "probe_other")]),
    Probe(r.short_ids, [USER, _calls("a")]),
    Probe(r.arguments_as_objects, [USER, _calls("a", arguments='{"key": "probe_NAME_value')]),
    Probe(r.calls_as_text, [USER, _calls("a")]),
    Probe(r.one_call_a_message, [USER, _calls("a", "b")]),
    Probe(r.calls_as_text, [USER, _calls("a", "b")]),
    Probe(r.name_results, [USER, *ROUND]),
    Probe(r.results_as_text, [USER, *PARALLEL_ROUND]),
    Probe(r.system_as_user, [SYSTEM, USER, *ROUND]),
    Probe(r.text_before_calls, [USER, SPOKEN_A, _result("a"), SPOKEN_B, _result("b")]),
    Probe(r.text_into_reasoning, [USER, SPOKEN_A | {"reasoning": "Hm."}, _result("a")]),
    Probe(r.stray_results_as_text, [USER, ANSWER, _result("a"), MORE]),
    Probe(r.begin_with_user, [ANSWER, USER]),
    Probe(r.begin_with_user, [*ROUND, ANSWER, USER]),
    Probe(r.ensure_user, [SYSTEM]),
    Probe(r.drop_empty_answers, [USER, ANSWER, AGAIN, _says("assistant", ""), MORE]),
    Probe(r.alternate, [USER, AGAIN, ANSWER, MORE]),
    Probe(r.answer_before_user, [USER, *ROUND, AGAIN]),
    Probe(r.reasoning_as_parts, [USER, _calls("a") | {"reasoning": "probe_reasoning"}, _result("a")]),
)
"""In the order in which rewrites apply. A template gets one if it shows the probe only with it."""
LAST_RESORTS = (r.tools_as_text, r.calls_as_text, r.results_as_text)
"""A template gets these whenever it fails their probes."""


class Template:
    """For requests with tools or for those without, since templates take other paths for the two."""

    def __init__(
        self, source: str, tokens: dict[str, str], form: ToolFormat, images: Images | None, with_tools: bool
    ) -> None:
        self.source = source
        self._tokens, self._form, self._images, self._with_tools = tokens, form, images, with_tools
        self._rewrites: list[Rewrite] = []
        if not self._joins_arguments():
            self._rewrites.append(r.parse_arguments)
        for probe in () if self._leaves_out_history() else PROBES:
            if not self._shows(probe) and (
                probe.rewrite in LAST_RESORTS or self._shows(probe, probe.rewrite)
            ):
                self._rewrites.append(probe.rewrite)

    def render(self, chat: ChatPrompt, *first: Rewrite) -> str:
        """Raises whatever the template does."""
        return self._render(chat, [*first, *self._rewrites])

    def _render(self, chat: ChatPrompt, rewrites: list[Rewrite]) -> str:
        conversation = Conversation(chat.messages, chat.tools, self._form, self.source)
        for rewrite in (r.normalize, *rewrites):
            rewrite(conversation)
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
        return str(texts[0])

    def _leaves_out_history(self) -> bool:
        """Such a template is meant to show one message, and a rewrite would put other text in its place."""
        return self._shows(Probe(r.normalize, [USER])) and not self._shows(
            Probe(r.normalize, [USER, ANSWER, AGAIN])
        )

    def _joins_arguments(self) -> bool:
        """Whether it adds a call's arguments to a string, and so needs them as the client wrote them."""
        probe = Probe(r.parse_arguments, [USER, _calls("a")])
        return self._shows(probe) and not self._shows(probe, r.parse_arguments)

    def _shows(self, probe: Probe, *more: Rewrite) -> bool:
        tools = [{"type": "function", "function": probe.function}] if self._with_tools else []
        try:
            text = self._render(ChatPrompt(messages=probe.messages, tools=tools), [*self._rewrites, *more])
        except Exception:  # A template may raise anything.
            return False
        if re.search("""type["']: ["']thinking""", text):  # It printed a list of parts without reading it.
            return False
        return all(sentinel in text for sentinel in SENTINEL.findall(json.dumps([probe.messages, tools])))
