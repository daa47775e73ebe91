"""Gathers a conversation's blocks into chat messages, in an order that any template renders."""

from typing import Any

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.limits import MAX_NAME_LENGTH
from tokenbus.gateway.openai.messages import Function, Message, Part, ToolCall


class History:
    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._thoughts: list[str] = []
        """Of the last turn. Joining them as they come would take quadratic time."""
        self._called: dict[str, str] = {}

    def system(self, text: str) -> None:
        """Templates drop or refuse a system message after the first, so that joins the turn before it."""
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
        self._called[call_id] = name[:MAX_NAME_LENGTH]  # Every result repeats it.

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
