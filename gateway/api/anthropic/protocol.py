"""The body of /v1/messages: its tools, its conversation as a chat prompt, and its options."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.api.anthropic.render import View
from tokenbus.gateway.api.common import messages as chat
from tokenbus.gateway.api.common import normalize
from tokenbus.gateway.api.common.content_blocks import decode_reasoning
from tokenbus.gateway.api.common.messages import History, function_tool
from tokenbus.gateway.api.common.options import UNSET, TurnBody
from tokenbus.gateway.api.common.options import UNSUPPORTED as CHAT_UNSUPPORTED
from tokenbus.gateway.errors import invalid, missing, unsupported
from tokenbus.gateway.http.json_body import json_source, json_text
from tokenbus.gateway.limits import MAX_MESSAGES, MAX_TOOLS
from tokenbus.gateway.multimodal import DOCUMENT_END, document_start, file_text, unreadable
from tokenbus.schemas.requests import ChatPrompt, GenerateReqInput, OutputFormat

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block. It is not for the model, and would spoil the prefix cache."""
_MODES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}

UNSUPPORTED = CHAT_UNSUPPORTED | dict.fromkeys(
    ("compaction", "container", "fallbacks", "logprobs", "mcp_servers", "resumption", "thread"), UNSET
)


class Tool(Struct):
    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Annotated[str, Meta(min_length=1)] | None = None
    disable_parallel_tool_use: bool | None = None


class ToolChange(Struct):
    type: str
    name: str = ""
    definition: Tool | None = None


class Toolbox:
    """The tools that a model is shown. A conversation can load deferred ones, and add or remove any."""

    def __init__(self, tools: list[Tool]) -> None:
        self._functions: dict[str, dict[str, Any]] = {}
        self._hidden: set[str] = set()
        for index, tool in enumerate(tools):
            if tool.name in self._functions:
                raise invalid(f"tools[{index}].name", "another tool has that name")
            self._define(tool, f"tools[{index}]")

    def shown(self) -> list[dict[str, Any]]:
        return [function for name, function in self._functions.items() if name not in self._hidden]

    def load(self, name: str) -> None:
        self._hidden.discard(name)

    def change(self, change: ToolChange, param: str, *, add: bool) -> None:
        if add and change.definition is not None:
            self._define(msgspec.structs.replace(change.definition, defer_loading=False), param)
        elif change.type != "tool_reference":
            raise unsupported(param, f"the type `{change.type:.100}`")
        elif add:
            self.load(change.name)
        else:
            self._hidden.add(change.name)

    def _define(self, tool: Tool, param: str) -> None:
        if tool.type not in (None, "custom"):
            raise unsupported(param, f"the built-in tool `{tool.type:.100}`")
        if not tool.name or tool.input_schema is None:
            raise invalid(param, "a tool needs a `name` and an `input_schema`")
        examples = [f"Example input: {json_text(one)}" for one in tool.input_examples or []]
        description = "\n".join(filter(None, [tool.description, *examples])) or None
        self._functions[tool.name] = function_tool(tool.name, description, tool.input_schema, tool.strict)
        (self._hidden.add if tool.defer_loading else self._hidden.discard)(tool.name)


class Source(Struct):
    type: str = ""
    data: str | None = None
    url: str | None = None


class Leaf(Struct):
    """A text or an image, which is all that a document can hold."""

    type: str
    text: str | None = None
    source: Source | str | None = None

    def image(self, param: str) -> chat.Part | None:
        match self.type, self.source:
            case "image", Source("base64", data=str(data)):
                return chat.image_part(f"data:;base64,{data}", param)
            case "image", Source("url", url=str(url)):
                return chat.image_part(url, param)
        return None


class DocumentSource(Source):
    content: str | list[Leaf] | None = None


class Part(Leaf):
    """What a tool's result can hold."""

    source: DocumentSource | str | None = None
    title: str | None = None
    context: str | None = None
    content: str | list[Leaf] | dict[str, Any] | None = None
    tool_name: str = ""

    def document(self, param: str) -> list[str | chat.Part] | None:
        """None unless this is a document or a search result that the model can be shown whole."""
        content: str | list[Leaf] | None = None
        match self.type, self.source, self.content:
            case "document", DocumentSource("text", data), _:
                content = data
            case "document", DocumentSource("base64", data), _:
                content = file_text(data)
            case "document", DocumentSource("content") as source, _:
                content = source.content
            case "search_result", _, str() | list() as given:
                content = given
        if content is None:
            return None
        origin = self.source if isinstance(self.source, str) else None
        parts: list[str | chat.Part] = [document_start(title=self.title, source=origin, context=self.context)]
        for leaf in [Leaf("text", content)] if isinstance(content, str) else content:
            if (part := leaf.text if leaf.type == "text" else leaf.image(param)) is None:
                return None
            parts.append(part)
        return [*parts, DOCUMENT_END]


class Block(Part):
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[Part] | dict[str, Any] | None = None  # type: ignore[assignment]
    is_error: bool | None = None
    tool: ToolChange | None = None


class Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]
    clear_at: Literal["never", "next_user_message"] | None = None
    output_config: dict[str, Any] | None = None


class Conversation(Struct):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[Block] = ""
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = field(default_factory=ToolChoice)

    def prompt(self, template_kwargs: dict[str, Any]) -> ChatPrompt:
        history, tools = History(), Toolbox(self.tools)
        for index, block in enumerate(_blocks(self.system)):
            if not (block.text or "").startswith(_BILLING):
                _add(history, tools, "system", block, f"system[{index}]")
        asked = max((index for index, one in enumerate(self.messages) if one.role == "user"), default=-1)
        for index, message in enumerate(self.messages):
            if message.output_config:
                raise unsupported(f"messages[{index}].output_config")
            if message.clear_at != "next_user_message" or index > asked:
                for number, block in enumerate(_blocks(message.content)):
                    _add(history, tools, message.role, block, f"messages[{index}].content[{number}]")
        prefilled = _settle_prefill(messages := history.finish())
        choice = self._choice(tools)
        return chat.Conversation(
            messages,
            tools=tools.shown(),
            tool_choice=choice,
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            continue_final_message=prefilled,
            chat_template_kwargs=template_kwargs,
        ).prompt()

    def _choice(self, tools: Toolbox) -> Literal["auto", "none", "required"] | chat.ToolChoice:
        if self.tool_choice.type != "tool":
            return _MODES[self.tool_choice.type]
        if self.tool_choice.name is None:
            raise invalid("tool_choice", "the type `tool` needs a `name`")
        tools.load(self.tool_choice.name)
        return chat.ToolChoice(chat.Function(self.tool_choice.name))


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content


def _add(history: History, tools: Toolbox, role: str, block: Block, param: str) -> None:
    match role, block:
        case _, Block("text", str(text)):
            {"system": history.system, "user": history.user, "assistant": history.assistant}[role](text)
        case "user", Block("image") if image := block.image(param):
            history.user(image)
        case _, Block("image"):
            raise invalid(param, "`image` blocks are a user's, and need a `base64` or `url` source")
        case "user", Block("document" | "search_result") if document := block.document(param):
            for part in document:
                history.user(part)
        case _, Block("document" | "search_result"):
            problem = "are a user's, and must hold their text. PDFs, URLs and file ids cannot be read"
            raise invalid(param, f"`{block.type}` blocks {problem}")
        case "assistant", Block("thinking"):
            history.reasoning(block.thinking or decode_reasoning(block.signature))
        case "assistant", Block("redacted_thinking"):
            pass  # Only the server that wrote it can read it.
        case "assistant", Block("tool_use", id=str(call_id), name=str(name), input=dict(arguments)) if name:
            history.call(call_id, name, arguments)
        case "user", Block("tool_result", tool_use_id=str(call_id), content=str() | list() | None as content):
            parts = content if isinstance(content, list) else [Part("text", content or "")]
            result = [shown for part in parts for shown in _result_parts(part, tools, param)]
            history.result(call_id, _as_error(result) if block.is_error else result, f"{param}.tool_use_id")
        case "system", Block("tool_addition" | "tool_removal", tool=ToolChange() as change):
            tools.change(change, f"{param}.tool", add=block.type == "tool_addition")
        case _, Block("text" | "thinking" | "tool_use" | "tool_result" | "tool_addition" | "tool_removal"):
            raise invalid(param, f"this `{block.type}` block lacks a field, or is not for the role `{role}`")
        case _:
            raise unsupported(param, f"`{block.type:.100}` blocks")


def _result_parts(part: Part, tools: Toolbox, param: str) -> list[str | chat.Part]:
    if part.type == "tool_reference":
        tools.load(part.tool_name)
        return [f"The tool {part.tool_name} is loaded."]
    if part.type == "text":
        return [part.text or ""]
    return part.document(param) or [part.image(param) or unreadable(part.type)]


def _as_error(result: list[str | chat.Part]) -> list[str | chat.Part]:
    if result and isinstance(result[0], str):
        return [f"Error: {result[0]}", *result[1:]]
    return ["Error: ", *result]


def _settle_prefill(messages: list[chat.Message]) -> bool:
    """Whether the reply goes on from a last message of the assistant. An empty one is removed."""
    if messages and (last := messages[-1]).role == "assistant":
        if last.tool_calls or (last.reasoning and not last.content):
            raise invalid("messages", "a last message of the assistant must have text, and no `tool_use`")
        if last.content:
            return True
        messages.pop()
    if not messages:
        raise invalid("messages", "they have no content")
    return False


class Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None
    task_budget: object = None


class Edit(Struct):
    type: str
    keep: object = None

    @property
    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(Struct):
    edits: list[Edit] = []


class MessagesBody(TurnBody, kw_only=True):
    """Options that Anthropic lacks are taken as in chat."""

    stop_sequences: limits.StopStrings | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format_: Format | None = field(default=None, name="output_format")
    context_management: ContextManagement = field(default_factory=ContextManagement)

    def normalized(self) -> Self:
        """This body, with its options under the names that chat has for them."""
        if self.output_config.task_budget is not None:
            raise unsupported("output_config.task_budget")
        for edit in self.context_management.edits:
            if not edit.changes_nothing:
                raise unsupported("context_management", f"this edit, `{edit.type:.100}`,")
        effort = normalize.agreed(
            {"output_config.effort": self.output_config.effort, "reasoning_effort": self.reasoning_effort}
        )
        stop = normalize.agreed({"stop_sequences": self.stop_sequences, "stop": self.stop or None})
        return replace(self, reasoning_effort=effort[1] if effort else None, stop=stop[1] if stop else [])

    def translate(self, route: str, prompt: ChatPrompt) -> GenerateReqInput:
        if self.max_tokens is None:
            raise missing("max_tokens")
        spellings = {"output_config.format": self.output_config.format, "output_format": self.output_format_}
        output_format = None
        if (given := normalize.agreed(spellings)) is not None:
            param, source = given[0], json_source(given[1].schema, given[0])
            output_format = OutputFormat(kind="json_schema", source=source, param=param)
        return self.turn(route, prompt, output_format, None)

    def view(self) -> View:
        return View(omit_thinking=not self.shows_reasoning, return_token_ids=self.return_token_ids)
