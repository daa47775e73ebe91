"""The replies of /generate. An event and a whole reply are the same object, built by the same code.

An event has all of its sample's output so far or, if the stream is incremental, what the client lacks of it.
So the renderer keeps that output, and a resumed stream is read from its start.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from tokenbus.gateway.dispatch.samples import Delta, Mark, Sample
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.outbound import sse
from tokenbus.gateway.sglang import logprobs
from tokenbus.gateway.sglang.errors import error_body
from tokenbus.gateway.sglang.meta import meta_info
from tokenbus.gateway.sglang.vectors import hidden_states
from tokenbus.gateway.sglang.view import PromptView, View
from tokenbus.schemas.base import Failure


@dataclass(slots=True)
class Output:
    """A sample's, as far as it has been taken."""

    text: str = ""
    ids: list[int] = field(default_factory=list)
    of_prompt: logprobs.Columns = field(default_factory=dict)
    of_tokens: logprobs.Columns = field(default_factory=dict)
    """These have an entry for each of `ids`."""
    states: list[bytes] = field(default_factory=list)
    complete: bool = False

    sent_tokens: int = 0
    sent_text: int = 0
    sent_finish: bool = False


class GenerateRenderer:
    ID_PREFIX: ClassVar[str] = "gen-"
    DONE: ClassVar[bytes] = b"data: [DONE]\n\n"

    def __init__(self, view: View, state: ReqState) -> None:
        self.id = self.ID_PREFIX + state.request.rid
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
        return b"" if failure is None else sse.event(error_body(failure))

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
        output.complete = delta.finish is not None
        view = self._view_of(delta.sample)
        if view.hidden_states:
            output.states += [at.state for at in delta.logprobs if at.state]
        if wanted := view.logprobs:
            if delta.offset == 0:
                scored = delta.sample.prompt_logprobs
                if view.hidden_states is True:  # Then every position has come.
                    scored = [] if wanted.prompt_from is None else scored[wanted.prompt_from :]
                output.of_prompt = logprobs.input_columns(scored, wanted, texts=texts)
            for name, entries in logprobs.columns("output", delta.logprobs, wanted, texts=texts).items():
                output.of_tokens.setdefault(name, []).extend(entries)
        return output

    def _reply(self, sample: Sample, token: int, character: int) -> dict[str, object]:
        """The output from that token and character on."""
        output = self.outputs[sample.index]
        meta = meta_info(self._state, sample, self.names[sample.index])
        if self._view_of(sample).logprobs:
            meta |= output.of_prompt
            meta |= {name: entries[token:] for name, entries in output.of_tokens.items()}
            meta["output_token_logprobs_length"] = len(output.ids)
        if output.complete and (wanted := self._view_of(sample).hidden_states):
            meta["hidden_states"] = hidden_states(sample.prompt_logprobs, output.states, wanted)
        if self._state.lasts:
            meta["stream_id"] = self.id
        reply: dict[str, object] = {
            "text": output.text[character:],
            "output_ids": output.ids[token:],
            "meta_info": meta,
        }
        if self._view.prompt_ids:
            return reply | {"prompt_token_ids": self._state.prompt_of(sample).token_ids}
        return reply
