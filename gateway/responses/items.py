"""Input items, brought to the one form that is stored, listed and made into a chat.

Output items have that form already, so they go into the next turn as they are.
"""

from typing import Literal

from msgspec import Struct

from tokenbus.gateway.blocks.history import History, unreadable
from tokenbus.gateway.blocks.render import Json
from tokenbus.gateway.blocks.sealed import unseal
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.openai.messages import Message
from tokenbus.gateway.responses.tools import flat_name

ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "function_call_output": "fco"}


class Part(Struct):
    type: str = "input_text"
    text: str | None = None
    refusal: str | None = None

    @property
    def words(self) -> str | None:
        return self.refusal if self.type == "refusal" else self.text if self.type.endswith("text") else None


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
    output: str | list[Part] | Json | None = None

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.role is None and self.id else "message")

    def stored(self, param: str) -> Json:
        """It may still lack an id."""
        common = {"type": self.kind, "id": self.id, "status": "completed"}
        match self.kind, self:
            case "message", Item(role=str(role), content=str() | list()):
                texts = _texts(self.content, f"{param}.content")
                return common | {"role": role, "content": [text_part(text, role) for text in texts]}
            case "reasoning", _:
                text = "\n".join(_texts(self.content, f"{param}.content")) or unseal(self.encrypted_content)
                text = text or "\n".join(_texts(self.summary, f"{param}.summary"))
                return common | {"summary": [], "content": [reasoning_part(text)]}
            case "function_call", Item(call_id=str(call_id), name=str(name), arguments=str(arguments)) if (
                name
            ):
                namespace = {"namespace": self.namespace} if self.namespace else {}
                return common | {"call_id": call_id, "name": name, "arguments": arguments} | namespace
            case "function_call_output", Item(call_id=str(call_id), output=str() | list() as output):
                if isinstance(output, list):
                    output = "\n".join(unreadable(p.type) if p.words is None else p.words for p in output)
                return common | {"call_id": call_id, "output": output}
            case kind, _ if kind in _NEEDS:
                raise invalid(param, f"a `{kind}` item needs {_NEEDS[kind]}")
        raise unsupported(param, f"`{self.kind:.100}` items")


_NEEDS = {
    "message": "`role` and `content`",
    "function_call": "the strings `call_id`, `name` and `arguments`",
    "function_call_output": "`call_id`, and text or parts for its `output`",
}


def text_part(text: str, role: str = "assistant") -> Json:
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}


def reasoning_part(text: str) -> Json:
    return {"type": "reasoning_text", "text": text}


def chat_messages(instructions: str | None, items: list[Json]) -> list[Message]:
    history = History()
    history.system(instructions or "")
    speakers = {"user": history.user, "assistant": history.assistant}
    for item in items:
        match item["type"]:
            case "message":
                for part in item["content"]:
                    speakers.get(item["role"], history.system)(part["text"])
            case "reasoning":
                history.reasoning(item["content"][0]["text"])
            case "function_call":
                history.call(
                    item["call_id"], flat_name(item.get("namespace"), item["name"]), item["arguments"]
                )
            case "function_call_output":
                history.result(item["call_id"], item["output"], "input")
    if not history.messages:
        raise invalid("input", "it has no content")
    return history.messages


def _texts(content: str | list[Part] | None, param: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts = []
    for part in content or []:
        if part.words is None:
            if part.type.endswith("text"):
                raise invalid(param, "a text part needs `text`")
            raise unsupported(param, f"`{part.type:.100}` parts")
        texts.append(part.words)
    return texts
