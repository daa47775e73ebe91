"""What reading tokens needs to know about the model. Shared by all samples, and never in a snapshot."""

from itertools import groupby
from typing import Self

import msgspec

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.params import TextParams
from tokenbus.schemas.reasoning_parser import HIDDEN, ReasoningParser, Sorted
from tokenbus.schemas.thinking import Phase, Role, Rule
from tokenbus.stages.decoding.incremental_detokenizer import Decoder
from tokenbus.stages.decoding.stop_strings import StopStrings
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.formats.tool_parser import ToolParser
from tokenbus.stages.model.vocab import Vocab


class Lexicon:
    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self.vocab = vocab
        self.rule = Rule(card.markers, vocab.pieces) if card.markers else None
        self.eos_ids = card.eos_token_ids
        self.tools = form = FORMATS[card.tool_format] if card.tool_format else None
        self.has_channels = form is not None and form.thinking.channels
        tags = {tag: vocab.tokenizer.token_to_id(tag) for tag in (form.tags if form else ())}
        self.opener_id = tags.pop(form.opener, None) if form else None
        self.tag_ids = vocab.special_ids.intersection(tags.values())
        """The format's other tags that are special tokens."""

    def parses(self, text: TextParams) -> bool:
        """Whether the format's parser reads the answer. With channels, even plain text has a header."""
        return self.tools is not None and (text.parse_tools or (self.has_channels and text.split_reasoning))

    def hides(self, special_token: int, text: TextParams) -> bool:
        """The tool opener is never hidden from the parser."""
        return text.skip_special_tokens and not (text.parse_tools and special_token == self.opener_id)


_MARKERS = (Role.START, Role.END)


class _Trim(msgspec.Struct):
    """Leaves out the line breaks at the start of a streamed text and, if asked, those at its end."""

    at_start: bool
    at_end: bool = False
    held: int = 0

    def push(self, text: str) -> str:
        if self.at_start:
            text = text.lstrip("\r\n")
            self.at_start = not text
        if not self.at_end:
            return text
        if body := text.rstrip("\n"):
            text, self.held = "\n" * self.held + body, len(text) - len(body)
            return text
        self.held += len(text)
        return ""


class Reader(msgspec.Struct, kw_only=True):
    params: TextParams
    stop_ids: frozenset[int]
    eos_ids: tuple[int, ...]
    min_tokens: int
    split: ReasoningParser | None
    decoder: Decoder | None
    stops: StopStrings | None
    calls: ToolParser | None
    """It only finds where calls and headers are, since stop strings do not apply there."""
    shows_tags: bool
    """A call may have begun, so the parser needs the format's special tokens."""
    trim_reasoning: _Trim | None = None
    trim_answer: _Trim | None = None
    pushed: int = 0
    decoded: int = 0
    in_reasoning: bool = False
    matched: int | str | None = None
    """The stop id or stop string that has ended the output."""
    reasoning: str = ""
    answer: str = ""
    """Text that is ready, until `take` is called."""

    @classmethod
    def open(cls, lexicon: Lexicon, spec: OutputSpec, *, wants_text: bool) -> Self:
        """Without `wants_text`, it decodes only to find stop strings."""
        strings = [string for string in spec.stop.strings if string and not spec.text.calls_only]
        split = decoder = trim_reasoning = trim_answer = None
        if spec.thinking is not None and lexicon.rule is not None:
            split = ReasoningParser.after_prompt(lexicon.rule, spec)
            if spec.text.drops_layout and split.scan.state.phase is not Phase.ANSWER:
                trim_answer = _Trim(at_start=True)
                if lexicon.rule.markers.on_own_lines:
                    trim_reasoning = _Trim(at_start=not spec.text.continues_message, at_end=True)
        if wants_text or strings:
            decoder = Decoder(strip_space=lexicon.vocab.strips_space and not _continues_text(lexicon, spec))
        parses = lexicon.parses(spec.text)
        calls = ToolParser(finds_calls=spec.text.parse_tools, types=spec.text.tool_types)
        return cls(
            params=spec.text,
            stop_ids=frozenset((*spec.stop.token_ids, *spec.stop.eos_token_ids)),
            eos_ids=tuple(spec.stop.eos_token_ids),
            min_tokens=spec.stop.min_tokens,
            split=split,
            decoder=decoder,
            stops=StopStrings(strings=strings, include=spec.text.include_stop) if strings else None,
            calls=calls if strings and parses else None,
            shows_tags=parses and lexicon.opener_id is None,
            trim_reasoning=trim_reasoning,
            trim_answer=trim_answer,
        )

    def note(self, extras: Extras) -> None:
        """Take what a row says about its tokens, before they are pushed."""
        if extras.close_thinking_at is not None and self.split is not None:
            self.split.requested_at = min(self.split.requested_at, extras.close_thinking_at)

    def push(self, lexicon: Lexicon, token: int) -> None:
        if not 0 <= token < len(lexicon.vocab.pieces):
            raise ValueError(f"token id {token} is not in the vocabulary")
        self.pushed += 1
        is_stop = token in self.stop_ids and self._may_stop(lexicon, token)
        shown, tokens = HIDDEN if is_stop and not self.params.include_stop else token, None
        if self.split is not None and lexicon.rule is not None:
            tokens = self.split.push(lexicon.rule, token, shown, ends_turn=is_stop)
        if self.decoder is not None:
            if tokens is None or not self.params.split_reasoning:
                tokens = ((shown, Role.ANSWER),)
            self._decode(lexicon, self.decoder, tokens)
        if is_stop:
            self.matched = token

    def finish(self, lexicon: Lexicon) -> None:
        """No token follows, so everything held back becomes ready."""
        tokens = () if self.split is None else self.split.finish(cut=self.matched is None)
        if self.decoder is not None:
            if self.params.split_reasoning:
                self._decode(lexicon, self.decoder, tokens)
            self._write(lexicon, self.decoder.flush(lexicon.vocab))
        if self.stops is not None:
            self.answer += self.stops.release()

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that have become ready since the last call."""
        ready = self.reasoning, self.answer
        self.reasoning = self.answer = ""
        return ready

    def take_decisive(self, lexicon: Lexicon) -> dict[int, bytes] | None:
        """The bytes that have mattered to the thinking rule since the last call."""
        if self.split is None or not self.split.decisive:
            return None
        tokens, self.split.decisive = sorted(self.split.decisive), set()
        return {token: lexicon.vocab.pieces[token] for token in tokens}

    def _may_stop(self, lexicon: Lexicon, token: int) -> bool:
        """An EOS comes before `min_tokens` only when a grammar has left nothing else."""
        if self.pushed <= self.min_tokens and token not in self.eos_ids:
            return False
        forced = self.split.forced(lexicon.rule) if self.split and lexicon.rule else None
        return forced is None or not forced.is_wording

    def _decode(self, lexicon: Lexicon, decoder: Decoder, tokens: Sorted) -> None:
        vocab = lexicon.vocab
        for token, role in tokens:
            self.decoded += 1
            is_hidden, is_reasoning = token == HIDDEN or role in _MARKERS, role is not Role.ANSWER
            if is_hidden or is_reasoning != self.in_reasoning:
                # No character spans a marker, and what follows one is not the start of the text.
                self._write(lexicon, decoder.flush(vocab))
                self.in_reasoning = is_reasoning
                if is_hidden:
                    decoder.strip_space = False
                    continue
            if token == lexicon.opener_id:
                self.shows_tags = self.params.parse_tools
            if token not in vocab.special_ids or self._shows(lexicon, token):
                self._write(lexicon, decoder.push(vocab, token))

    def _shows(self, lexicon: Lexicon, special_token: int) -> bool:
        is_needed = self.shows_tags and not (self.in_reasoning and lexicon.has_channels)
        return (is_needed and special_token in lexicon.tag_ids) or not lexicon.hides(
            special_token, self.params
        )

    def _write(self, lexicon: Lexicon, text: str) -> None:
        stops = self.stops
        if stops is not None and stops.matched is not None:
            return
        if (trim := self.trim_reasoning if self.in_reasoning else self.trim_answer) is not None:
            text = trim.push(text)
        if self.in_reasoning:
            self.reasoning += text
        elif stops is None:
            self.answer += text
        else:
            assert self.decoder is not None
            armed, calls, form = self.decoded > self.min_tokens, self.calls, lexicon.tools
            if calls is not None and form is not None:
                runs = groupby(text, lambda char: calls.covers(form, char))
                covered = [(inside, "".join(run)) for inside, run in runs]
                if lexicon.has_channels and (text in form.tags or calls.in_header(form)):
                    self.answer += stops.release() + text
                    return
                for inside, run in covered:
                    if stops.matched is None:
                        self.answer += stops.push(run, "", armed=armed and not inside)
                text, armed = "", armed and not calls.inside(form)
            if stops.matched is None:
                self.answer += stops.push(text, self.decoder.waiting(), armed=armed)
            if self.matched is None:
                self.matched = stops.matched


def _continues_text(lexicon: Lexicon, spec: OutputSpec) -> bool:
    """Whether the output goes on from text in the prompt, as a chat reply does not."""
    if spec.text.split_reasoning:
        return spec.text.continues_message
    special = lexicon.vocab.special_ids
    return spec.context_from > 0 or any(
        token not in special or not lexicon.hides(token, spec.text) for token in spec.context
    )
