"""A model's tokenizer, and the true bytes of each of its tokens.

Joining the pieces of any ids gives the bytes of their text, so nothing downstream has to ask the
tokenizer to decode, and a token that holds half a character keeps its half.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tokenizers import Tokenizer
from tokenizers.decoders import Decoder

from tokenbus.infra.errors import StartupError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Vocab:
    tokenizer: Tokenizer
    pieces: list[bytes]
    """By id, as in the middle of a text. Empty for the ids that only pad the model's logits."""
    special_ids: frozenset[int]
    byte_ids: frozenset[int]
    """SentencePiece's fallback tokens, such as <0x0A>."""
    strips_space: bool
    """Whether a decoded text loses its first space, as SentencePiece's does."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls.from_tokenizer(_read_tokenizer(folder), _logits_width(folder))

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, size: int = 0) -> Self:
        # A tokenizer.json may carry the padding and truncation that it was trained with.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = tokenizer.get_added_tokens_decoder()
        count = max(tokenizer.get_vocab().values()) + 1
        tokens = [tokenizer.id_to_token(token_id) or "" for token_id in range(count)]
        byte_values: dict[int, int] = {}
        decoder = tokenizer.decoder
        if _decode(decoder, "Ġ") == " ":
            pieces = _byte_level_pieces(tokens)
            for token_id, token in added.items():
                pieces[token_id] = token.content.encode()
        else:
            pieces = [_mid_text(decoder, token).encode() if token else b"" for token in tokens]
            if _decode(decoder, "<0x41>") == "A":
                matches = enumerate(map(_BYTE_TOKEN.fullmatch, tokens))
                byte_values = {token_id: int(match[1], 16) for token_id, match in matches if match}
            for token_id, value in byte_values.items():
                pieces[token_id] = bytes([value])
        return cls(
            tokenizer=tokenizer,
            pieces=pieces + [b""] * (size - count),
            special_ids=frozenset(token_id for token_id, token in added.items() if token.special),
            byte_ids=frozenset(byte_values),
            strips_space=_mid_text(decoder, "▁a") == " " + _decode(decoder, "▁a"),
        )


def _decode(decoder: Decoder | None, *tokens: str) -> str:
    return " ".join(tokens) if decoder is None else str(decoder.decode(list(tokens)))


def _mid_text(decoder: Decoder | None, token: str) -> str:
    """A token's text after another token, where decoders leave its space alone."""
    return _decode(decoder, "a", token)[1:]


def _byte_level_pieces(tokens: list[str]) -> list[bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 and up, in order."""
    unprintable = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    to_latin1 = {0x100 + rank: byte for rank, byte in enumerate(unprintable)}
    pieces = []
    for token in tokens:
        try:
            pieces.append(token.translate(to_latin1).encode("latin-1"))
        except UnicodeEncodeError:
            pieces.append(token.encode())
    return pieces


def _read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    try:
        if path.exists():
            return Tokenizer.from_file(str(path))
        from transformers import AutoTokenizer  # slow to import, and needed only to convert

        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)  # or it would ask
        converted: Tokenizer = loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises nothing narrower
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"Cannot load the tokenizer in {folder} ({reason}). Give the model a valid tokenizer.json."
        ) from error
    if converted.get_vocab_size() <= len(converted.get_added_tokens_decoder()):
        # Without any vocabulary file, transformers makes a tokenizer of special tokens alone.
        raise StartupError(f"There is no tokenizer in {folder}. Give the model a tokenizer.json.")
    return converted


def _logits_width(folder: Path) -> int:
    path = folder / "config.json"
    config = json.loads(path.read_bytes()) if path.exists() else {}
    return int(config.get("vocab_size") or config.get("text_config", {}).get("vocab_size", 0))
