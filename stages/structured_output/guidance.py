"""llguidance, set up one way for the tokenizer, which validates grammars, and the executor, which runs them.

A grammar that passes `start_matcher` in one therefore starts in the other.
"""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import MAX_GRAMMAR_LENGTH
from tokenbus.stages.model.vocab import Vocab

MAX_ERROR_LENGTH = 500
UNSPELLABLE = "it dictates a character that the model has no token for"
PARTS = ("{", "[", "(", "?", "*", "\\n")
FLAT_CALL = re.compile(r"\((?:\d+|\[\d+:\d+\](?:, \d+)?)\)")
"""Such as `set_bit(3)`, in a parametric rule. Nothing can nest in it, so it is not one of the parts."""
MAX_PARTS = 10_000
STACK_BYTES = MAX_PARTS * 16 * 1024
"""llguidance recurses through brackets and rules at some 7 KB each, and an overflow kills the process."""

_stack_size_lock = threading.Lock()


class GrammarError(Exception):
    """A grammar is invalid, or its matcher cannot go on."""


class _Tokens:
    """A Vocab in the shape that llguidance reads. To a grammar, all but special tokens are text."""

    bos_token_id = None

    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self._vocab = vocab
        self._special = vocab.special_ids | set(card.eos_token_ids)
        self.tokens = vocab.pieces[: card.vocab_size] + [b""] * (card.vocab_size - len(vocab.pieces))
        self.eos_token_id = card.eos_token_ids[0]
        self.special_token_ids = sorted(token for token in self._special if token < card.vocab_size)
        self._byte_ids = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Spells text that a grammar dictates as the model would, but never with a special token."""
        ids: list[int] = []
        for token in self._spell(text):
            if token in self._special or token >= len(self.tokens):
                ids += self._by_bytes(self._vocab.pieces[token])
            else:
                ids.append(token)
        return ids

    def _spell(self, text: bytes) -> list[int]:
        try:
            return self._vocab.encode_fragment(text.decode())
        except ValueError:  # The tokenizer would normalize it, or drop a character.
            return self._by_bytes(text)

    def _by_bytes(self, text: bytes) -> list[int]:
        if not set(text) <= self._byte_ids.keys():
            raise ValueError(UNSPELLABLE)
        return [self._byte_ids[byte] for byte in text]


def grammar_tokenizer(vocab: Vocab, card: ModelCard) -> LLTokenizer:
    """A tokenizer as wide as the logits. Build it early: that holds the GIL for tenths of a second."""
    if not card.eos_token_ids:
        raise GrammarError("the model has no EOS token to end its answer with")
    return LLTokenizer(TokenizerWrapper(_Tokens(vocab, card)), eos_token=list(card.eos_token_ids))


def start_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles `grammar`, without the GIL, on a thread whose stack is deep enough for any that it takes."""
    if len(grammar) > MAX_GRAMMAR_LENGTH or _count_parts(grammar) > MAX_PARTS:
        raise GrammarError(
            f"it has over {MAX_GRAMMAR_LENGTH} characters, or {MAX_PARTS} brackets, lines and repeats"
        )
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(STACK_BYTES)
            try:
                matcher = thread.submit(_compile, tokenizer, grammar)
            finally:
                threading.stack_size(usual)
        return matcher.result()


def _count_parts(grammar: str) -> int:
    return sum(map(FLAT_CALL.sub("", grammar).count, PARTS))


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    check(matcher)
    matcher.compute_bitmask()  # Only this shows that a grammar matches nothing.
    check(matcher)
    return matcher


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        message = matcher.get_error().partition("<non-verbose/>")[0].partition("<backtrace>")[0].strip()
        if UNSPELLABLE in message:  # llguidance wraps what `_Tokens` raised in a panic report.
            message = UNSPELLABLE
        raise GrammarError(message.replace("NoExtensionBias", "no text matches it")[:MAX_ERROR_LENGTH])
