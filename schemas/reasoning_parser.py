"""The reasoning parser: sorts a sample's tokens into reasoning and answer, by the rule of `schemas.thinking`.

Every token comes out once, in order. One that may be part of a marker waits until that is known, and a call
inside a block waits until it is known to count or not.
"""

from collections.abc import Sequence
from typing import Self

import msgspec

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.outputs import ReasoningEnd
from tokenbus.schemas.params import INT32_MAX, ThinkingParams
from tokenbus.schemas.thinking import (
    CALLING,
    DRAFTING,
    IN_BLOCK,
    Forced,
    Phase,
    Role,
    Rule,
    State,
    Step,
    ThinkingScan,
    first_position,
)

HIDDEN = -1
"""Stands for a token whose text is left out."""
_OF_THE_PROMPT = -2
_DECIDED_BY_TEXT = frozenset(Phase) - {Phase.THINKING, Phase.IN_CALL, Phase.ANSWER}

Labelled = Sequence[tuple[int, Role]]
"""Tokens, each with its role."""


class ReasoningParser(msgspec.Struct, kw_only=True):
    scan: ThinkingScan
    params: ThinkingParams
    requested_at: int = INT32_MAX
    """The position of prompt plus output at which `end_thinking` took effect."""
    partial: list[int] = []
    """The tokens that could be the beginning of a marker."""
    draft: list[tuple[int, Role]] = []
    """The tokens from the tool opener on, each with its role if the draft does not count."""
    reasoning_tokens: int = 0
    reasoning_end: ReasoningEnd | None = None
    """How the latest block to close did so."""
    decisive: set[int] = set()
    """Tokens whose bytes have mattered to the rule. With these bytes, it can be run without a tokenizer."""

    @classmethod
    def after_prompt(cls, rule: Rule, spec: OutputSpec) -> Self:
        params = spec.thinking
        assert params is not None
        first = first_position(rule.markers, spec.context, params, spec.context_from)
        parser = cls(scan=ThinkingScan(State(spec.text.parse_tools, params.phrase), first), params=params)
        for token in spec.context[first - spec.context_from :]:
            parser._advance(rule, token)
        parser.partial = [_OF_THE_PROMPT] * len(parser.scan.state.partial)
        return parser

    def push(self, rule: Rule, token: int, shown: int, *, ends_turn: bool = False) -> Labelled:
        """Take a token, which will come out as `shown`."""
        if ends_turn and self.scan.state.phase in CALLING:
            return self._count_draft(shown)
        before = self.scan.state.phase
        cause = self._cause(rule, token) if token == rule.markers.end[-1] else "natural"
        runs = self._advance(rule, token).runs
        if runs and runs[0].phase is before and not self.partial and before not in DRAFTING:
            role = runs[0].role  # as for nearly every token
            self.reasoning_tokens += role is not Role.ANSWER
            return ((shown, role),)

        self.partial.append(shown)
        settled: list[tuple[int, Role]] = []
        for length, role, phase in runs:
            self.draft += [(token, role) for token in self.partial[:length]]
            del self.partial[:length]
            if role is Role.END and before in IN_BLOCK:
                self.reasoning_end = cause
            if phase not in DRAFTING:
                settled += self._release()
            before = phase
        return settled

    def finish(self, *, cut: bool) -> Labelled:
        """Release what is held. If the output was `cut`, what could begin a marker is taken for one."""
        role = Role.REASONING if self.scan.is_open else Role.ANSWER
        self.draft += [(min(token, HIDDEN) if cut else token, role) for token in self.partial]
        self.partial = []
        return self._release()

    def forced(self, rule: Rule) -> Forced | None:
        """The token that the executor forces next, if any."""
        return self.scan.forced(rule, self._limits())

    def _limits(self) -> ThinkingParams:
        return msgspec.structs.replace(self.params, close_at=min(self.params.close_at, self.requested_at))

    def _advance(self, rule: Rule, token: int) -> Step:
        state, step = self.scan.state, self.scan.advance(rule, token)
        moved_in_call = state.phase is Phase.IN_CALL and step.state != state
        if state.partial or state.phase in _DECIDED_BY_TEXT or moved_in_call:
            self.decisive.add(token)
        return step

    def _cause(self, rule: Rule, token: int) -> ReasoningEnd:
        """Why the block would close, if `token` came next and closed it."""
        forced = self.forced(rule)
        if forced is None or forced.token != token:
            return "natural"
        return "requested" if self.scan.overdue(self._limits()) > self.scan.overdue(self.params) else "budget"

    def _count_draft(self, last: int) -> Labelled:
        held = self.draft + [(token, Role.ANSWER) for token in (*self.partial, last)]
        self.draft = [(token, Role.ANSWER if role is Role.REASONING else role) for token, role in held]
        self.partial, self.reasoning_end = [], "tool_call"
        self.scan.state = self.scan.state._replace(phase=Phase.ANSWER, partial=())
        return self._release()

    def _release(self) -> Labelled:
        released = [(token, role) for token, role in self.draft if token != _OF_THE_PROMPT]
        self.draft = []
        self.reasoning_tokens += sum(role is not Role.ANSWER for _, role in released)
        return released
