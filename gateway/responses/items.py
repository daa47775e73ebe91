"""Input items, brought to the one form that is stored, listed and made into a chat.

Output items have that form already, so they go into the next turn as they are.
"""

from typing import Literal

from msgspec import Struct

from tokenbus.gateway.blocks.history import History
from tokenbus.gateway.blocks.render import Json
from tokenbus.gateway.blocks.sealed import unseal
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.inbound.attachments import file_document, unreadable
from tokenbus.gateway.inbound.body import portable
from tokenbus.gateway.openai import messages as chat
from tokenbus.gateway.openai.custom_tools import as_arguments
from tokenbus.gateway.responses.tools import TOOL_SEARCH, flat_name, names_in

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
        """It may still lack an id."""
        common = {"type": self.kind, "id": self.id, "status": "completed"}
        namespace = {"namespace": self.namespace} if self.namespace else {}
        match self.kind, self:
            case "message", Item(role=str(role), content=str() | list()):
                parts = [Part(text=self.content)] if isinstance(self.content, str) else self.content or []
                content = [_message_part(part, role, f"{param}.content") for part in parts]
                return common | {"role": role, "content": content}
            case "reasoning", _:
                text = "\n".join(_texts(self.content, f"{param}.content")) or unseal(self.encrypted_content)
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
                history.reasoning(item["content"][0]["text"] or unseal(item.get("encrypted_content")))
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
