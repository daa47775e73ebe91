"""Turns tokens into text one at a time, at constant cost. The text equals the tokenizer's one-shot decode.

Byte-level BPE replaces each invalid sequence with U+FFFD. SentencePiece judges a run of fallback bytes
as a whole: one bad byte turns every byte of the run into U+FFFD. So a valid run waits for its end.
"""

from codecs import utf_8_decode

import msgspec

from tokenbus.stages.model.vocab import Vocab

MAX_RUN = 64
"""Characters. A longer run of valid fallback bytes is sent, and a later bad byte no longer spoils it."""
_REPLACEMENT = "\ufffd"


class IncrementalDetokenizer(msgspec.Struct, kw_only=True):
    strip_space: bool
    """No text has come yet, and the first text loses a leading space."""
    partial: bytes = b""
    """The first bytes of an unfinished character."""
    run: str = ""
    """The whole characters of an unfinished run of fallback bytes."""
    spoiled: bool = False
    """The current run has had a bad byte."""

    def push(self, vocab: Vocab, token: int) -> str:
        piece = vocab.pieces[token]
        if not vocab.byte_ids:
            piece = self.partial + piece
            text, used = utf_8_decode(piece, "replace", False)
            self.partial = piece[used:]
        elif token in vocab.byte_ids:
            text = self._extend_run(piece)
        else:
            text = self._end_run() + piece.decode() if piece else ""
        return self._begin(text) if self.strip_space else text

    def flush(self, vocab: Vocab) -> str:
        """Whatever is held, given that no more bytes can join it."""
        text = self._end_run() if vocab.byte_ids else self.partial.decode(errors="replace")
        self.partial = b""
        return self._begin(text) if self.strip_space else text

    def waiting(self) -> str:
        """The whole characters that are held."""
        return self.run.removeprefix(" ") if self.strip_space else self.run

    def _begin(self, text: str) -> str:
        self.strip_space = not text
        return text.removeprefix(" ")

    def _extend_run(self, byte: bytes) -> str:
        if self.spoiled:
            return _REPLACEMENT
        self.partial += byte
        try:
            character, used = utf_8_decode(self.partial, "strict", False)
        except UnicodeDecodeError:
            text = self._end_run()
            self.spoiled = True
            return text
        self.run, self.partial = self.run + character, self.partial[used:]
        return self._end_run() if len(self.run) > MAX_RUN else ""

    def _end_run(self) -> str:
        text = _REPLACEMENT * len(self.run.encode() + self.partial) if self.partial else self.run
        self.run, self.partial, self.spoiled = "", b"", False
        return text
