"""A conversation in Anthropic's form, as a chat prompt."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from tokenbus.gateway.anthropic.tools import Tool, Toolbox, ToolChange, ToolChoice
from tokenbus.gateway.blocks.history import History
from tokenbus.gateway.blocks.sealed import unseal
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.inbound.attachments import DOCUMENT_END, document_start, file_text, unreadable
from tokenbus.gateway.limits import MAX_MESSAGES, MAX_TOOLS
from tokenbus.gateway.openai import messages as chat
from tokenbus.schemas.requests import ChatPrompt

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block. It is not for the model, and would spoil the prefix cache."""
_MODES: dict[str, Literal["auto", "none", "required"]] = {"auto": "auto", "none": "none", "any": "required"}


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
            history.reasoning(block.thinking or unseal(block.signature))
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
