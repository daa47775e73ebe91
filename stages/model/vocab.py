"""A model's tokenizer, and the true bytes of each of its tokens.

Joining the pieces of any ids gives the bytes of their text, so nothing downstream has to ask the
tokenizer to decode, and a token that holds half a character keeps its half.

`Vocab.load` has every token that AutoTokenizer has, without the cost of importing transformers. A tokenizer
class may also split text otherwise than tokenizer.json says, so prompts are encoded by `prompt_tokenizer`.
"""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer
from tokenizers.decoders import Decoder

from tokenbus.infra.errors import StartupError
from tokenbus.stages.model.files import (
    first_line,
    for_transformers,
    named_tokens,
    read_json,
    read_text,
    tokenizer_config,
    unreadable,
)

logger = logging.getLogger(__name__)

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Vocab:
    tokenizer: Tokenizer
    pieces: list[bytes]
    """Each token's bytes, as in the middle of a text. Empty for the ids that only pad the model's logits."""
    special_ids: frozenset[int]
    byte_ids: frozenset[int]
    """SentencePiece's fallback tokens, such as <0x0A>."""
    strips_space: bool
    """Whether a decoded text loses its first space, as SentencePiece's does."""
    base: "Vocab | None" = None
    """The vocabulary of tokenizer.json alone. None unless the folder's other files add tokens."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        size = _logits_width(folder)
        tokenizer = _read_tokenizer(folder)
        base = cls.from_tokenizer(tokenizer, size)
        if not _add_listed_tokens(tokenizer, folder, size):
            return base
        return replace(cls.from_tokenizer(tokenizer, size), base=base)

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, size: int = 0) -> Self:
        # A tokenizer.json may carry the padding and truncation that it was trained with.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = tokenizer.get_added_tokens_decoder()
        count = max(tokenizer.get_vocab().values(), default=-1) + 1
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

    def encode_fragment(self, text: str) -> list[int]:
        """The ids of `text` amid other text, so without the space that SentencePiece puts before a prompt."""
        wanted = text.encode()
        for lead in ("", "\n"):
            ids: list[int] = self.tokenizer.encode(lead + text, add_special_tokens=False).ids
            first, size = len(ids), 0
            while first and size < len(wanted):
                first -= 1
                size += len(self.pieces[ids[first]])
            if b"".join(self.pieces[token] for token in ids[first:]) == wanted:
                return ids[first:]
        raise ValueError(f"the model's tokenizer cannot spell {text!r}")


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


def prompt_tokenizer(folder: Path, vocab: Vocab) -> tuple[Tokenizer, dict[str, str]]:
    """What AutoTokenizer encodes with, and the named tokens that it gives a chat template."""
    own, named = vocab.tokenizer, named_tokens(folder)
    try:
        loaded = _auto_tokenizer(folder)
        theirs: Tokenizer = loaded.backend_tokenizer
        theirs.no_padding()
        theirs.no_truncation()
        # Some models name a class that was made for another kind of vocabulary, and that loses their spaces.
        if _round_trip(theirs, own) != _round_trip(own, own):
            raise ValueError(f"{type(loaded).__name__} does not fit the vocabulary")
    except Exception as error:  # such as that it needs the repository's code, which never runs here
        logger.info("Encoding with tokenizer.json as it is: %s", first_line(error))
        return own, named
    special = {key: text for key, text in loaded.special_tokens_map.items() if isinstance(text, str)}
    return theirs, named | special


def _round_trip(encoder: Tokenizer, decoder: Tokenizer) -> str:
    return str(decoder.decode(encoder.encode("a b", add_special_tokens=False).ids)).strip()


def _auto_tokenizer(folder: Path) -> Any:
    import transformers  # slow to import

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    with for_transformers(folder) as path:
        # Without an explicit False, transformers would ask on the terminal.
        return transformers.AutoTokenizer.from_pretrained(path, trust_remote_code=False)


def _read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    if os.path.lexists(path):
        text = read_text(path)
        try:
            return Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise unreadable(path, error) from None
    for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"):
        read_json(folder / name)  # transformers would not say which is damaged.
    try:
        converted: Tokenizer = _auto_tokenizer(folder).backend_tokenizer
    except Exception as error:
        reason = " ".join(str(error).split())  # Its first line may only introduce a list.
        raise StartupError(
            f"Cannot load the tokenizer in {folder} ({reason}). Give the model a valid tokenizer.json."
        ) from error
    if converted.get_vocab_size() <= len(converted.get_added_tokens_decoder()):
        # Without any vocabulary file, transformers makes a tokenizer of special tokens alone.
        raise StartupError(f"There is no tokenizer in {folder}. Give the model a tokenizer.json.")
    return converted


def _add_listed_tokens(tokenizer: Tokenizer, folder: Path, size: int) -> bool:
    """Adds the tokens that the folder's other files list, in transformers' order. Says if there were any."""
    config = tokenizer_config(folder)
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    extra = extra.values() if isinstance(extra, dict) else extra
    special = [
        *named_tokens(folder).values(),
        *(one if isinstance(one, str) else one["content"] for one in extra),
    ]
    known = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in config:
        entries = {int(token_id): entry for token_id, entry in config["added_tokens_decoder"].items()}
    else:
        legacy = read_json(folder / "added_tokens.json")
        entries = {token_id: {"content": text} for text, token_id in legacy.items() if text not in known}

    listed: dict[str, AddedToken] = {}
    for _, entry in sorted(entries.items()):
        text, flags = entry["content"], {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
        if text not in known or entry.get("special", False) != known[text].special:
            listed[text] = AddedToken(text, **flags | ({"special": True} if text in special else {}))
    for text in special:
        if text not in known:
            listed.setdefault(text, AddedToken(text, special=True))

    room = size - tokenizer.get_vocab_size() if size else len(listed)
    new = [text for text in listed if tokenizer.token_to_id(text) is None]
    for text in new[max(room, 0) :]:  # The model has no logits for these.
        del listed[text]
    tokenizer.add_tokens(list(listed.values()))
    return bool(listed)


def _logits_width(folder: Path) -> int:
    config = read_json(folder / "config.json")
    return int(config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size", 0))
