"""What a sample's reply should be, worked out slowly from whole sequences and the tokenizer's own decode."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from tokenbus.schemas.params import StopParams, TextParams, ThinkingParams


@dataclass
class Labels:
    thinking: list
    """For each token of prompt plus output, as is `marker`."""
    marker: list
    opened_at: int | None = None
    spent: int = 0
    calling: bool = False
    end: str | None = None
    undecided: int = 0


@dataclass
class Case:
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

    def ends(self, tokens, marker):
        return bool(marker) and tuple(tokens[self.thinking.scan_from :][-len(marker) :]) == marker

    def forced(self, tokens, labels):
        """The token that the executor forces after `tokens`, and why."""
        index, why = self._forced_index(tokens, labels)
        return (None if index is None else self.markers.force[index]), why

    def _forced_index(self, tokens, labels):
        if labels.opened_at is None:
            return None, None
        by_budget = max(labels.spent - self.thinking.budget, len(tokens) - self.thinking.close_at)
        late = by_budget if self.requested_at is None else max(by_budget, len(tokens) - self.requested_at)
        if late < 0:
            return None, None
        why = "budget" if late == by_budget else "requested"
        block, phrase = tokens[labels.opened_at :], self.markers.force
        written = max(n for n in range(len(phrase)) if n == 0 or tuple(block[-n:]) == phrase[:n])
        if (
            written == 0
            and late < 3
            and _ends_mid_character(b"".join(self.vocab.pieces[t] for t in block[-3:]))
        ):
            return None, None
        return written, why

    def label(self, output):
        tokens, markers = self.prompt + output, self.markers
        labels = Labels([False] * len(tokens), [False] * len(tokens))
        if self.thinking is None:
            return labels
        settled = 0  # a marker cannot claim tokens from before the last opening or closing

        def claim(marker, stop, thinking, hidden):
            for at in range(max(stop - len(marker), settled), stop):
                labels.thinking[at] = thinking
                labels.marker[at] |= hidden

        for length in range(1, len(tokens) + 1):
            seen, generated, inside = tokens[:length], length > len(self.prompt), labels.opened_at is not None
            forced, why = self.forced(seen[:-1], labels)
            labels.thinking[length - 1] = inside
            labels.spent += inside
            if labels.calling:
                continue
            if self.ends(seen, markers.tool):
                claim(markers.tool, length, False, False)
                labels.end = "tool_call" if inside and generated else labels.end
                labels.opened_at, labels.calling, labels.spent = None, generated, 0
            elif self.ends(seen, markers.end):
                if inside:
                    claim(markers.end, length, True, True)
                    labels.end = (why if forced == seen[-1] else "natural") if generated else None
                    labels.spent = labels.spent - len(markers.end) if generated else 0
                    labels.opened_at, settled = None, length
            elif self.ends(seen, markers.start):
                claim(markers.start, length, True, True)
                if not inside:
                    labels.opened_at = settled = length

        live = [markers.start] if labels.opened_at is None else [markers.start, markers.end, markers.tool]
        begun = [n for marker in live for n in range(len(marker)) if self.ends(tokens, marker[:n])]
        if not labels.calling:
            labels.undecided = min(max(begun, default=0), len(output), len(tokens) - settled)
        return labels

    def texts(self, output, labels):
        """Reasoning and answer. Each stretch between markers is one call of the tokenizer's decode."""
        decode, skip = self.vocab.tokenizer.decode, self.text.skip_special_tokens
        split = self.text.split_reasoning
        begun = self.text.continues_message if split else bool(self._shown(self.prompt))
        anchor = self.vocab.tokenizer.token_to_id("a")
        kinds = zip(labels.thinking[len(self.prompt) :], labels.marker[len(self.prompt) :], strict=True)
        parts = {True: "", False: ""}
        pairs = zip(output, kinds, strict=False)
        for (thinking, hidden), group in groupby(pairs, lambda pair: pair[1] if split else (False, False)):
            tokens = [token for token, _ in group]
            if not hidden:
                parts[thinking] += decode([anchor, *tokens], skip)[1:] if begun else decode(tokens, skip)
            begun = begun or hidden or bool(self._shown(tokens))
        return parts[True], parts[False]

    def _shown(self, tokens):
        return [t for t in tokens if not (self.text.skip_special_tokens and t in self.vocab.special_ids)]

    def reply(self, sampled):
        """Tokens, reasoning, answer, reasoning tokens, finish reason, match and reasoning_end."""
        for length in range(1, self.stop.max_tokens + 1):
            output = sampled[:length]
            labels = self.label(output)
            is_stop_id = self._is_stop_id(output)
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
        return output, reasoning, answer, count, "length" if matched is None else "stop", matched, labels.end

    def _is_stop_id(self, output):
        late_enough = len(output) > self.stop.min_tokens
        if output[-1] not in self.stop.eos_token_ids + self.stop.token_ids * late_enough:
            return False
        index, _ = self._forced_index(self.prompt + output[:-1], self.label(output[:-1]))
        return index is None or index >= len(self.markers.force) - len(self.markers.end)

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
