"""Structured output: token masks that hold a sample's answer to its grammar, and leave its thinking free.

A mask is a function of the prompt and the output alone, so it is the same after a resume and under
speculation. `schemas.thinking` says which tokens are the answer. A call inside a block is free too, but
the turn may end on it only if it fits the grammar.
"""

import copy
import dataclasses
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from llguidance import LLMatcher
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenbus.kernels.sampling.logits import mask_tokens
from tokenbus.schemas.base import Failure
from tokenbus.schemas.control import output_spec
from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.schemas.reasoning_parser import ReasoningParser
from tokenbus.schemas.requests import TokenizedGenerateReqInput
from tokenbus.schemas.thinking import Phase, Role, Rule
from tokenbus.stages.executor.sampling.processor import LogitsProcessor
from tokenbus.stages.executor.worker.device import upload
from tokenbus.stages.executor.worker.inputs import SlotState, StepRows
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.structured_output.cache import GrammarCache, cache_key
from tokenbus.stages.structured_output.guidance import GrammarError, check, grammar_tokenizer, start_matcher

LONG_GRAMMAR = 2**14
"""In characters."""

Mask = NDArray[np.uint32]
"""Token t is allowed when bit t % 32 of word t // 32 is set."""


class Grammars:
    """Compiles jobs' grammars off the engine's thread. Construct it before the weights load.

    Cached grammars, short ones and long ones each have a thread, so none waits for a costlier kind.
    """

    def __init__(self, vocab: Vocab, card: ModelCard) -> None:
        self._card = card
        self._pieces = vocab.pieces
        self._cache = GrammarCache[LLMatcher]()
        self._cached, self._short, self._long = (ThreadPoolExecutor(1, "grammar") for _ in range(3))
        # A thread has the priority of the one that starts it, which in a standby is low for now.
        self._tokenizer = ThreadPoolExecutor(1, "grammar").submit(grammar_tokenizer, vocab, card)

    def compile(self, job: TokenizedGenerateReqInput) -> Future["Constraint"]:
        """The future raises GrammarError if the grammar does not compile."""
        grammar = job.sampling.grammar
        assert grammar is not None
        key = cache_key(job.tenant, grammar)
        thread = self._long if len(grammar) > LONG_GRAMMAR else self._short
        return (self._cached if self._cache.get(key) else thread).submit(self._compile, job, grammar, key)

    def _compile(self, job: TokenizedGenerateReqInput, grammar: str, key: bytes) -> "Constraint":
        if (compiled := self._cache.get(key)) is None:
            compiled = start_matcher(self._tokenizer.result(), grammar)
            self._cache.put(key, compiled, len(grammar))
        matcher = compiled.deep_copy()
        constraint = Constraint(self._card, self._pieces, matcher, job.sampling.call_starts)
        if (params := job.thinking) is not None and (markers := self._card.markers) is not None:
            rule = Rule(markers, self._pieces)
            split = ReasoningParser.after_prompt(rule, output_spec(job, self._card))
            may_open = (
                split.scan.state.phase is Phase.BLANK
                and not params.switched_off
                and params.budget > 0
                and len(job.input_ids) + len(markers.start) < params.close_at
                and (markers.channels or not self._ends_past_thinking(markers, job.input_ids))
            )
            constraint.thinking = _Thinking(rule, split, matcher.deep_copy(), 0 if may_open else None)
        return constraint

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
    rule: Rule
    split: ReasoningParser
    start: LLMatcher
    """The grammar before any token. It is only ever copied."""
    opening: int | None
    """While the start marker is on offer: how many of its tokens the output ends in."""
    draft: LLMatcher | None = None
    """The grammar after the first `drafted` tokens of a call inside the block. None if they break it."""
    drafted: int = 0
    draft_fits: bool = False
    """Whether the grammar would take those tokens as a whole answer."""

    def copy(self) -> Self:
        split = self.split
        split = replace(split, scan=copy.copy(split.scan), partial=[*split.partial], draft=[*split.draft])
        return dataclasses.replace(self, split=split, draft=self.draft and self.draft.deep_copy())

    def answer_tokens(self, token: int) -> Sequence[int]:
        """Takes the next token, and returns those that are now known to be outside a block."""
        start, opening, was_open = self.rule.markers.start, self.opening, self.split.scan.is_open
        settled = self.split.push(self.rule, token, token)
        self._follow_draft(afresh=bool(settled))
        self.opening = None
        if opening is None:
            return () if was_open else (token,)
        if self.split.scan.is_open:
            return ()
        if token == start[opening] and opening + 1 < len(start):
            self.opening = opening + 1
            return ()
        if not opening and self.rule.pieces[token].isspace():
            self.opening = 0
        return (*start[:opening], token)

    @property
    def may_end(self) -> bool:
        """Whether to end the turn now would make a draft count that fits the grammar."""
        return self.draft_fits and not self.split.partial

    def would_open(self, token: int) -> bool:
        return self.rule.step(self.split.scan.state, token).state.phase is Phase.THINKING

    def _follow_draft(self, afresh: bool) -> None:
        if afresh:
            self.draft, self.drafted, self.draft_fits = None, 0, False
        for token, role in self.split.draft[self.drafted :]:
            if not self.drafted:
                self.draft = self.start.deep_copy()
            self.drafted += 1
            if role is Role.REASONING:
                if self.draft and not self.draft.try_consume_tokens([token]):
                    self.draft = None
                if not self.rule.pieces[token].isspace():
                    self.draft_fits = self.draft is not None and self.draft.is_accepting()


class DraftError(GrammarError):
    """The grammar cannot go on after a draft. That matters only if the draft is accepted."""

    def __init__(self, error: GrammarError, doubtful: list[list[int]]) -> None:
        super().__init__(*error.args)
        self.doubtful = doubtful
        """As `Constraint.fill` returns them, for the rows before."""


@dataclass(slots=True)
class Constraint:
    """One sample's place in its grammar."""

    _card: ModelCard
    _pieces: Sequence[bytes]
    _matcher: LLMatcher
    _call_starts: Sequence[int]
    """As in `SamplingParams`, until the answer has text."""
    thinking: _Thinking | None = None
    _seen: int = 0
    _ended: bool = False

    def copy(self) -> Self:
        thinking = self.thinking and self.thinking.copy()
        return dataclasses.replace(self, _matcher=self._matcher.deep_copy(), thinking=thinking)

    def fill(self, output: Sequence[int], drafts: Sequence[int], masks: NDArray[np.int32]) -> list[list[int]]:
        """Sets row i of `masks` to the tokens allowed after `output` and the first i drafts.

        Returns the doubtful tokens of each row that can be reached.
        """
        rows = masks.view(np.uint32)
        for token in output[self._seen :]:
            self._consume(int(token))
        self._write(rows[0])
        doubtful = [self._doubtful_tokens()]
        # On a copy, because llguidance cannot roll every grammar back.
        ahead = self.copy() if len(drafts) else self
        for row, draft in enumerate(map(int, drafts), 1):
            if not (0 <= draft < self._card.vocab_size and _allows(rows[row - 1], draft)):
                rows[row:] = rows[0]
                break
            try:
                ahead._consume(draft)
                ahead._write(rows[row])
                doubtful.append(ahead._doubtful_tokens())
            except GrammarError as error:
                raise DraftError(error, doubtful) from None
        return doubtful

    def leaves_no_choice(self, mask: Mask) -> bool:
        """Whether a mask from `fill` allows one token, or only the end of the output."""
        ends = self._card.eos_token_ids
        if np.count_nonzero(mask) > len(ends) + 1:
            return False
        allowed = sum(word.bit_count() for word in mask[mask.nonzero()].tolist())
        return allowed == 1 or allowed == sum(_allows(mask, token) for token in ends)

    def _doubtful_tokens(self) -> list[int]:
        """Tokens that commit the model to a call or to thinking, instead of the answer.

        They are offered only where the model would have chosen them freely, and not because the grammar has
        left it nothing likelier. A start marker of one token is exempt, as it is never ordinary text.
        """
        thinking, tokens = self.thinking, list(self._call_starts)
        if thinking is None:
            return tokens
        if thinking.split.scan.is_open or thinking.opening:
            return []
        first, *rest = thinking.rule.markers.start
        if thinking.opening == 0 and rest and not self._matcher.deep_copy().try_consume_tokens([first]):
            tokens.append(first)
        return tokens

    def _consume(self, token: int) -> None:
        self._seen += 1
        self._ended |= token in self._card.eos_token_ids
        if self._ended:
            return
        thinking = self.thinking
        could_open = thinking is not None and thinking.opening is not None
        for answer in thinking.answer_tokens(token) if thinking else (token,):
            if self._call_starts and not self._pieces[answer].isspace():
                self._call_starts = ()
            if not self._matcher.consume_token(answer):
                check(self._matcher)
        if could_open and thinking and thinking.split.scan.is_open:
            self._matcher = thinking.start.deep_copy()  # White space before a block was not the answer's.

    def _write(self, mask: Mask) -> None:
        thinking = self.thinking
        if self._ended:
            self._write_end(mask)
        elif thinking is None:
            self._write_answer(self._matcher, mask)
        elif thinking.split.scan.is_open:
            mask[:] = 0xFFFFFFFF
            mask[-1] >>= -self._card.vocab_size % 32
            self._allow_eos(mask, thinking.may_end)
        elif thinking.opening is not None:
            self._write_opening(thinking.rule.markers.start, thinking.opening, mask)
        else:
            self._write_answer(self._matcher, mask)
            if thinking.split.scan.state.phase is Phase.CLOSED_ON_CALL and not self._matcher.is_stopped():
                self._allow_eos(mask, thinking.may_end)
            last = thinking.rule.markers.start[-1]
            if _allows(mask, last) and thinking.would_open(last):
                _set(mask, last, False)
                _set(mask, last, not mask.any())

    def _allow_eos(self, mask: Mask, allowed: bool) -> None:
        for token in self._card.eos_token_ids:
            _set(mask, token, allowed)

    def _write_end(self, mask: Mask) -> None:
        mask[:] = 0
        self._allow_eos(mask, True)

    def _write_answer(self, matcher: LLMatcher, mask: Mask) -> None:
        if matcher.is_stopped():
            self._write_end(mask)
        else:
            # llguidance keeps a spare bit, which can make its mask one word longer.
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.uint32, len(mask))
        check(matcher)

    def _write_opening(self, start: tuple[int, ...], written: int, mask: Mask) -> None:
        """More of the start marker, or an answer that begins with what is written of it."""
        matcher = self._matcher.deep_copy() if written else self._matcher
        if matcher.try_consume_tokens(list(start[:written])) == written:
            self._write_answer(matcher, mask)
        else:
            mask[:] = 0
        _set(mask, start[written], True)


def _allows(mask: Mask, token: int) -> bool:
    return bool(int(mask[token >> 5]) >> (token & 31) & 1)


def _set(mask: Mask, token: int, allowed: bool) -> None:
    if _allows(mask, token) != allowed:
        mask[token >> 5] ^= 1 << (token & 31)


class Masked(NamedTuple):
    failures: dict[int, tuple[int, Failure]]
    """Of grammars, by slot, each with how many of the sequence's rows came before."""
    forced: set[int]
    """The rows in which a grammar has left no choice."""


class GrammarMask(LogitsProcessor):
    def applies_to(self, state: SlotState) -> bool:
        return state.constraint is not None

    def apply(self, logits: torch.Tensor, rows: StepRows) -> Masked:
        failures, forced = result = Masked({}, set())
        if not (targets := self.targets(rows)):
            return result
        masked = [row + draft for _, row, samples in targets for draft in range(samples)]
        masks, at = np.full((len(masked), -(-logits.shape[1] // 32)), -1, np.int32), 0
        for state, row, samples in targets:
            assert state.constraint is not None
            try:
                doubtful = state.constraint.fill(
                    state.output, state.drafts[: samples - 1], masks[at : at + samples]
                )
            except GrammarError as error:
                doubtful = error.doubtful if isinstance(error, DraftError) else []
                failures[state.slot] = len(doubtful), grammar_failure(error)
            for draft, tokens in enumerate(doubtful):
                if tokens:
                    _drop_unless_meant(logits[row + draft], tokens, state.job)
                if state.constraint.leaves_no_choice(masks[at + draft].view(np.uint32)):
                    forced.add(row + draft)
            at += samples
        mask_tokens(logits, upload(masked, logits.device), upload(masks, logits.device))
        return result


def _drop_unless_meant(logits: torch.Tensor, tokens: list[int], job: TokenizedGenerateReqInput) -> None:
    """Keep a token only if it is the model's likeliest, or the caller has favoured it."""
    favoured = {token for token, bias in job.sampling.logit_bias if bias > 0}
    if unfavoured := [token for token in tokens if token not in favoured]:
        ids = upload(unfavoured, logits.device)
        logits[ids] = logits[ids].masked_fill(logits[ids] < logits.max(), -torch.inf)


def grammar_failure(error: BaseException) -> Failure:
    return Failure(message=f"The output format could not be enforced: {error}", code="grammar_error")
