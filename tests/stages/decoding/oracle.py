"""What a sample's reply should be, worked out slowly from whole sequences and the tokenizer's own decode."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from tokenbus.schemas.params import StopParams, TextParams, ThinkingParams

PROSE = re.compile(rb" [a-z\x80-\xff]+ +[a-z\x80-\xff]|[\xe3-\xed]")
"""No case has a quote, so no call has a value."""


class _Undecided(Exception):
    """The tokens have run out, perhaps in the middle of a marker."""


class Labels:
    """Parses prompt plus output by recursive descent, and marks each token."""

    def __init__(self, case, output, ends_turn=False):
        self.case, self.markers, self.tokens = case, case.markers, case.prompt + output
        self.thinking, self.marker = [False] * len(self.tokens), [False] * len(self.tokens)
        self.spent, self.end = 0, None
        self.free_from = None
        """Where the open block began, or last stopped being a draft."""
        self.is_open = self.calling = False
        self.draft_from = None
        self.at = len(self.tokens)
        if case.thinking is None:
            return
        self.at = self._first()
        with suppress(_Undecided):
            self._turn()
        self.spent += self.is_open * (len(self.tokens) - self.at)
        self.thinking[self.at :] = [self.is_open] * (len(self.tokens) - self.at)
        if ends_turn and self.calling:
            self.thinking[self.draft_from :] = self.marker[self.draft_from :]
            self.end, self.is_open, self.at = "tool_call", False, len(self.tokens)

    @property
    def undecided(self):
        return len(self.tokens) - max(self.at, len(self.case.prompt))

    def _first(self):
        params, (start, end) = self.case.thinking, (self.markers.start, self.markers.end)
        before = tuple(self.case.prompt[: params.answer_from])
        places = range(params.scan_from, len(before))
        closed = max((at + len(end) for at in places if before[at : at + len(end)] == end), default=0)
        begun = (
            at for at in places if at >= closed and before[at : at + len(start)] == start[: len(before) - at]
        )
        return next(begun, len(before))

    def _next(self, *names):
        """Passes one of these markers and returns its name, or else one token and returns its bytes."""
        rest = tuple(self.tokens[self.at :])
        live = {name: marker for name in names if (marker := getattr(self.markers, name))}
        if not self.case.text.parse_tools:
            live.pop("tool", None)
        name = next((name for name, marker in live.items() if rest[: len(marker)] == marker), None)
        if name is None and (not rest or any(marker[: len(rest)] == rest for marker in live.values())):
            raise _Undecided
        taken = range(self.at, self.at + (len(live[name]) if name else 1))
        for at in taken:
            self.marker[at] = name in ("start", "end") and names != ("end",)
            self.thinking[at] = self.is_open or self.marker[at]
        self.spent += len(taken) * (self.is_open and name != "end")
        self.at = taken.stop
        if name == "end" and self.is_open:
            self.is_open, self.free_from = False, None
            if self.at > len(self.case.prompt):
                self.end = self.at
        return name or self.case.vocab.pieces[rest[0]]

    def _turn(self):
        while True:
            found = self._next("end", "start")
            if found == "start":
                self.calling = False
                self._block()
            elif found != "end" and found.strip():
                self.calling = False
                while self._next(*["end"] * self.markers.channels) != "end":
                    pass

    def _block(self):
        self.is_open, self.free_from = True, self.at
        while self.is_open:
            if self._next("tool", "end", "start") == "tool":
                self.draft_from, self.free_from = self.at - len(self.markers.tool), None
                while self._call():
                    pass

    def _call(self):
        """What follows a tool opener. True if another opener follows that."""
        self.calling = False
        while (found := self._next("tool", "tool_closer", "end")) in (b"\n", b""):
            pass
        if found in (b"a", b"ab"):
            self.calling, body = True, found
            while not PROSE.search(body) and isinstance(found := self._next("tool_closer", "end"), bytes):
                body += found
            while self.is_open and (
                found == "tool_closer" or (isinstance(found, bytes) and not found.strip())
            ):
                found = self._next("tool", "end")
            if found == "tool":
                return True
        if self.is_open:
            self.calling, self.free_from = False, self.at - 1
        return False


@dataclass
class Case:
    """A call's body begins with the letter a."""

    load_vocab: Callable
    markers: object
    prompt: list
    thinking: ThinkingParams | None
    requested_at: int | None
    stop: StopParams
    text: TextParams

    @property
    def vocab(self):
        return self.load_vocab()

    def forced(self, output):
        """The token that the executor forces after `output`, why, and whether it precedes the end marker."""
        labels, tokens = Labels(self, output), self.prompt + output
        if labels.free_from is None:
            return None, None, False
        by_budget = max(labels.spent - self.thinking.budget, len(tokens) - self.thinking.close_at)
        late = by_budget if self.requested_at is None else max(by_budget, len(tokens) - self.requested_at)
        why = "budget" if late == by_budget else "requested"
        block, phrase, end = tokens[labels.free_from :], self.markers.force, self.markers.end
        written = max(n for n in range(len(phrase)) if n == 0 or tuple(block[-n:]) == phrase[:n])
        begun = tuple(tokens[labels.at :])
        if late >= 0 and len(begun) > written and begun == end[: len(begun)]:
            return end[len(begun)], why, False
        waits = written == 0 and _ends_mid_character(b"".join(self.vocab.pieces[t] for t in block))
        if late < 3 * waits:
            return None, None, False
        return phrase[written], why, written < len(phrase) - len(end)

    def _reasoning_end(self, output, labels):
        if not isinstance(labels.end, int):
            return labels.end
        *before, last = output[: labels.end - len(self.prompt)]
        forced, why, _ = self.forced(before)
        return why if forced == last else "natural"

    def label(self, output, is_stop_id):
        if is_stop_id and (labels := Labels(self, output[:-1], ends_turn=True)).end == "tool_call":
            labels.thinking.append(False)
            labels.marker.append(False)
            return labels
        return Labels(self, output)

    def texts(self, output, labels):
        """Reasoning and answer. Each stretch between markers is one call of the tokenizer's decode."""
        decode = self.vocab.tokenizer.decode
        split = self.text.split_reasoning
        begun = self.text.continues_message if split else bool(self._shown(self.prompt))
        anchor = self.vocab.tokenizer.token_to_id("a")
        kinds = zip(labels.thinking[len(self.prompt) :], labels.marker[len(self.prompt) :], strict=True)
        parts = {True: "", False: ""}
        pairs = zip(output, kinds, strict=False)
        for (thinking, hidden), group in groupby(pairs, lambda pair: pair[1] if split else (False, False)):
            tokens = self._shown([token for token, _ in group])
            if not hidden:
                parts[thinking] += decode([anchor, *tokens], False)[1:] if begun else decode(tokens, False)
            begun = begun or hidden or bool(tokens)
        return parts[True], parts[False]

    def _shown(self, tokens):
        skipped = self.vocab.special_ids if self.text.skip_special_tokens else frozenset()
        if self.text.split_reasoning and self.markers and not self.markers.channels:
            skipped -= {*self.markers.start, *self.markers.end}
        return [token for token in tokens if token not in skipped]

    def reply(self, sampled):
        """Tokens, reasoning, answer, reasoning tokens, finish reason, match and reasoning_end."""
        for length in range(1, self.stop.max_tokens + 1):
            output = sampled[:length]
            is_stop_id = self._is_stop_id(output)
            labels = self.label(output, is_stop_id)
            shown = length - (labels.undecided if self.text.split_reasoning else 0)
            if is_stop_id:
                shown = length if self.text.include_stop else length - 1
            found = self._stop_string(output[:shown], labels)
            if is_stop_id or found or length == self.stop.max_tokens:
                break
        reasoning, answer = self.texts(output[:shown], labels)
        matched = None
        if found:
            shown, start, matched = found
            reasoning, answer = self.texts(output[:shown], labels)
            answer = answer[: start + len(matched) * self.text.include_stop]
        matched = output[-1] if is_stop_id else matched
        count = sum(labels.thinking[len(self.prompt) :])
        reason = "length" if matched is None else "stop"
        return output, reasoning, answer, count, reason, matched, self._reasoning_end(output, labels)

    def _is_stop_id(self, output):
        late_enough = len(output) > self.stop.min_tokens
        if output[-1] not in self.stop.eos_token_ids + self.stop.token_ids * late_enough:
            return False
        return not self.forced(output[:-1])[2]

    def _stop_string(self, output, labels):
        too_early = set()
        for length in range(1, len(output) + 1 if self.stop.strings else 0):
            answer = self.texts(output[:length], labels)[1]
            found = {
                (at, s) for s in self.stop.strings for at in range(len(answer)) if answer.startswith(s, at)
            }
            if length <= self.stop.min_tokens:
                too_early |= found
            elif found - too_early:
                return length, *min(found - too_early)
        return None


def _ends_mid_character(data):
    rest = data.rstrip(bytes(range(0x80, 0xC0)))
    if not rest or rest[-1] < 0xC0:
        return False
    return len(data) - len(rest) + 1 < f"{rest[-1]:08b}0".index("0")
