"""Logprobs of output and prompt tokens.

Raw ones come from the model's logits before anything has changed them, and processed ones from those that
the draw has just read. A prompt's tokens were not drawn, so theirs are always raw.

Hidden states go with them, and so arrive exactly once too.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tokenbus.kernels.sampling.logits import log_normalizer
from tokenbus.schemas.outputs import Logprob, PositionLogprobs
from tokenbus.schemas.params import LogprobParams, LogprobsMode
from tokenbus.stages.executor.models.model import Model
from tokenbus.stages.executor.sampling.processor import LogitsProcessor
from tokenbus.stages.executor.scheduler.plan import Chunk, PromptLogprobs
from tokenbus.stages.executor.worker.device import download, upload
from tokenbus.stages.executor.worker.inputs import SlotState
from tokenbus.stages.executor.worker.runner import Forward

PROMPT_ROWS_AT_ONCE = 128
_LOWEST = -9999.0
"""Stands for minus infinity, which JSON lacks."""
_UNNORMALIZED = ("raw_logits", "processed_logits")
_PROCESSED = ("processed_logprobs", "processed_logits")


class Scores:
    """Logprobs on their way to the host. Each row has its token, the top ones, then the chosen ones.

    All rows have one mode.
    """

    def __init__(
        self,
        logits: torch.Tensor,
        tokens: torch.Tensor,
        wanted: list[LogprobParams],
        states: torch.Tensor | None,
    ) -> None:
        self._wanted = wanted
        self._states = None if states is None else download(states.float())
        self._top = min(max(params.top for params in wanted), logits.shape[1])
        columns = [tokens.long()[:, None], logits.topk(self._top).indices]
        if most_chosen := max(len(params.token_ids) for params in wanted):
            chosen = [params.token_ids + [0] * (most_chosen - len(params.token_ids)) for params in wanted]
            columns.append(upload(chosen, logits.device, np.int64))
        ids = torch.cat(columns, 1)
        values = logits.gather(1, ids)
        if wanted[0].mode not in _UNNORMALIZED:
            values = (values - log_normalizer(logits)[:, None]).clamp(max=0)
        self._ids, self._values = download(ids), download(values.clamp(min=_LOWEST))

    def are_finite(self) -> list[bool]:
        """For each row. One that is not must not be reported."""
        finite: list[bool] = np.isfinite(self._values.numpy()).all(1).tolist()
        return finite

    def read(self) -> list[PositionLogprobs]:
        positions = []
        rows = zip(self._wanted, self._ids.tolist(), self._values.tolist(), strict=True)
        for row, (params, ids, values) in enumerate(rows):
            token, *rest = (
                Logprob(token_id=id_, logprob=value) for id_, value in zip(ids, values, strict=True)
            )
            top, chosen = rest[: min(params.top, self._top)], rest[self._top :][: len(params.token_ids)]
            state = None
            if self._states is not None and params.hidden_states:
                state = self._states[row].numpy().astype("<f4").tobytes()
            positions.append(PositionLogprobs(token=token, top=top, chosen=chosen, state=state))
        return positions


class WantedRows(NamedTuple):
    """The rows of a step whose logprobs are wanted in one mode, kept until their tokens are known."""

    rows: list[int]
    on_device: torch.Tensor
    raw: torch.Tensor | None
    """A copy of their logits, unless the mode is a processed one."""
    wanted: list[LogprobParams]
    states: torch.Tensor | None

    def score(self, tokens: torch.Tensor, drawn_from: Callable[..., torch.Tensor]) -> Scores:
        """`drawn_from` is as `Draw.drawn_from`, given the step's logits."""
        if (logits := self.raw) is None:
            logits = drawn_from(self.on_device, shifted=self.wanted[0].mode not in _UNNORMALIZED)
            # Tokens that are ruled out would tie, and `topk` breaks ties by its batch. So the id ranks them.
            logits.clamp_(min=_LOWEST - torch.arange(logits.shape[1], device=logits.device).to(logits.dtype))
        drawn = tokens.index_select(0, self.on_device).clamp_(min=0)  # NO_TOKEN is no index
        return Scores(logits, drawn, self.wanted, self.states)


class PromptScores(NamedTuple):
    chunk: Chunk
    offset: int
    first: list[PositionLogprobs]
    """The prompt's first token, which has no logprob, if it is due."""
    pieces: list[Scores]

    def are_finite(self) -> bool:
        return all(all(piece.are_finite()) for piece in self.pieces)

    def read(self) -> PromptLogprobs:
        positions = self.first + [position for piece in self.pieces for position in piece.read()]
        return PromptLogprobs(self.chunk, self.offset, positions)


class Logprobs(LogitsProcessor):
    def __init__(self, model: Model, tokens: torch.Tensor) -> None:
        super().__init__(len(tokens))
        self._model = model
        self._tokens = tokens

    def applies_to(self, state: SlotState) -> bool:
        return state.job.logprobs is not None

    def wanted_rows(self, forward: Forward) -> list[WantedRows]:
        """Call it before anything changes the logits."""
        by_mode: defaultdict[LogprobsMode | None, dict[int, LogprobParams]] = defaultdict(dict)
        for state, row, samples in self.targets(forward.rows):
            if params := state.job.logprobs:
                by_mode[params.mode] |= dict.fromkeys(range(row, row + samples), params)
        return [self._keep(forward, mode, wanted) for mode, wanted in by_mode.items()]

    def _keep(
        self, forward: Forward, mode: LogprobsMode | None, wanted: dict[int, LogprobParams]
    ) -> WantedRows:
        on_device, states = upload(list(wanted), forward.logits.device), None
        raw = None if mode in _PROCESSED else forward.logits.index_select(0, on_device)
        if any(params.hidden_states for params in wanted.values()):
            picks = forward.picks.index_select(0, on_device)
            states = self._model.last_states(forward.hidden.index_select(0, picks))
        return WantedRows(list(wanted), on_device, raw, list(wanted.values()), states)

    def score_prompts(self, forward: Forward) -> list[PromptScores]:
        scores, rows = [], forward.rows
        for index in self._used[rows.slots].nonzero()[0].tolist():
            chunk, state = rows.chunks[index], rows.states[index]
            params, offset = state.job.logprobs, state.next_prompt_logprob
            # The row at one position scores the token at the next.
            end = min(chunk.start + chunk.length + 1, state.prompt_len)
            if params is None or offset >= end:
                continue
            state.next_prompt_logprob = end
            unscored = PositionLogprobs(token=Logprob(token_id=state.job.input_ids[0], logprob=None))
            scores.append(prompt := PromptScores(chunk, offset, [unscored] if offset == 0 else [], []))
            for start in range(max(offset, 1), end, PROMPT_ROWS_AT_ONCE):
                count = min(PROMPT_ROWS_AT_ONCE, end - start)
                hidden = forward.hidden.narrow(
                    0, int(rows.first_rows[index]) + start - 1 - chunk.start, count
                )
                logits = forward.logits.new_empty(count, self._model.shape.vocab_size)
                self._model.project(hidden, logits)
                tokens = self._tokens[chunk.slot, start : start + count]
                states = self._model.last_states(hidden) if params.hidden_states else None
                prompt.pieces.append(Scores(logits, tokens, [params] * count, states))
        return scores
