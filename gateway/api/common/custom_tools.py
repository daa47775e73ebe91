"""OpenAI's custom tools, whose input is free text. To the model each is a function of one string, `input`.

This makes that function, and reads the string back out of a call's JSON arguments while they stream.
"""

import json
import re
from typing import Any, Literal

from msgspec import Struct

from tokenbus.gateway.http.json_body import json_text

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_MAX_OPENING = 64
_HIGH_SURROGATE = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_UNFINISHED = rf"(?:{_HIGH_SURROGATE})?(?:\\(?:u[0-9a-fA-F]{{0,3}})?)?\Z"
_SETTLED = re.compile(rf'(?:[^"\\]+|(?!{_UNFINISHED})\\.)*', re.DOTALL)
"""A string's text, up to a quote or to an escape that more text could change. The group is not possessive,
since `re` matches those wrongly before Python 3.11.5."""
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_CLOSING = re.compile(r'"[\s,}]*\Z')
_NEXT_KEY = re.compile(r'"\s*,\s*"\w+"\s*:')


class Grammar(Struct):
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class InputFormat(Grammar):
    """Responses has the grammar's fields here, and chat has them in `grammar`."""

    type: Literal["text", "grammar"] = "text"
    grammar: Grammar | None = None


def custom_function(name: str, description: str | None, form: InputFormat | None) -> dict[str, Any]:
    lines = [description, "Give this tool's whole input, as plain text, in the string parameter `input`."]
    if form is not None and (grammar := form.grammar or form).definition:
        kind = "regular expression" if grammar.syntax == "regex" else "Lark grammar"
        lines.append(f"That text must match this {kind}:\n{grammar.definition}")
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string"}},
        "required": ["input"],
        "additionalProperties": False,
    }
    function = {"name": name, "description": "\n\n".join(filter(None, lines)), "parameters": parameters}
    return {"type": "function", "function": function}


def as_arguments(text: str) -> str:
    return json_text({"input": text})


def input_in(arguments: str) -> str:
    reader = InputReader()
    return reader.read(arguments) + reader.finish()


class InputReader:
    """Gives the same input however the arguments are divided. What it cannot unwrap, it gives as written."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False
        """Whether the string has begun. `_held` is then the part of it that has not been given."""

    def read(self, arguments: str) -> str:
        self._held += arguments
        if not self._inside:
            if (opening := _OPENING.match(self._held, 0, _MAX_OPENING)) is None:
                return ""
            self._inside, self._held = True, self._held[opening.end() :]
        settled = _SETTLED.match(self._held)
        assert settled is not None
        self._held = self._held[settled.end() :]
        return _unescaped(settled[0])

    def finish(self) -> str:
        """The rest of the input, once the call has ended."""
        if not self._inside:
            return _only_string(self._held)
        if not self._held.startswith('"') or _NEXT_KEY.match(self._held):
            return ""  # The call was cut short, or has parameters that the tool lacks.
        return _unescaped(_CLOSING.sub("", self._held))  # Empty, unless the model left a quote unescaped.


def _unescaped(text: str) -> str:
    """A backslash that begins no JSON escape stays as it is."""
    return _ESCAPES.sub(lambda run: _encodable(json.loads(f'"{run[0]}"')), text)


def _only_string(arguments: str) -> str:
    """For a model that gives the input another name, or another place."""
    try:
        value = json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return arguments
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("input")
    return _encodable(value) if isinstance(value, str) else arguments


def _encodable(text: str) -> str:
    """With U+FFFD for each lone surrogate."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
