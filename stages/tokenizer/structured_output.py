"""Turns a request's output format and tool choice into one grammar, which is known to compile."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from llguidance import LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax
from numpy.typing import NDArray

from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import ChatPrompt, OutputFormat, Prompt
from tokenbus.stages.formats import ToolFormat
from tokenbus.stages.formats.tool_grammar import ToolGrammars
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.structured_output.cache import GrammarCache, cache_key
from tokenbus.stages.structured_output.guidance import GrammarError, grammar_tokenizer, start_matcher
from tokenbus.stages.structured_output.json_schema import prepare
from tokenbus.stages.structured_output.lark_builder import JSON_LAYOUT, LarkBuilder
from tokenbus.stages.structured_output.schema import Schema, SchemaError
from tokenbus.stages.tokenizer.validation import Refusal

Grammar = dict[str, Any]
"""One entry of llguidance's list: a `lark_grammar` or a `json_schema`."""

JSON_KINDS = ("json_object", "json_schema")
LINE_BREAKS = r"/\n\n?/?"
"""Models like a blank line after their thinking."""
UNKNOWN_FORMAT = (
    "This model's chat template has a format of tool calls that tokenbus cannot read, so it takes no tools."
)


class Constraint(NamedTuple):
    """The fields of `SamplingParams` that shape an answer."""

    grammar: str | None = None
    call_starts: tuple[int, ...] = ()


class ConstraintBuilder:
    def __init__(self, vocab: Vocab, card: ModelCard, form: ToolFormat | None) -> None:
        self._vocab = vocab
        self._card = card
        self._calls = ToolGrammars(form, vocab.tokenizer.token_to_id, vocab.special_ids) if form else None
        self._cache = GrammarCache[Constraint | Failure]()

    def build(self, prompt: Prompt, output: OutputFormat | None, tenant: str = "") -> Constraint:
        if (key := _key_of(prompt, output, tenant)) is None:
            return self._build(prompt, output)
        if (built := self._cache.get(key)) is None:
            try:
                built = self._build(prompt, output)
            except Refusal as refusal:
                built = refusal.failure
            self._cache.put(
                key, built, len(built.message if isinstance(built, Failure) else built.grammar or "")
            )
        if isinstance(built, Failure):
            raise Refusal(built.message, built.param, built.code)
        return built

    def must_compile(self, prompt: Prompt, output: OutputFormat | None, tenant: str) -> bool:
        key = _key_of(prompt, output, tenant)
        return key is not None and self._cache.get(key) is None

    def _build(self, prompt: Prompt, output: OutputFormat | None) -> Constraint:
        answer, alone = None, None
        if output is not None:
            with _blaming(output.param):
                answer, alone = self._answer(output)
                if header := self._header(prompt):
                    alone = self._validated(_start(f"{header} @answer"), answer | {"name": "answer"})
        if not isinstance(prompt, ChatPrompt) or not (functions := callable_functions(prompt)):
            return Constraint(alone)
        if (calls := self._calls) is None:
            raise Refusal(UNKNOWN_FORMAT, "tools")
        with _blaming("tools"):
            for function in functions:
                calls.form.check_name(function["name"])
            try:
                return self._with_calls(calls, prompt, output, answer, any_order=True)
            except (GrammarError, SchemaError, RecursionError):  # With keys in a fixed order, it may fit.
                return self._with_calls(calls, prompt, output, answer, any_order=False)

    def _with_calls(
        self,
        grammars: ToolGrammars,
        chat: ChatPrompt,
        output: OutputFormat | None,
        answer: Grammar | None,
        any_order: bool,
    ) -> Constraint:
        functions = callable_functions(chat)
        if chat.tool_choice == "auto" and answer is None:
            is_free = not any(function.get("strict") for function in functions)
            lark = None if is_free else grammars.amid_text(functions, any_order)
            return Constraint(lark and self._validated({"lark_grammar": lark}))
        parallel = chat.parallel_tool_calls and chat.tool_name is None
        calls = {"name": "calls", "lark_grammar": grammars.only_calls(functions, parallel, any_order)}
        breaks = "" if grammars.form.thinking.channels else LINE_BREAKS
        if output is None or answer is None or chat.tool_choice == "required":
            return Constraint(self._validated(_start(f"{breaks} @calls"), calls))
        if output.kind not in JSON_KINDS and self._card.markers is None:
            breaks = ""  # They would stay in the answer.
        # Line breaks count as a start of calls. A model whose prose is masked would else write one, and then
        # find a call likeliest.
        answer, header = answer | {"name": "answer"}, self._header(chat)
        starts = self._first_tokens(_start(f"{breaks} @calls"), calls)
        starts &= ~self._first_tokens(_start(f"{header} @answer"), answer)
        return Constraint(
            self._validated(_start(f"{breaks} (@calls | {header} @answer)"), calls, answer),
            tuple(np.flatnonzero(starts).tolist()),
        )

    def _header(self, prompt: Prompt) -> str:
        """In Lark, what the model's format puts before the text of a new message."""
        if self._calls is None or not isinstance(prompt, ChatPrompt) or prompt.continue_final_message:
            return ""
        return self._calls.form.answer_header(self._calls.spell)

    def _answer(self, output: OutputFormat) -> tuple[Grammar, str]:
        """The format's entry in a list of grammars, and the grammar of that entry alone."""
        if output.kind != "json_schema":
            answer = _answer_grammar(output)
            return answer, self._validated(answer)
        schema = prepare(msgspec.json.decode(output.source, type=dict[str, Any]), output.strict)
        try:
            answer = _value_grammar(schema, LarkBuilder())
            return answer, self._validated(answer)
        except (GrammarError, SchemaError, RecursionError):  # With keys in a fixed order, it may fit.
            answer = _value_grammar(schema, LarkBuilder(any_order=False))
            return answer, self._validated(answer)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._vocab, self._card)

    def _validated(self, *grammars: Grammar) -> str:
        grammar = _joined(grammars)
        start_matcher(self._tokenizer, grammar)
        return grammar

    def _first_tokens(self, *grammars: Grammar) -> NDArray[np.uint8]:
        """For each token, 1 if a text can begin with it."""
        mask = start_matcher(self._tokenizer, _joined(grammars)).compute_bitmask()
        return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")


def _key_of(prompt: Prompt, output: OutputFormat | None, tenant: str) -> bytes | None:
    """A hash of all that a constraint is built from. None if there is nothing to build."""
    if not isinstance(prompt, ChatPrompt):
        return None if output is None else cache_key(tenant, output)
    if output is None and not prompt.tools:
        return None
    choice = prompt.tool_choice, prompt.tool_name, prompt.parallel_tool_calls
    return cache_key(tenant, output, prompt.tools, choice, prompt.continue_final_message)


def _joined(grammars: Sequence[Grammar]) -> str:
    return json.dumps({"grammars": grammars}, ensure_ascii=False)


def _start(expression: str) -> Grammar:
    return {"lark_grammar": f"start: {expression}"}


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (GrammarError, ValueError, RecursionError) as error:
        raise Refusal(f"Invalid {param}: {error}", param) from None


def _value_grammar(schema: Schema, rules: LarkBuilder) -> Grammar:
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
    except Exception as error:  # gbnf_to_lark raises nothing narrower.
        raise GrammarError(str(error)) from None


def callable_functions(chat: Prompt) -> list[dict[str, Any]]:
    if not isinstance(chat, ChatPrompt) or chat.tool_choice == "none":
        return []
    functions = [tool["function"] for tool in chat.tools]
    if chat.tool_name is not None:
        functions = [function for function in functions if function["name"] == chat.tool_name]
    if chat.tool_choice == "required" and not functions:
        raise Refusal("tool_choice requires a function that is not among the tools.", "tool_choice")
    return functions
