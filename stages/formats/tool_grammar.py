"""The Lark grammars that hold a model to calls of given functions, in any format."""

from collections.abc import Callable, Sequence

from tokenbus.stages.formats.base import Function, Spell, ToolFormat
from tokenbus.stages.structured_output.json_schema import prepare_arguments
from tokenbus.stages.structured_output.lark_builder import LarkBuilder, quoted
from tokenbus.stages.structured_output.schema import SchemaError

_ANY_ARGUMENTS = {"parameters": {"type": "object"}}
_NO_FORCING = '%llguidance {"no_forcing": true}'
"""Leaves it to the model how to divide dictated text into tokens. llguidance's own division fails on tags:
it spells out a long prefix that two of them share, and it panics on a special one after some raw strings."""


class ToolGrammars:
    def __init__(
        self, form: ToolFormat, token_of: Callable[[str], int | None], special: frozenset[int]
    ) -> None:
        self.form = form
        self._token_of = token_of
        self._special = special

    def spell(self, tag: str) -> str:
        """A tag in Lark. A grammar matches a special token only by its id, and any other token as text."""
        token = self._token_of(tag)
        return f"<[{token}]>" if token in self._special else quoted(tag)

    def only_calls(self, functions: Sequence[Function], parallel: bool, any_order: bool) -> str:
        def spell(tag: str) -> str:
            # The thinking rule knows the opener and the closer only by their tokens.
            token = self._token_of(tag) if tag in (self.form.opener, self.form.closer) else None
            return self.spell(tag) if token is None else f"<[{token}]>"

        return f"start: {self.form.calls(parallel, spell)}\n{self._call_rule(functions, spell, any_order)}"

    def amid_text(self, functions: Sequence[Function], any_order: bool) -> str | None:
        """For a free answer, in which the calls of strict functions fit their schemas."""
        opener = self.form.opener

        def spell(tag: str) -> str:
            return "opening" if tag == opener else self.spell(tag)

        if (answer := self.form.free_answer(spell)) is None:
            return None
        text = "/(?s:.*)/"
        if self.form.alt_opener:
            text += f" & ~({text} {quoted(self.form.alt_opener)} {text})"
        lines = [f"start: {answer}", f"TEXT: {text}"]
        if opener:  # The parser takes the spelling of a special token for that token.
            as_token = "" if self.spell(opener) == quoted(opener) else f" | TEXT {self.spell(opener)}"
            lines += [f"opening: spelled{as_token}", f"spelled[lazy]: TEXT {quoted(opener)}"]
        held = [each if each.get("strict") else {**each, **_ANY_ARGUMENTS} for each in functions]
        return "\n".join([*lines, self._call_rule(held, spell, any_order)])

    def _call_rule(self, functions: Sequence[Function], spell: Spell, any_order: bool) -> str:
        rules, options = LarkBuilder(self.spell, any_order), []
        for function in functions:
            try:
                arguments = self.form.arguments(prepare_arguments(function), rules, spell)
                rules.lark()  # Raises any remaining fault now, so that this function is blamed for it.
            except SchemaError as error:
                raise SchemaError(f"in the function `{function['name']:.100}`, {error}") from None
            options.append(self.form.one_call(function["name"], arguments, spell))
        forcing = _NO_FORCING if self.form.inner_tags else ""
        return f"call: {' | '.join(options)}\n{rules.lark()}{forcing}"
