"""llguidance, set up one way for the tokenizer, which validates grammars, and the executor, which runs them.

A grammar that passes `start_matcher` in one therefore starts in the other.
"""

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from tokenbus.schemas.model import ModelCard
from tokenbus.stages.markers import encode_fragment
from tokenbus.stages.vocab import Vocab

MAX_ERROR_LENGTH = 500


class GrammarError(Exception):
    """A grammar is invalid, or its matcher cannot go on."""


class _Tokens:
    """A Vocab in the shape that llguidance reads. Only special tokens are not text to a grammar."""

    bos_token_id = None

    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self._vocab = vocab
        self._special = vocab.special_ids | set(card.eos_token_ids)
        self.tokens = vocab.pieces[: card.vocab_size] + [b""] * (card.vocab_size - len(vocab.pieces))
        self.eos_token_id = card.eos_token_ids[0]
        self.special_token_ids = sorted(token for token in self._special if token < card.vocab_size)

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
            return encode_fragment(self._vocab, text.decode())
        except ValueError:  # The tokenizer would normalise it, or drop a character.
            return self._by_bytes(text)

    def _by_bytes(self, text: bytes) -> list[int]:
        return [self.tokens.index(bytes([byte])) for byte in text]


def grammar_tokenizer(vocab: Vocab, card: ModelCard) -> LLTokenizer:
    """As wide as the logits. Building it holds the GIL for some tenths of a second, so do that early."""
    if not card.eos_token_ids:
        raise GrammarError("the model has no EOS token to end its answer with")
    return LLTokenizer(TokenizerWrapper(_Tokens(vocab, card)), eos_token=list(card.eos_token_ids))


def start_matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compiles `grammar`, without the GIL."""
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    check(matcher)
    matcher.compute_bitmask()  # Only this shows that a grammar matches nothing.
    check(matcher)
    return matcher


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        message = matcher.get_error().partition("<non-verbose/>")[0].strip()
        raise GrammarError(message.replace("NoExtensionBias", "no text matches it")[:MAX_ERROR_LENGTH])
