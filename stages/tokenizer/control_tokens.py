"""Keeps the text of users and tools from becoming control tokens.

Before a chat is rendered, `escape` breaks each control token in such text with a mark that nobody can type.
The mark is all digits, so it passes through a template's filters. The control tokens that are whole after
rendering are the template's own, or the system's or the assistant's. Those get aliases, the marks
are dropped, and the text goes to a tokenizer that knows control tokens only by their aliases.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace
from tokenizers import AddedToken, Encoding, Tokenizer

from tokenbus.schemas.requests import ChatPrompt

MARK, ALIAS = (str(10**20 + secrets.randbelow(10**20)) for _ in range(2))
TRUSTED_ROLES = ("system", "developer", "assistant")
THIRD_PARTY_KWARGS = ("documents", "tools")
"""The endings of the names of template variables that hold untrusted text."""
BRACKETED = re.compile(r"[^\w\s].*[^\W\d_].*[^\w\s]")
FOLDABLE = "A\N{FULLWIDTH LATIN CAPITAL LETTER A}"
HTML_TAG = re.compile(r"</?(?!think)([a-z]+|h\d)>")


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]


def is_control(token: AddedToken, template: str) -> bool:
    """A control token may lack the special flag. Added words, spaces and unused HTML tags are plain text."""
    text = token.content
    plain = not BRACKETED.fullmatch(text) or (HTML_TAG.fullmatch(text) and text not in template)
    return token.special or not plain


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self._control = {id_: token.content for id_, token in added.items() if is_control(token, template)}
        self._aliases = {text: f"<{ALIAS}{id_}>" for id_, text in self._control.items()}
        longer = [text for text in self._aliases if len(text) > 1]  # A mark cannot go inside one letter.
        letters = [f"{re.escape(text)}(?!{MARK})" for text in self._aliases if len(text) == 1]
        self._pattern = re.compile("|".join([_any_of(longer) or "(?!)", *letters]))
        # An added token that is matched after normalizing may have other spellings, such as capitals.
        normalizer = tokenizer.normalizer
        self._folds = (
            normalizer is not None
            and FOLDABLE not in normalizer.normalize_str(FOLDABLE)
            and any(added[id_].normalized for id_ in self._control)
        )

        self.plain_tokenizer = Tokenizer(tokenizer.model)  # The two share the model's memory.
        self.plain_tokenizer.normalizer = tokenizer.normalizer
        self.plain_tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        names = {id_: self._aliases.get(token.content, token.content) for id_, token in added.items()}
        self.plain_tokenizer.add_tokens([_renamed(added[id_], name) for id_, name in names.items()])
        self._true_ids = {self.plain_tokenizer.token_to_id(name): id_ for id_, name in names.items()}

    def escape(self, chat: ChatPrompt) -> ChatPrompt:
        return replace(
            chat,
            messages=[one if one["role"] in TRUSTED_ROLES else self._escape(one) for one in chat.messages],
            tools=self._escape(chat.tools),
            template_kwargs={
                name: self._escape(value) if name.endswith(THIRD_PARTY_KWARGS) else value
                for name, value in chat.template_kwargs.items()
            },
        )

    def needs_aliases(self, text: str) -> bool:
        """Whether the model's own tokenizer could make a control token that a rendered chat does not have."""
        return MARK in text or self._folds

    def aliased(self, text: str) -> str:
        """A rendered chat, as `plain_tokenizer` takes it."""
        return self._pattern.sub(lambda match: self._aliases[match[0]], text).replace(MARK, "")

    def restore(self, encoding: Encoding, text: str) -> Tokens:
        """The model's own ids for `plain_tokenizer`'s encoding of the aliased `text`."""
        tokens = Tokens([], [])
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            ids = [self._true_ids.get(id_, id_)]
            if id_ not in self._true_ids and (name := self._control.get(id_)) and name in text[start:end]:
                # The control token is in the base vocabulary too, where plain text can reach it.
                ids = [piece.id for letter in name for piece in self.plain_tokenizer.model.tokenize(letter)]
            tokens.ids.extend(ids)
            tokens.offsets.extend([(start, end)] * len(ids))
        return tokens

    def _escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if not isinstance(value, str):
            return value
        while (found := self._pattern.subn(lambda match: match[0][0] + MARK + match[0][1:], value))[1]:
            value = found[0]  # One token may begin inside another.
        return value


def _renamed(token: AddedToken, name: str) -> AddedToken:
    flags = ("single_word", "lstrip", "rstrip", "normalized")
    return AddedToken(name, **{flag: getattr(token, flag) for flag in flags})


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of the texts. It branches by letter, since there may be thousands."""
    texts = sorted(texts)
    branches = [
        re.escape(letter) + _any_of(text[1:] for text in group)
        for letter, group in groupby(filter(None, texts), key=lambda text: text[0])
    ]
    if not branches:
        return ""
    return f"(?:{'|'.join(branches)})" + ("?" if "" in texts else "")
