"""The tools that a model is shown. A conversation can load deferred ones, and add or remove any."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from tokenbus.gateway.blocks.history import function_tool
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.inbound.body import json_text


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
