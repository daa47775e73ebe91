"""The replies of /generate. An event and a whole reply are the same object, built by the same code.

An event has all of its sample's output so far or, if the stream is incremental, what the client lacks of
it. So the renderer keeps that output, and a resumed stream is read from its start.
"""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from msgspec import Struct

from tokenbus.gateway.api.common.errors import sglang_error_body
from tokenbus.gateway.api.common.normalize import Label, labels_of, sample_names
from tokenbus.gateway.dispatch.records import timeline_of
from tokenbus.gateway.dispatch.state import Delta, Mark, ReqState, Sample
from tokenbus.gateway.http import sse
from tokenbus.schemas.base import Failure
from tokenbus.schemas.outputs import Finish, Logprob, PositionLogprobs
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.timeline import RequestStage

HiddenStates = bool | Literal["last"]

Triple = tuple[float | None, int, str | None]

Columns = dict[str, list[Triple | list[Triple] | None]]


def hidden_states(prompt: list[PositionLogprobs], states: list[bytes], wanted: HiddenStates) -> list[Any]:
    """SGLang's form: a list with the prompt's vectors, then one vector for each later step."""

    def numbers(state: bytes | None) -> list[float]:
        values: list[float] = np.frombuffer(state or b"", "<f4").tolist()
        return values

    if not states:
        return []
    if wanted == "last":
        return numbers(states[-1])
    of_prompt = [*(at.state for at in prompt[1:]), states[0]]
    return [[*map(numbers, of_prompt)], *map(numbers, states[1:])]


class PromptView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    interval: int = 1
    """The fewest tokens in an event, but for the last."""
    logprobs: LogprobParams | None = None
    hidden_states: HiddenStates = False


class View(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options that shape a reply and not its tokens. A request's record keeps them."""

    prompts: list[PromptView]
    array: bool = False
    names: str | list[str] | None = None
    """The caller's `rid`."""
    token_texts: bool = False
    prompt_ids: bool = False
    incremental: bool = False

    def sample_names(self, response_id: str, n: int) -> list[str]:
        """Each sample's `meta_info.id`."""
        return sample_names(self.names or response_id, len(self.prompts), n, batch=self.array)

    def labels(self, n: int) -> list[Label]:
        return labels_of(self.names, len(self.prompts), n, batch=self.array)


@dataclass(slots=True)
class Output:
    """A sample's output, as far as it has been taken."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    forced: list[int] = field(default_factory=list)
    of_prompt: Columns = field(default_factory=dict)
    of_tokens: Columns = field(default_factory=dict)
    """These columns have an entry for each of `ids`."""
    states: list[bytes] = field(default_factory=list)
    complete: bool = False

    sent_tokens: int = 0
    sent_text: int = 0
    sent_finish: bool = False


class GenerateRenderer:
    ID_PREFIX: ClassVar[str] = "gen-"
    DONE: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, view: View, state: ReqState) -> None:
        self.id = self.ID_PREFIX + state.rid
        self.names = view.sample_names(self.id, state.n)
        self.outputs = [Output() for _ in state.samples]
        self._view, self._state = view, state

    def skip_to(self, marks: list[Mark]) -> None:
        for output, mark in zip(self.outputs, marks, strict=True):
            if mark is not None:
                output.sent_tokens, _, _, output.sent_text, end = mark
                output.sent_finish = bool(end)

    def opening(self, first: Sample) -> list[bytes]:
        return []

    def ahead(self, delta: Delta) -> list[tuple[bytes, Mark]]:
        return []

    def event(self, delta: Delta) -> bytes:
        sample, output = delta.sample, self._add(delta)
        due = output.complete or len(output.ids) - output.sent_tokens >= self._view_of(sample).interval
        if output.sent_finish or not due:
            return b""
        since = (output.sent_tokens, output.sent_text) if self._view.incremental else (0, 0)
        reply = self._reply(sample, *since)
        output.sent_tokens = len(output.ids)
        output.sent_text = sample.memo = len(output.text)
        return sse.event(reply | {"index": sample.index} if self._view.array else reply)

    def summary(self, failure: Failure | None) -> bytes:
        return b"" if failure is None else sse.event(sglang_error_body(failure))

    def whole(self, deltas: list[Delta]) -> object:
        for delta in deltas:
            self._add(delta)
        replies = [self._reply(delta.sample, 0, 0) for delta in deltas]
        return replies if self._view.array else replies[0]

    def receipt(self) -> object:
        return {"id": self.id, "status": "in_progress"}

    def _view_of(self, sample: Sample) -> PromptView:
        return self._view.prompts[sample.index // self._state.n]

    def _add(self, delta: Delta) -> Output:
        output, texts = self.outputs[delta.sample.index], self._view.token_texts
        output.text += "".join(delta.texts)
        output.ids += delta.token_ids
        output.forced += delta.forced
        output.complete = delta.finish is not None
        view = self._view_of(delta.sample)
        if view.hidden_states:
            output.states += [at.state for at in delta.logprobs if at.state]
        if wanted := view.logprobs:
            if delta.offset == 0:
                scored = delta.sample.prompt_logprobs
                if view.hidden_states is True:  # Then every position has come.
                    scored = [] if wanted.prompt_from is None else scored[wanted.prompt_from :]
                output.of_prompt = input_columns(scored, wanted, texts=texts)
            for name, entries in columns("output", delta.logprobs, wanted, texts=texts).items():
                output.of_tokens.setdefault(name, []).extend(entries)
        return output

    def _reply(self, sample: Sample, token: int, character: int) -> dict[str, object]:
        """The output from that token and character on."""
        output = self.outputs[sample.index]
        meta = meta_info(self._state, sample, self.names[sample.index])
        meta["forced_positions"] = output.forced[bisect_left(output.forced, token) :]
        if self._view_of(sample).logprobs:
            meta |= output.of_prompt
            meta |= {name: entries[token:] for name, entries in output.of_tokens.items()}
            meta["output_token_logprobs_length"] = len(output.ids)
        if output.complete and (wanted := self._view_of(sample).hidden_states):
            meta["hidden_states"] = hidden_states(sample.prompt_logprobs, output.states, wanted)
        if self._state.outlives_client:
            meta["stream_id"] = self.id
        reply: dict[str, object] = {
            "text": output.text[character:],
            "output_ids": output.ids[token:],
            "meta_info": meta,
        }
        if self._view.prompt_ids:
            return reply | {"prompt_token_ids": self._state.prompt_of(sample).token_ids}
        return reply


def meta_info(state: ReqState, sample: Sample, name: str) -> dict[str, object]:
    """All of a sample's `meta_info` but its logprobs."""
    meta: dict[str, object] = {
        "id": name,
        "finish_reason": sample.finish and _finish_reason(sample.finish, sample.tokens),
        "prompt_tokens": state.prompt_of(sample).num_tokens,
        "completion_tokens": sample.tokens,
        "reasoning_tokens": sample.reasoning_tokens,
        "cached_tokens": sample.cached_tokens,
        "num_retractions": sample.stats.preemptions if sample.stats else 0,
        "weight_version": sample.weight_version or state.version_in_force,
    }
    if sample.finish is not None:
        meta |= {"reasoning_end": sample.finish.reasoning_end, **_times(state, sample)}
    return meta


def _finish_reason(finish: Finish, tokens: int) -> dict[str, object]:
    """A failure never gets here, since it fails the whole reply."""
    if finish.reason == "length":
        return {"type": "length", "length": tokens}
    if finish.reason == "abort":
        return {"type": "abort", "message": "The request was aborted.", "status_code": None, "err_type": None}
    return {"type": "stop", "matched": finish.matched}


def _times(state: ReqState, sample: Sample) -> dict[str, float | None]:
    timeline = timeline_of(state, sample)
    starts = {one.stage: one.start for one in timeline.slices}
    return {
        "queue_time": timeline.queue_time,
        "e2e_latency": timeline.e2e_latency,
        "first_token_latency": timeline.time_to_first_token,
        "request_received_ts": timeline.received_time,
        "api_server_dispatch_finish_ts": starts.get(RequestStage.DISPATCH),
        "forward_entry_time": starts.get(RequestStage.PREFILL),
        "prefill_finished_time": starts.get(RequestStage.DECODE),
        "response_sent_to_client_ts": timeline.response_sent_to_client_time,
        "request_finished_ts": timeline.finished_time,
    }


def columns(side: str, positions: list[PositionLogprobs], wanted: LogprobParams, *, texts: bool) -> Columns:
    """The lists of one side, "input" or "output", with an entry for each position."""

    def triple(token: Logprob) -> Triple:
        return token.logprob, token.token_id, (token.piece or b"").decode(errors="replace") if texts else None

    def triples(tokens: Iterable[Logprob]) -> list[Triple] | None:
        return [*map(triple, tokens)] or None

    lists: Columns = {f"{side}_token_logprobs": [triple(at.token) for at in positions]}
    if wanted.top:
        lists[f"{side}_top_logprobs"] = [triples(at.top) for at in positions]
    if wanted.token_ids:
        lists[f"{side}_token_ids_logprobs"] = [triples(at.chosen) for at in positions]
    return lists


def input_columns(positions: list[PositionLogprobs], wanted: LogprobParams, *, texts: bool) -> Columns:
    """The first position is unscored wherever it lies. Clients that add up the rest rely on that."""
    unscored = [
        PositionLogprobs(token=Logprob(token_id=at.token.token_id, logprob=None, piece=at.token.piece))
        for at in positions[:1]
    ]
    return columns("input", unscored + positions[1:], wanted, texts=texts)
