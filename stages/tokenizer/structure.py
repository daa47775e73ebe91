"""Turns a request's output format and tool choice into one grammar, which is known to compile."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import msgspec
from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import ChatPrompt, OutputFormat, Prompt
from tokenbus.stages.formats import ToolFormat
from tokenbus.stages.formats.rules import JSON_LAYOUT, Rules
from tokenbus.stages.formats.schema import Schema, SchemaError, prepare
from tokenbus.stages.grammar import GrammarError, grammar_tokenizer, start_matcher
from tokenbus.stages.tokenizer.refusal import Refusal
from tokenbus.stages.vocab import Vocab

Grammar = dict[str, Any]
"""One entry of llguidance's list: a `lark_grammar` or a `json_schema`."""

LENIENT = {"lenient": True, "coerce_one_of": True}
NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
MAX_BOUND = 9 * 10**18


class Structures:
    def __init__(self, vocab: Vocab, card: ModelCard, form: ToolFormat | None) -> None:
        self._vocab = vocab
        self._card = card
        self._form = form

    def grammar(self, prompt: Prompt, output: OutputFormat | None) -> str | None:
        """None when the answer is free."""
        answer = None
        if output is not None:
            with _blaming(output.param):
                answer, alone = self._answer(output)
        if not isinstance(prompt, ChatPrompt) or not (functions := _callable_functions(prompt)):
            return None if answer is None else alone
        if self._form is None:
            message = "This model's tool-call format is not known. Serve it with --tool-call-parser."
            raise Refusal(message, "tools")
        with _blaming("tools"):
            if prompt.tool_choice == "auto" and answer is None:
                return self._strict_calls(self._form, functions)
            parallel = prompt.parallel_tool_calls and prompt.tool_name is None
            lark = self._form.grammar([_with_layout(each) for each in functions], parallel, self._spell)
            calls = {"name": "calls", "lark_grammar": lark}
            if answer is None or prompt.tool_choice == "required":
                return self._validated(calls)
            return self._validated(
                {"lark_grammar": "start: @calls | @answer"}, calls, answer | {"name": "answer"}
            )

    def _answer(self, output: OutputFormat) -> tuple[Grammar, str]:
        """The format's entry in a list of grammars, and the grammar of that entry alone."""
        if output.kind != "json_schema":
            answer = _answer_grammar(output)
            return answer, self._validated(answer)
        schema = prepare(msgspec.json.decode(output.source, type=dict[str, Any]), output.strict)
        try:
            answer = _value_grammar(schema, Rules())
            return answer, self._validated(answer)
        except (GrammarError, SchemaError, RecursionError):  # In its own order, a huge schema may yet fit.
            answer = _value_grammar(schema, Rules(any_order=False))
            return answer, self._validated(answer)

    def _strict_calls(self, form: ToolFormat, functions: list[dict[str, Any]]) -> str | None:
        """For a free answer. Only an opener can tell a grammar that a call has begun."""
        if form.opener_optional or not any(function.get("strict") for function in functions):
            return None
        held = [
            each if each.get("strict") else each | {"parameters": {"type": "object"}} for each in functions
        ]
        lark = form.grammar_amid_text([_with_layout(each) for each in held], self._spell_if_special)
        return self._validated({"lark_grammar": lark})

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._vocab, self._card)

    def _validated(self, *grammars: Grammar) -> str:
        grammar = json.dumps({"grammars": grammars}, ensure_ascii=False)
        start_matcher(self._tokenizer, grammar)
        return grammar

    def _spell(self, text: str) -> str:
        token = self._vocab.tokenizer.token_to_id(text)
        return json.dumps(text, ensure_ascii=False) if token is None else f"<[{token}]>"

    def _spell_if_special(self, text: str) -> str:
        is_special = self._vocab.tokenizer.token_to_id(text) in self._vocab.special_ids
        return self._spell(text) if is_special else json.dumps(text, ensure_ascii=False)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (GrammarError, ValueError, RecursionError) as error:
        raise Refusal(f"Invalid {param}: {error}", param) from None


def _value_grammar(schema: Schema, rules: Rules) -> Grammar:
    return {"lark_grammar": f"start: {rules.value(schema)}\n{rules.lark()}"}


def _answer_grammar(output: OutputFormat) -> Grammar:
    match output.kind:
        case "json_object":
            return {"json_schema": {"type": "object", "x-guidance": JSON_LAYOUT}}
        case "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(output.source, use_ascii='d')}/"}
        case "choice":
            if not (choices := msgspec.json.decode(output.source, type=list[str])):
                raise GrammarError("there must be at least one choice")
            quoted = (json.dumps(choice, ensure_ascii=False) for choice in choices)
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(quoted)}"}
        case _:
            return {"lark_grammar": _as_lark(output.source)}


def _as_lark(source: str) -> str:
    if is_lark_syntax(source) or "::=" not in source:
        return source
    try:
        return gbnf_to_lark(source)
    except Exception as error:  # It raises nothing narrower.
        raise GrammarError(str(error)) from None


def _callable_functions(chat: ChatPrompt) -> list[dict[str, Any]]:
    if chat.tool_choice == "none":
        return []
    functions = [tool["function"] for tool in chat.tools]
    if chat.tool_name is not None:
        functions = [function for function in functions if function["name"] == chat.tool_name]
    if chat.tool_choice == "required" and not functions:
        raise Refusal("tool_choice requires a function that is not among the tools.", "tool_choice")
    return functions


def _with_layout(function: dict[str, Any]) -> dict[str, Any]:
    """As at OpenAI, only a strict function is refused for a keyword that cannot be enforced."""
    options = JSON_LAYOUT if function.get("strict") else JSON_LAYOUT | LENIENT
    schema = _narrowed(function.get("parameters") or NO_PARAMETERS)
    return function | {"parameters": schema | {"x-guidance": options}}


def _narrowed(schema: Any) -> Any:
    """With bounds such as int64's drawn in to where llguidance can count. What fits these fits those."""
    if isinstance(schema, list):
        return [_narrowed(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    narrowed: dict[str, Any] = {}
    for key, value in schema.items():
        if key in NAMED_SCHEMAS and isinstance(value, dict):
            narrowed[key] = {name: _narrowed(each) for name, each in value.items()}
        elif key in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
            narrowed[key] = min(value, MAX_BOUND)
        elif key in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
            narrowed[key] = max(value, -MAX_BOUND)
        else:
            narrowed[key] = value if key in ("const", "enum") else _narrowed(value)
    return narrowed
