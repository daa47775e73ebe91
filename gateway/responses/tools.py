"""A request's tools as chat's functions. One in a namespace is shown to the model as NAMESPACE__NAME."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from tokenbus.gateway.blocks.history import function_tool
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.limits import MAX_TOOLS, Name
from tokenbus.gateway.openai import messages as chat


class Function(Struct):
    type: str
    name: Name = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Function):
    tools: Annotated[list[Function], Meta(max_length=MAX_TOOLS)] = []
    external_web_access: bool | None = None

    @property
    def is_codex_search(self) -> bool:
        """Codex offers this to every model unasked, so a refusal would shut Codex out."""
        return self.type == "web_search" and self.external_web_access is not None


class Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None

    def function(self) -> chat.Function:
        if self.type != "function":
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
    def __init__(self, tools: list[Tool]) -> None:
        self.functions: dict[str, dict[str, Any]] = {}
        self.namespaces: dict[str, str] = {}
        """By the name that the model sees."""
        for index, tool in enumerate(tools):
            if tool.type == "namespace":
                for number, function in enumerate(tool.tools):
                    self._define(function, tool, f"tools[{index}].tools[{number}]")
            elif not tool.is_codex_search:
                self._define(tool, None, f"tools[{index}]")

    def _define(self, tool: Function, namespace: Tool | None, param: str) -> None:
        if tool.type != "function":
            raise unsupported(param, f"tools of the type `{tool.type:.100}`")
        if not tool.name or (namespace is not None and not namespace.name):
            raise invalid(param, "a function and its namespace each need a `name`")
        name, description = tool.name, tool.description
        if namespace is not None:
            name = flat_name(namespace.name, name)
            self.namespaces[name] = namespace.name
            if tool is namespace.tools[0]:
                description = "\n\n".join(filter(None, [namespace.description, description])) or None
        if name in self.functions:
            raise invalid(f"{param}.name", "another tool has that name")
        self.functions[name] = function_tool(name, description, tool.parameters, tool.strict)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name
