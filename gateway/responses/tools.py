"""A request's tools as chat's functions. One in a namespace is shown to the model as NAMESPACE__NAME.

Custom tools and the client's tool search are functions to the model too, but their calls are other items.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenbus.gateway.blocks.history import function_tool
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.inbound.body import parse
from tokenbus.gateway.limits import MAX_TOOLS, Name
from tokenbus.gateway.openai import messages as chat
from tokenbus.gateway.openai.custom_tools import InputFormat, custom_function

TOOL_SEARCH = "tool_search"
"""The type of a tool that has no name, and so its name for the model."""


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
    def __init__(self, tools: list[Tool], items: list[dict[str, Any]]) -> None:
        """Input `items` may add tools, or define them anew."""
        self.functions: dict[str, dict[str, Any]] = {}
        """By the name that the model sees, as the next two are."""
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
