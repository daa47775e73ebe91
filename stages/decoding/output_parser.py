"""Parses a sample's output a token at a time: into reasoning and answer, then into text, then for stops.

Both output stages run it on the same tokens, so the output processor's finish and the detokenizer's
text always agree. Its state is plain data, which grows only while a call inside thinking is undecided.
"""

from itertools import groupby
from typing import Self

import msgspec

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.params import TextParams
from tokenbus.schemas.reasoning_parser import HIDDEN, Labelled, ReasoningParser
from tokenbus.schemas.thinking import Phase, Role, Rule
from tokenbus.stages.decoding.incremental_detokenizer import IncrementalDetokenizer
from tokenbus.stages.decoding.stop_strings import StopStrings
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.formats.tool_parser import MAX_GAP, ToolParser
from tokenbus.stages.model.vocab import Vocab

_MARKERS = (Role.START, Role.END)


class DecodeConfig:
    """What parsing needs to know about the model. It is shared by all samples, and never in a snapshot."""

    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self.vocab = vocab
        self.rule = Rule(card.markers, vocab.pieces) if card.markers else None
        self.forcible = card.markers.forcible if card.markers else frozenset[int]()
        self.eos_ids = card.eos_token_ids
        self.tools = form = FORMATS[card.tool_format] if card.tool_format else None
        self.has_channels = form is not None and form.thinking.channels
        tags = {tag: vocab.tokenizer.token_to_id(tag) for tag in (form.tags if form else ())}
        self.opener_id = tags.pop(form.opener, None) if form else None
        self.tag_ids = vocab.special_ids.intersection(tags.values())
        """The format's other tags that are special tokens."""
        markers = card.markers
        self._text_ids = {*markers.start, *markers.end} if markers and not markers.channels else set()
        """In a chat these are text, even if special, wherever they do not act as markers."""
        if form and self.opener_id is not None and form.opener in form.begin + form.call:
            self._text_ids.add(self.opener_id)

    def parses(self, text: TextParams) -> bool:
        """Whether the tool parser reads the answer. With channels, even plain text has a header."""
        return self.tools is not None and (text.parse_tools or (self.has_channels and text.split_reasoning))

    def hides(self, special_token: int, text: TextParams) -> bool:
        """The tool opener is never hidden from the tool parser."""
        if text.parse_tools and special_token == self.opener_id:
            return False
        return text.skip_special_tokens and not (text.split_reasoning and special_token in self._text_ids)


class _Trim(msgspec.Struct):
    """Leaves out the line breaks at the start of a streamed text and, if asked, those at its end."""

    at_start: bool
    at_end: bool = False
    held: int = 0
    blank: str = ""
    """White space that the text begins with. It waits, since a marker after it would show it to be layout."""

    def push(self, text: str) -> str:
        if self.at_start:
            text, self.blank = (self.blank + text).lstrip("\r\n"), ""
            if not self.at_end and text.isspace() and len(text) <= MAX_GAP:
                text, self.blank = "", text
            self.at_start = not text
        if not self.at_end:
            return text
        if body := text.rstrip("\n"):
            text, self.held = "\n" * self.held + body, len(text) - len(body)
            return text
        self.held += len(text)
        return ""


class OutputParser(msgspec.Struct, kw_only=True):
    params: TextParams
    stop_ids: frozenset[int]
    eos_ids: tuple[int, ...]
    min_tokens: int
    thinking: ReasoningParser | None
    decoder: IncrementalDetokenizer | None
    stops: StopStrings | None
    calls: ToolParser | None
    """Used only to find where calls and headers are, since stop strings do not apply there."""
    shows_tags: bool
    """A call may have begun, so the tool parser needs the format's special tokens."""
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
    def open(cls, config: DecodeConfig, spec: OutputSpec, *, wants_text: bool) -> Self:
        """Without `wants_text`, the parser decodes only to find stop strings."""
        strings = [string for string in spec.stop.strings if string and not spec.text.calls_only]
        thinking = decoder = trim_reasoning = trim_answer = None
        if spec.thinking is not None and config.rule is not None:
            thinking = ReasoningParser.after_prompt(config.rule, spec)
            if spec.text.drops_layout and thinking.scan.state.phase is not Phase.ANSWER:
                trim_answer = _Trim(at_start=True)
                if config.rule.markers.on_own_lines:
                    trim_reasoning = _Trim(at_start=not spec.text.continues_message, at_end=True)
        if wants_text or strings:
            decoder = IncrementalDetokenizer(
                strip_space=config.vocab.strips_space and not _continues_text(config, spec)
            )
        parses = config.parses(spec.text)
        calls = ToolParser(finds_calls=spec.text.parse_tools, types=spec.text.tool_types)
        return cls(
            params=spec.text,
            stop_ids=frozenset((*spec.stop.token_ids, *spec.stop.eos_token_ids)),
            eos_ids=tuple(spec.stop.eos_token_ids),
            min_tokens=spec.stop.min_tokens,
            thinking=thinking,
            decoder=decoder,
            stops=StopStrings(strings=strings, include=spec.text.include_stop) if strings else None,
            calls=calls if strings and parses else None,
            shows_tags=parses and config.opener_id is None,
            trim_reasoning=trim_reasoning,
            trim_answer=trim_answer,
        )

    def note(self, extras: Extras) -> None:
        """Take what a row says about its tokens, before they are pushed."""
        if extras.close_thinking_at is not None and self.thinking is not None:
            self.thinking.requested_at = min(self.thinking.requested_at, extras.close_thinking_at)

    def is_forced(self, config: DecodeConfig, token: int) -> bool:
        """Whether the thinking budget has forced this token, which is the next to be pushed."""
        forced = self.thinking.forced(config.rule) if self.thinking and config.rule else None
        return forced is not None and forced.token == token

    def push(self, config: DecodeConfig, token: int) -> None:
        if not 0 <= token < len(config.vocab.pieces):
            raise ValueError(f"token id {token} is not in the vocabulary")
        self.pushed += 1
        is_stop = token in self.stop_ids and self._may_stop(config, token)
        shown, tokens = HIDDEN if is_stop and not self.params.include_stop else token, None
        if self.thinking is not None and config.rule is not None:
            tokens = self.thinking.push(config.rule, token, shown, ends_turn=is_stop)
        if self.decoder is not None:
            if tokens is None or not self.params.split_reasoning:
                tokens = ((shown, Role.ANSWER),)
            self._decode(config, self.decoder, tokens)
        if is_stop:
            self.matched = token

    def finish(self, config: DecodeConfig) -> None:
        """No token follows, so everything held back becomes ready."""
        tokens = () if self.thinking is None else self.thinking.finish(cut=self.matched is None)
        if self.decoder is not None:
            if self.params.split_reasoning:
                self._decode(config, self.decoder, tokens)
            self._write(config, self.decoder.flush(config.vocab))
            if (trim := self.trim_answer) is not None and trim.blank:
                self.trim_answer, self.in_reasoning = None, False
                self._write(config, trim.blank)
        if self.stops is not None:
            self.answer += self.stops.release()

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that have become ready since the last call."""
        ready = self.reasoning, self.answer
        self.reasoning = self.answer = ""
        return ready

    def take_decisive(self, config: DecodeConfig) -> dict[int, bytes] | None:
        """The bytes that have mattered to the thinking rule since the last call."""
        if self.thinking is None or not self.thinking.decisive:
            return None
        tokens, self.thinking.decisive = sorted(self.thinking.decisive), set()
        return {token: config.vocab.pieces[token] for token in tokens}

    def _may_stop(self, config: DecodeConfig, token: int) -> bool:
        """An EOS comes before `min_tokens` only when a grammar has left nothing else."""
        if self.pushed <= self.min_tokens and token not in self.eos_ids:
            return False
        forced = self.thinking.forced(config.rule) if self.thinking and config.rule else None
        return forced is None or not forced.is_wording

    def _decode(self, config: DecodeConfig, decoder: IncrementalDetokenizer, tokens: Labelled) -> None:
        vocab = config.vocab
        for token, role in tokens:
            self.decoded += 1
            is_hidden, is_reasoning = token == HIDDEN or role in _MARKERS, role is not Role.ANSWER
            if is_hidden or is_reasoning != self.in_reasoning:
                # No character spans a marker, and what follows one is not the start of the text.
                self._write(config, decoder.flush(vocab))
                self.in_reasoning = is_reasoning
                if role in _MARKERS and self.trim_answer is not None:
                    self.trim_answer.blank = ""
                if is_hidden:
                    decoder.strip_space = False
                    continue
            if token == config.opener_id:
                self.shows_tags = not config.hides(token, self.params)
            if token not in vocab.special_ids or self._shows(config, token):
                self._write(config, decoder.push(vocab, token))

    def _shows(self, config: DecodeConfig, special_token: int) -> bool:
        is_needed = self.shows_tags and not (self.in_reasoning and config.has_channels)
        return (is_needed and special_token in config.tag_ids) or not config.hides(special_token, self.params)

    def _write(self, config: DecodeConfig, text: str) -> None:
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
            armed, calls, form = self.decoded > self.min_tokens, self.calls, config.tools
            if calls is not None and form is not None:
                runs = groupby(text, lambda char: calls.covers(form, char))
                covered = [(inside, "".join(run)) for inside, run in runs]
                if config.has_channels and (text in form.tags or calls.in_header(form)):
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


def _continues_text(config: DecodeConfig, spec: OutputSpec) -> bool:
    """Whether the output goes on from text in the prompt, as a chat reply does not."""
    if spec.text.split_reasoning:
        return spec.text.continues_message
    special = config.vocab.special_ids
    return spec.context_from > 0 or any(
        token not in special or not config.hides(token, spec.text) for token in spec.context
    )
