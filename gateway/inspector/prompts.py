"""A prompt as the page shows it: as it was sent, turn by turn, and cut where it is long."""

from typing import Any

from msgspec import Struct

from tokenbus.schemas.images import named_texts
from tokenbus.schemas.pooling import Input, InputGroup, TextPair
from tokenbus.schemas.records import PromptRecord
from tokenbus.schemas.requests import ChatPrompt, TextPrompt, TokenizedGenerateReqInput, TokenPrompt

MAX_TURNS = 100
MAX_CHARACTERS = 20_000
PREVIEW_CHARACTERS = 120


class Turn(Struct, frozen=True):
    role: str
    text: str
    left_out: int = 0


def turns_of(prompt: object) -> list[Turn]:
    turns = _turns(prompt)
    if len(turns) > MAX_TURNS:
        turns = [("…", f"{len(turns) - MAX_TURNS} earlier messages"), *turns[-MAX_TURNS:]]
    return [Turn(role, text[:MAX_CHARACTERS], max(len(text) - MAX_CHARACTERS, 0)) for role, text in turns]


def preview_of(prompt: object) -> str:
    """The start of what the user said last."""
    turns = _turns(prompt)
    text = next((text for role, text in reversed(turns) if role == "user"), turns[-1][1])
    return text.strip()[:PREVIEW_CHARACTERS]


def size_of(prompts: PromptRecord) -> int:
    """In tokens."""
    return sum(
        len(job.input_ids) if isinstance(job, TokenizedGenerateReqInput) else job.num_tokens
        for job in prompts.jobs
    )


def _turns(prompt: object) -> list[tuple[str, str]]:
    match prompt:
        case ChatPrompt():
            texts = zip(prompt.messages, named_texts(prompt.messages, prompt.images), strict=True)
            return [(message["role"], _with_calls(text, message)) for message, text in texts]
        case TextPrompt():
            return [*_context(prompt), ("text", prompt.text)]
        case TokenPrompt():
            return [*_context(prompt), *_input_turns(prompt.token_ids)]
        case InputGroup():
            return [turn for one in prompt.inputs for turn in _input_turns(one)]
    return [("input", "(not text)")]


def _context(prompt: TextPrompt | TokenPrompt) -> list[tuple[str, str]]:
    earlier = [("earlier turns", " ".join(map(str, prompt.history)))] if prompt.history else []
    return [*earlier, *(("image", one.name) for one in prompt.images)]


def _input_turns(given: Input) -> list[tuple[str, str]]:
    if isinstance(given, TextPair):
        return [("query", given.query), ("document", given.document)]
    return [("text", given) if isinstance(given, str) else ("token ids", " ".join(map(str, given)))]


def _with_calls(text: str, message: dict[str, Any]) -> str:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [f"{function['name']}({function.get('arguments', '')})" for function in functions]
    return "\n".join(filter(None, [text, *calls]))
