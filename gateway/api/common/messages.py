"""A conversation as clients write it, brought to the one form that the tokenizer takes."""

from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenbus.gateway.api.common.custom_tools import InputFormat, as_arguments, custom_function
from tokenbus.gateway.errors import invalid, missing, unsupported
from tokenbus.gateway.http.json_body import json_text, parse, portable
from tokenbus.gateway.limits import MAX_MESSAGES, MAX_NAME_LENGTH, MAX_TOOLS
from tokenbus.gateway.multimodal import file_document, unreadable
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.requests import ChatPrompt

Detail = Literal["auto", "low", "high", "original"] | None


class ImageUrl(Struct):
    url: str
    detail: Detail = None


class File(Struct):
    file_data: str | None = None
    filename: str | None = None


class Thought(Struct):
    """An entry of `reasoning_details` (OpenRouter), `thinking_blocks` (LiteLLM) or `thinking` (Mistral)."""

    text: str | None = None
    thinking: str | None = None
    summary: str | None = None


class Part(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    file: File | None = None
    thinking: str | list[Thought] | None = None

    @property
    def thought(self) -> str | None:
        """None unless this part is reasoning."""
        if self.type not in ("thinking", "reasoning", "redacted_thinking"):
            return None
        return _joined(self.thinking) if isinstance(self.thinking, list) else self.thinking or self.text or ""


class ImagePart(Part):
    """An image from another dialect's body, with the field that it came from."""

    param: str = ""


def image_part(url: str, param: str, detail: Detail = None) -> Part:
    return ImagePart("image_url", image_url=ImageUrl(url, detail), param=param)


class Function(Struct):
    name: Annotated[str, Meta(min_length=1)]
    arguments: str | dict[str, Any] | None = None


class Custom(Struct):
    """A custom tool, or a call of one."""

    name: Annotated[str, Meta(min_length=1)]
    description: str | None = None
    format: InputFormat | None = None
    input: str = ""


class NamedTool(Struct):
    function: Function | None = None
    custom: Custom | None = None

    def as_function(self, param: str) -> Function:
        if self.function is not None:
            return self.function
        if self.custom is None:
            raise missing(f"{param}.function")
        return Function(self.custom.name, as_arguments(self.custom.input))


class ToolCall(NamedTool):
    id: str | None = None


class AllowedTools(Struct):
    tools: Annotated[list[NamedTool], Meta(max_length=MAX_TOOLS)]
    mode: Literal["auto", "required"] = "auto"


class ToolChoice(NamedTool):
    allowed_tools: AllowedTools | None = None


class Message(Struct):
    role: Annotated[str, Meta(min_length=1)]
    content: str | list[Part | str] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Thought] | None = None
    thinking_blocks: list[Thought] | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Conversation(Struct):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[dict[str, Any]], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False

    def custom_tools(self) -> frozenset[str]:
        """The names of the custom tools, once `prompt` has checked them."""
        return frozenset(tool["custom"]["name"] for tool in self.tools if tool.get("type") == "custom")

    def prompt(self) -> ChatPrompt:
        # Other dialects build a conversation from their blocks, so its types have not been checked.
        if len(self.messages) > MAX_MESSAGES:
            raise invalid("messages", f"with each tool's result counted, there may be {MAX_MESSAGES:,}")
        if len(self.tools) > MAX_TOOLS:
            raise invalid("tools", f"a request may have {MAX_TOOLS:,} functions")
        if self.add_special_tokens:
            raise invalid("add_special_tokens", "in chat, the template adds them")
        if self.continue_final_message and self.add_generation_prompt:
            raise invalid("continue_final_message", "it cannot be combined with `add_generation_prompt`")
        tools = [_as_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)]
        names = [tool["function"]["name"] for tool in tools]
        choice, named = self.tool_choice, None
        if isinstance(choice, ToolChoice):
            if choice.function or choice.custom:
                named = choice.as_function("tool_choice").name
                choice, chosen = "required", {named}
            elif (allowed := choice.allowed_tools) is not None:
                choice = allowed.mode
                chosen = {tool.as_function("tool_choice.allowed_tools.tools").name for tool in allowed.tools}
                tools = [tool for tool, name in zip(tools, names, strict=True) if name in chosen]
            else:
                raise invalid(
                    "tool_choice", "expected an object with `function`, `custom` or `allowed_tools`"
                )
            if not chosen.issubset(names):
                raise invalid("tool_choice", "it names a function that is not in `tools`")
        if choice == "required" and not tools:
            raise invalid("tool_choice", "it requires a call, but there are no `tools`")
        images: list[ImageFile] = []
        return ChatPrompt(
            messages=[_message(one, f"messages[{index}]", images) for index, one in enumerate(self.messages)],
            images=images,
            tools=portable(tools, "tools"),
            tool_choice=choice,
            tool_name=named,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=not self.continue_final_message and self.add_generation_prompt is not False,
            continue_final_message=self.continue_final_message,
            template_kwargs=portable(self.chat_template_kwargs, "chat_template_kwargs"),
        )


def _as_function(tool: dict[str, Any], param: str) -> dict[str, Any]:
    if tool.get("type") == "custom":
        if (custom := parse(tool, NamedTool, within=param).custom) is None:
            raise missing(f"{param}.custom")
        return custom_function(custom.name, custom.description, custom.format)
    if tool.get("type") not in (None, "function"):
        raise unsupported(f"{param}.type", "tools other than functions and custom tools")
    match tool.get("function"):
        case {"name": str(name), **rest} if name:
            if not isinstance(rest.get("parameters"), dict | None):
                raise invalid(f"{param}.function.parameters", "expected a JSON schema object")
            return tool
    raise invalid(f"{param}.function", "expected an object with a `name`")


def _message(message: Message, param: str, images: list[ImageFile]) -> dict[str, Any]:
    """The message in the tokenizer's form. Its images are added to `images`."""
    reasoning = _reasoning(message)
    optional = {
        "name": message.name,
        "reasoning": reasoning,
        "reasoning_content": reasoning,
        "tool_calls": [
            _call(call, f"{param}.tool_calls[{i}]") for i, call in enumerate(message.tool_calls or [])
        ],
        "tool_call_id": message.tool_call_id,
    }
    required = {"role": message.role, "content": _content(message, f"{param}.content", images)}
    return required | {key: value for key, value in optional.items() if value}


def _reasoning(message: Message) -> str:
    """Clients often send the same reasoning in several forms, so the first that has any counts."""
    parts = message.content if message.role == "assistant" and isinstance(message.content, list) else []
    return (
        message.reasoning
        or message.reasoning_content
        or "\n".join(filter(None, map(_thought_in, parts)))
        or _joined(message.thinking_blocks or [], "\n")
        or _joined(message.reasoning_details or [])
    )


def _thought_in(part: Part | str) -> str | None:
    return None if isinstance(part, str) else part.thought


def _joined(thoughts: list[Thought], separator: str = "") -> str:
    """The thoughts' text or, if they have none, their summaries."""
    texts = [text for one in thoughts if (text := one.text or one.thinking)]
    return separator.join(texts or [one.summary for one in thoughts if one.summary])


def _call(call: ToolCall, param: str) -> dict[str, Any]:
    called = call.as_function(param)
    function = {"name": called.name, "arguments": json_text(called.arguments or {})}
    return {"id": call.id or "", "type": "function", "function": function}


def _content(message: Message, param: str, images: list[ImageFile]) -> str | list[dict[str, str]]:
    if not isinstance(message.content, list):
        return message.content or message.refusal or ""
    content = [part for part in message.content if message.role != "assistant" or _thought_in(part) is None]
    parts: list[dict[str, str]] = []
    for are_images, run in groupby(content, lambda part: getattr(part, "type", "") == "image_url"):
        if are_images:
            files = [_image(part, message.role, param) for part in run]
            images += files
            parts += [{"type": "image"} for _ in files]
        else:
            parts.append(
                {"type": "text", "text": "\n".join(_part_text(part, message.role, param) for part in run)}
            )
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _image(part: Part | str, role: str, param: str) -> ImageFile:
    param = part.param if isinstance(part, ImagePart) else param
    if role not in ("user", "tool"):
        raise invalid(param, "only a user's or a tool's message may have images")
    match part:
        case Part(image_url=str(url)):
            return ImageFile(param=param, url=url)
        case Part(image_url=ImageUrl(url, detail)):
            return ImageFile(param=param, url=url, low_detail=detail == "low")
    raise invalid(param, "an image part needs `image_url`")


def _part_text(part: Part | str, role: str, param: str) -> str:
    match part:
        case (
            str(text) | Part("text" | "input_text" | "output_text", str(text)) | Part("refusal", _, str(text))
        ):
            return text
        case Part("text"):
            raise invalid(param, "a text part needs `text`")
        case Part(thought=str(text)):  # Mistral's system prompts have an example of thinking.
            return text
        case Part("file", file=File(data, name)) if document := file_document(data, name):
            return document
        case Part(kind) if role == "tool":
            return unreadable(kind)
    raise unsupported(param, "parts other than text, `image_url` and files with text in `file_data`")


class History:
    """Gathers another dialect's content blocks into chat messages, in an order that any template renders."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._thoughts: list[str] = []
        """The last turn's reasoning, in pieces. Joining them as they come would take quadratic time."""
        self._called: dict[str, str] = {}

    def system(self, text: str) -> None:
        """Templates drop or refuse a system message after the first, so a later one joins the turn before
        it.
        """
        last = self._messages[-1].role if self._messages else "system"
        if text:
            self._write("user" if last == "assistant" else last, text)

    def user(self, part: str | Part) -> None:
        self._write("user", part)

    def assistant(self, text: str) -> None:
        self._write("assistant", text)

    def reasoning(self, text: str) -> None:
        if text:
            self._turn("assistant")
            self._thoughts.append(text)

    def call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        turn = self._turn("assistant")
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(ToolCall(Function(name, arguments), id=call_id))
        self._called[call_id] = name[:MAX_NAME_LENGTH]  # Every result repeats the name.

    def result(self, call_id: str, parts: list[str | Part], param: str) -> None:
        if call_id not in self._called:
            raise invalid(param, f"no tool call before it has the id `{call_id:.100}`")
        self._end_turn()
        self._messages.append(Message("tool", parts, name=self._called[call_id], tool_call_id=call_id))

    def finish(self) -> list[Message]:
        self._end_turn()
        return self._messages

    def _end_turn(self) -> None:
        if self._thoughts:
            self._messages[-1].reasoning, self._thoughts = "\n".join(self._thoughts), []

    def _write(self, role: str, part: str | Part) -> None:
        parts = self._turn(role).content
        assert isinstance(parts, list)
        if part:
            parts.append(part)

    def _turn(self, role: str) -> Message:
        if not self._messages or self._messages[-1].role != role:
            self._end_turn()
            self._messages.append(Message(role, []))
        return self._messages[-1]


def function_tool(
    name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool | None
) -> dict[str, Any]:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: one for key, one in function.items() if one is not None}}
