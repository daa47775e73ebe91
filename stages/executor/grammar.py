"""Token masks that hold a sample's answer to its grammar, and leave its thinking free.

A mask is a function of the prompt and the output alone, so it is the same after a resume and under
speculation. `schemas.thinking` says which tokens are the answer.
"""

import copy
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.thinking import Marker, ThinkingScan
from tokenbus.stages.grammar import check, grammar_tokenizer, start_matcher
from tokenbus.stages.vocab import Vocab

Mask = NDArray[np.uint32]
"""Token t is allowed when bit t % 32 of word t // 32 is set."""


class Grammars:
    """Compiles jobs' grammars off the engine's thread. Construct it before the weights load."""

    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self._card = card
        self._pieces = vocab.pieces
        self._workers = ThreadPoolExecutor(2, thread_name_prefix="grammar")
        self._tokenizer = self._workers.submit(grammar_tokenizer, vocab, card)

    def compile(self, job: TokenizedGenerateReqInput) -> Future["Constraint"]:
        """The future raises GrammarError if the grammar does not compile."""
        return self._workers.submit(self._compile, job)

    def _compile(self, job: TokenizedGenerateReqInput) -> "Constraint":
        assert job.sampling.grammar is not None
        matcher = start_matcher(self._tokenizer.result(), job.sampling.grammar)
        if job.thinking is None or (markers := self._card.markers) is None:
            return Constraint(self._card, matcher)
        first = job.thinking.scan_from
        scan = ThinkingScan.after_prompt(markers, job.input_ids[first:], first)
        params = job.thinking
        may_open = (
            not scan.is_open
            and not params.switched_off
            and params.budget > 0
            and len(job.input_ids) + len(markers.start) < params.close_at
            and not self._ends_past_thinking(markers, job.input_ids[first:])
        )
        may_call = matcher.deep_copy().try_consume_tokens(list(markers.tool)) == len(markers.tool)
        return Constraint(self._card, matcher, _Thinking(markers, scan, 0 if may_open else None, may_call))

    def _ends_past_thinking(self, markers: Markers, prompt: list[int]) -> bool:
        """A chat template turns thinking off by ending in a closed block."""
        for end in range(len(prompt), 0, -1):
            if tuple(prompt[max(end - len(markers.end), 0) : end]) == markers.end:
                return True
            if not self._pieces[prompt[end - 1]].isspace():
                break
        return False


@dataclass(slots=True)
class _Thinking:
    markers: Markers
    scan: ThinkingScan
    opening: int | None
    """While the output so far could be the start marker or the answer: its length."""
    may_call: bool
    """Whether the answer may begin with the tool opener, which can then end the block too."""

    def copy(self) -> Self:
        return type(self)(self.markers, copy.copy(self.scan), self.opening, self.may_call)

    def answer_tokens(self, token: int) -> Sequence[int]:
        """Takes the next token, and returns those that are now known to be the answer's."""
        was_open, opening = self.scan.is_open, self.opening
        marker = self.scan.advance(self.markers, token)
        self.opening = None
        if was_open and marker is Marker.TOOL:
            return self.markers.tool
        if opening is None:
            return () if was_open else (token,)
        if self.scan.is_open:
            return ()
        if token == self.markers.start[opening] and opening + 1 < len(self.markers.start):
            self.opening = opening + 1
            return ()
        return (*self.markers.start[:opening], token)

    def would_complete(self, marker: Marker, token: int) -> bool:
        return copy.copy(self.scan).advance(self.markers, token) is marker


@dataclass(slots=True)
class Constraint:
    """One sample's place in its grammar."""

    _card: ModelCard
    _matcher: LLMatcher
    _thinking: _Thinking | None = None
    _seen: int = 0
    _ended: bool = False

    def copy(self) -> Self:
        thinking = self._thinking and self._thinking.copy()
        return type(self)(self._card, self._matcher.deep_copy(), thinking, self._seen, self._ended)

    def fill(self, output: Sequence[int], drafts: Sequence[int], masks: NDArray[np.int32]) -> None:
        """Sets row i of `masks` to the tokens allowed after `output` and the first i drafts."""
        rows = masks.view(np.uint32)
        for token in output[self._seen :]:
            self._consume(int(token))
        self._write(rows[0])
        # On a copy, because llguidance cannot roll every grammar back.
        ahead = self.copy() if len(drafts) else self
        for row, draft in enumerate(map(int, drafts), 1):
            if not (0 <= draft < self._card.vocab_size and _allows(rows[row - 1], draft)):
                rows[row:] = rows[0]
                return
            ahead._consume(draft)
            ahead._write(rows[row])

    def doubtful_token(self) -> int | None:
        """Before any output: the first of several tokens of the start marker, if no answer begins so.

        It commits the model to thinking, yet is ordinary text. So it is offered only where the model
        would have chosen it freely, and not because the grammar has left it nothing likelier.
        """
        thinking = self._thinking
        if thinking is None or thinking.opening != 0 or len(thinking.markers.start) == 1:
            return None
        token = thinking.markers.start[0]
        return None if self._matcher.deep_copy().try_consume_tokens([token]) else token

    def _consume(self, token: int) -> None:
        self._seen += 1
        if self._ended:
            return
        for answer in self._thinking.answer_tokens(token) if self._thinking else (token,):
            if answer in self._card.eos_token_ids:
                self._ended = True
            elif not self._matcher.consume_token(answer):
                check(self._matcher)

    def _write(self, mask: Mask) -> None:
        thinking = self._thinking
        if self._ended:
            self._write_end(mask)
        elif thinking is None:
            self._write_answer(self._matcher, mask)
        elif thinking.scan.is_open:
            self._write_block(thinking, mask)
        elif thinking.opening is not None:
            self._write_opening(thinking.markers.start, thinking.opening, mask)
        else:
            self._write_answer(self._matcher, mask)
            last = thinking.markers.start[-1]
            if _allows(mask, last) and thinking.would_complete(Marker.START, last):
                _flip(mask, last)
                if not mask.any():
                    _flip(mask, last)

    def _write_end(self, mask: Mask) -> None:
        mask[:] = 0
        for token in self._card.eos_token_ids:
            _flip(mask, token)

    def _write_answer(self, matcher: LLMatcher, mask: Mask) -> None:
        if matcher.is_stopped():
            self._write_end(mask)
        else:
            # llguidance keeps a spare bit, which can make its mask one word longer.
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(mask))
        check(matcher)

    def _write_block(self, thinking: _Thinking, mask: Mask) -> None:
        """Anything that leaves the grammar its turn."""
        mask[:] = 0xFFFFFFFF
        mask[-1] >>= -self._card.vocab_size % 32
        banned = set(self._card.eos_token_ids)
        if not thinking.may_call and thinking.would_complete(Marker.TOOL, thinking.markers.tool[-1]):
            banned.add(thinking.markers.tool[-1])
        for token in banned:
            _flip(mask, token)

    def _write_opening(self, start: tuple[int, ...], written: int, mask: Mask) -> None:
        """More of the start marker, or an answer that begins with what is written of it."""
        matcher = self._matcher.deep_copy() if written else self._matcher
        if matcher.try_consume_tokens(list(start[:written])) == written:
            self._write_answer(matcher, mask)
        else:
            mask[:] = 0
        if not _allows(mask, start[written]):
            _flip(mask, start[written])


def _allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


def _flip(mask: Mask, token: int) -> None:
    mask[token >> 5] ^= 1 << (token & 31)
