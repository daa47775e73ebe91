"""Input items and tools, brought to the one form that is stored, listed and made into a chat.

Output items have that form already, so they go into the next turn as they are.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenbus.gateway.api.common import messages as chat
from tokenbus.gateway.api.common.content_blocks import decode_reasoning
from tokenbus.gateway.api.common.custom_tools import InputFormat, as_arguments, custom_function
from tokenbus.gateway.api.common.messages import History, function_tool
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.http.json_body import Json, parse, portable
from tokenbus.gateway.limits import MAX_TOOLS, Name
from tokenbus.gateway.multimodal import file_document, unreadable

ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "additional_tools": "at",
}

_NEEDS = {
    "message": "`role` and `content`",
    "function_call": "the strings `call_id`, `name` and `arguments`",
    "function_call_output": "`call_id`, and text or parts for its `output`",
    "custom_tool_call": "the strings `call_id`, `name` and `input`",
    "custom_tool_call_output": "`call_id`, and text or parts for its `output`",
    "tool_search_call": "`call_id` and `arguments`",
    "tool_search_output": "`call_id` and `tools`",
    "additional_tools": "`tools`",
}

TOOL_SEARCH = "tool_search"
"""The type of a tool that has no name, and so its name for the model."""


class Part(Struct):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: chat.Detail = None
    file_data: str | None = None
    filename: str | None = None

    def words(self) -> str | None:
        if self.type == "input_file":
            return file_document(self.file_data, self.filename)
        return self.refusal if self.type == "refusal" else self.text if self.type.endswith("text") else None

    @property
    def image(self) -> Json | None:
        if self.type != "input_image" or self.image_url is None:
            return None
        return {"type": self.type, "image_url": self.image_url, "detail": self.detail or "auto"}


class Item(Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | Json | None = None
    tools: list[Json] | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.role is None and self.id else "message")

    def stored(self, param: str) -> Json:
        """The item in its stored form. It may still lack an id."""
        common = {"type": self.kind, "id": self.id, "status": "completed"}
        namespace = {"namespace": self.namespace} if self.namespace else {}
        match self.kind, self:
            case "message", Item(role=str(role), content=str() | list()):
                parts = [Part(text=self.content)] if isinstance(self.content, str) else self.content or []
                content = [_message_part(part, role, f"{param}.content") for part in parts]
                return common | {"role": role, "content": content}
            case "reasoning", _:
                text = "\n".join(_texts(self.content, f"{param}.content")) or decode_reasoning(
                    self.encrypted_content
                )
                text = text or "\n".join(_texts(self.summary, f"{param}.summary"))
                return common | {"summary": [], "content": [reasoning_part(text)]}
            case "function_call", Item(call_id=str(call_id), name=str(name), arguments=str(arguments)) if (
                name
            ):
                return common | {"call_id": call_id, "name": name, "arguments": arguments} | namespace
            case "custom_tool_call", Item(call_id=str(call_id), name=str(name), input=str(text)) if name:
                return common | {"call_id": call_id, "name": name, "input": text} | namespace
            case "function_call_output" | "custom_tool_call_output", Item(
                call_id=str(call_id), output=str() | list() as output
            ):
                return common | {"call_id": call_id, "output": _tool_output(output)}
            case "tool_search_call", Item(call_id=str(call_id), arguments=str() | dict() as query):
                return common | {
                    "call_id": call_id,
                    "execution": "client",
                    "arguments": portable(query, param),
                }
            case "tool_search_output", Item(call_id=str(call_id), tools=list(tools)):
                return common | {"call_id": call_id, "execution": "client", "tools": portable(tools, param)}
            case "additional_tools", Item(tools=list(tools)):
                return common | {"role": "developer", "tools": portable(tools, param)}
            case kind, _ if kind in _NEEDS:
                raise invalid(param, f"a `{kind}` item needs {_NEEDS[kind]}")
        raise unsupported(param, f"`{self.kind:.100}` items")


def text_part(text: str, role: str = "assistant") -> Json:
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}


def reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def chat_messages(instructions: str | None, items: list[Json]) -> list[chat.Message]:
    history = History()
    history.system(instructions or "")
    for item in items:
        match item["type"]:
            case "message" if item["role"] == "user":
                for part in item["content"]:
                    history.user(_for_chat(part))
            case "message":
                for part in item["content"]:
                    (history.assistant if item["role"] == "assistant" else history.system)(part["text"])
            case "reasoning":
                history.reasoning(
                    item["content"][0]["text"] or decode_reasoning(item.get("encrypted_content"))
                )
            case "function_call" | "custom_tool_call":
                arguments = as_arguments(item["input"]) if "input" in item else item["arguments"]
                history.call(item["call_id"], flat_name(item.get("namespace"), item["name"]), arguments)
            case "tool_search_call":
                history.call(item["call_id"], TOOL_SEARCH, item["arguments"])
            case "tool_search_output":
                loaded = [f"The tool {name} is loaded." for name in names_in(item)] or ["No tool was found."]
                history.result(item["call_id"], [*loaded], "input")
            case "function_call_output" | "custom_tool_call_output":
                output = item["output"]
                parts: list[str | chat.Part] = (
                    [output] if isinstance(output, str) else [*map(_for_chat, output)]
                )
                history.result(item["call_id"], parts, "input")
    if not (messages := history.finish()):
        raise invalid("input", "it has no content")
    return messages


def _for_chat(part: Json) -> str | chat.Part:
    return (
        str(part["text"]) if "text" in part else chat.image_part(part["image_url"], "input", part["detail"])
    )


def _message_part(part: Part, role: str, param: str) -> Json:
    if part.type != "input_image":
        return text_part(_texts([part], param)[0], role)
    if role != "user" or part.image is None:
        raise invalid(param, "`input_image` parts are a user's, and need an `image_url`")
    return part.image


def _tool_output(output: str | list[Part]) -> str | list[Json]:
    if isinstance(output, str):
        return output
    parts = [
        one.image or text_part(unreadable(one.type) if (words := one.words()) is None else words, "tool")
        for one in output
    ]
    return "\n".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def _texts(content: str | list[Part] | None, param: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for part in content or []:
        if (words := part.words()) is None:
            if part.type.endswith("text"):
                raise invalid(param, "a text part needs `text`")
            if part.type == "input_file":
                raise unsupported(param, "`input_file` parts that have no plain text in `file_data`")
            raise unsupported(param, f"`{part.type:.100}` parts")
        texts.append(words)
    return texts


class Function(Struct):
    type: str
    name: Name = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    execution: str | None = None


class Tool(Function):
    tools: Annotated[list[Function], Meta(max_length=MAX_TOOLS)] = []
    external_web_access: bool | None = None

    @property
    def is_codex_search(self) -> bool:
        """Codex offers this to every model unasked, so a refusal would shut Codex out."""
        return self.type == "web_search" and self.external_web_access is not None


class ToolList(Struct):
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)]


class Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None

    def function(self) -> chat.Function:
        if self.type not in ("function", "custom"):
            raise unsupported("tool_choice", f"the type `{self.type:.100}`")
        return chat.Function(flat_name(self.namespace, self.name))


class ToolChoice(Choice):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Choice], Meta(max_length=MAX_TOOLS)] = []

    def for_chat(self) -> chat.ToolChoice:
        if self.type != "allowed_tools":
            return chat.ToolChoice(self.function())
        allowed = [chat.NamedTool(one.function()) for one in self.tools]
        return chat.ToolChoice(allowed_tools=chat.AllowedTools(allowed, self.mode))


class Toolbox:
    """A request's tools as chat's functions. One in a namespace is shown to the model as NAMESPACE__NAME.

    Custom tools and the client's tool search are functions to the model too, but their calls are other items.
    """

    def __init__(self, tools: list[Tool], items: list[dict[str, Any]]) -> None:
        """Input `items` may add tools, or define them anew."""
        self.functions: dict[str, dict[str, Any]] = {}
        """This table and the next two are keyed by the name that the model sees."""
        self.namespaces: dict[str, str] = {}
        self.call_types: dict[str, str] = {}
        """The type of item that a call is, unless that is `function_call`."""
        self._add(tools, "tools")
        for index, item in enumerate(items):
            if "tools" in item:
                self._add(parse(item, ToolList, within=f"input[{index}]").tools, f"input[{index}].tools")

    def _add(self, tools: list[Tool], param: str) -> None:
        taken: set[str] = set()
        for index, tool in enumerate(tools):
            if tool.type == "namespace":
                for number, function in enumerate(tool.tools):
                    self._define(function, tool, taken, f"{param}[{index}].tools[{number}]")
            elif not tool.is_codex_search:
                self._define(tool, None, taken, f"{param}[{index}]")

    def _define(self, tool: Function, namespace: Tool | None, taken: set[str], param: str) -> None:
        searches = (tool.type, tool.execution, namespace) == (TOOL_SEARCH, "client", None)
        if tool.type not in ("function", "custom") and not searches:
            raise unsupported(param, f"tools of the type `{tool.type:.100}`")
        name, description = TOOL_SEARCH if searches else tool.name, tool.description
        if not name or (namespace is not None and not namespace.name):
            raise invalid(param, "a tool and its namespace each need a `name`")
        if namespace is not None:
            name = flat_name(namespace.name, name)
            self.namespaces[name] = namespace.name
            if tool is namespace.tools[0]:
                description = "\n\n".join(filter(None, [namespace.description, description])) or None
        if name in taken:
            raise invalid(f"{param}.name", "another tool has that name")
        taken.add(name)
        self.call_types.pop(name, None)
        if tool.type == "custom":
            self.functions[name] = custom_function(name, description, tool.format)
            self.call_types[name] = "custom_tool_call"
        else:
            self.functions[name] = function_tool(name, description, tool.parameters, tool.strict)
            if searches:
                self.call_types[name] = "tool_search_call"


def names_in(item: dict[str, Any]) -> list[str]:
    """The names that the model sees for an input item's tools."""
    return list(Toolbox([], [item]).functions)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
