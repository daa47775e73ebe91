"""A step's sampling: grammar mask, bias, penalties, thinking budget, the draw, and acceptance.

The budget comes after everything that could outvote it. From there on, the work needs nothing from the host
and replays as one graph. Accepted tokens stay on the device for the next step, and a copy goes to the host.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tokenbus.kernels.layout import SampleRows
from tokenbus.kernels.lengths import accept_tokens
from tokenbus.kernels.sampling.gumbel import NO_TOKEN, sample
from tokenbus.kernels.sampling.topk_topp import Filters, cutoffs
from tokenbus.schemas.model import Markers
from tokenbus.stages.executor.sampling.grammar import GrammarMask, Masked
from tokenbus.stages.executor.sampling.logprobs import Logprobs, PromptScores, Scores, WantedRows
from tokenbus.stages.executor.sampling.penalties import LogitBias, Penalties
from tokenbus.stages.executor.sampling.processor import LogitsProcessor
from tokenbus.stages.executor.sampling.thinking_budget import ThinkingBudget
from tokenbus.stages.executor.scheduler.plan import Chunk, StepResult
from tokenbus.stages.executor.worker.device import Fence, SlotColumn, download, zeros
from tokenbus.stages.executor.worker.inputs import SlotState, StepInputs, StepRows
from tokenbus.stages.executor.worker.runner import Forward, Runner

_COLDEST = 1e-5
"""A lower temperature is greedy: dividing by it would swamp the noise anyway, or overflow."""


class Draw(LogitsProcessor):
    """Temperature, then min-p, top-k and top-p, then seeded noise.

    Every row is drawn. `applies_to` names the sequences that need a cutoff first.
    """

    def __init__(self, inputs: StepInputs, vocab_size: int) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self._vocab_size = vocab_size
        kinds = (np.float32, np.float32, np.int32, np.float32, np.int64)
        self._columns = [SlotColumn(slots, kind, device) for kind in kinds]
        *filters, self._seeds = (column.device for column in self._columns)
        self._filters = Filters(*filters)

    def applies_to(self, state: SlotState) -> bool:
        temperature, *filters = self._settings(state)
        return temperature > 0 and filters != [0, 0, 1]

    def admit(self, states: list[SlotState]) -> list[SlotState]:
        for state in states:
            for column, value in zip(self._columns, (*self._settings(state), state.seed), strict=True):
                column.host[state.slot] = value
        for column in self._columns:
            column.push()
        return super().admit(states)

    def apply(self, logits: torch.Tensor, rows: SampleRows, out: torch.Tensor, *, filtered: bool) -> None:
        levels = cutoffs(logits, rows.slots, self._filters) if filtered else None
        sample(logits, rows, self._filters.temperature, self._seeds, levels, out)

    def drawn_from(
        self, logits: torch.Tensor, slots: torch.Tensor, picks: torch.Tensor, *, shifted: bool
    ) -> torch.Tensor:
        """A copy of some rows, whose softmax is the distribution that `apply` has drawn from.

        As in vLLM, a greedy row counts as one of temperature 1 without a cutoff. If `shifted`, each row's
        maximum is 0, so that a low temperature costs no precision.
        """
        logits, slots = logits.index_select(0, picks), slots.index_select(0, picks)
        levels = cutoffs(logits, slots, self._filters)  # the draw's, since each depends on its row alone
        logits.nan_to_num_(-math.inf, None, -math.inf).masked_fill_(logits < levels[:, None], -math.inf)
        if shifted:
            logits -= logits.amax(1, keepdim=True)
        temperatures = self._filters.temperature.index_select(0, slots)
        return logits.div_(temperatures.masked_fill_(temperatures == 0, 1)[:, None])

    def _settings(self, state: SlotState) -> tuple[float, float, int, float]:
        params = state.job.sampling
        temperature = params.temperature if params.temperature >= _COLDEST else 0.0
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        return temperature, params.min_p, top_k, params.top_p


@dataclass(frozen=True)
class Sampled:
    """A step in flight."""

    rows: StepRows
    outcome: torch.Tensor
    scores: list[tuple[list[int], Scores]]
    """Each with its rows."""
    prompt_scores: list[PromptScores]
    masked: Masked
    first_lanes: torch.Tensor | None
    """Of the forward pass's rows, if any are of a prefill. A layer spreads a NaN over its whole row."""
    fence: Fence

    def spoiled_prefills(self) -> list[Chunk]:
        """Those with NaN in any row. Some kernels cache it as zero, so the last row need not show it."""
        spoiled = {scores.chunk for scores in self.prompt_scores if not scores.are_finite()}
        if self.first_lanes is not None and (is_nan := self.first_lanes.isnan().numpy()).any():
            chunks = itertools.compress(self.rows.chunks, np.add.reduceat(is_nan, self.rows.first_rows))
            spoiled |= {chunk for chunk in chunks if chunk.samples <= 1}
        return list(spoiled)


class Sampler:
    def __init__(self, runner: Runner, markers: Markers | None, pieces: Sequence[bytes]) -> None:
        inputs, (rows, vocab_size) = runner.inputs, runner.logits.shape
        self.budget = ThinkingBudget(inputs, markers, pieces) if markers else None
        self.mask = GrammarMask(len(inputs.tokens))
        self._bias = LogitBias(len(inputs.tokens))
        self._penalties = Penalties(inputs, vocab_size)
        self._draw = Draw(inputs, vocab_size)
        self._logprobs = Logprobs(runner.model, inputs.tokens)
        self._runner = runner
        self._graphs = runner.graphs
        self._outcome = zeros((2, -(-rows // 16) * 16), torch.int32, runner.logits.device)
        """Each row's token. At a sequence's first row, also its count of new tokens."""

    def warm_up(self) -> None:
        budgets = [False, True] if self.budget else [False]
        for variant in itertools.product(reversed(self._runner.sample_ladder.sizes), budgets, [False, True]):
            self._graphs.prepare(("sample", *variant), partial(self._finish, *variant))

    def admit(self, states: list[SlotState]) -> None:
        for processor in (self.mask, self._bias, self._penalties, self.budget, self._draw, self._logprobs):
            if processor and states:
                processor.admit(states)

    def close_thinking(self, state: SlotState, position: int) -> None:
        state.close_thinking_at = position
        if self.budget:
            self.budget.admit([state])

    def sample(self, forward: Forward) -> Sampled:
        """The previous step must have been read: grammars and penalties need its tokens."""
        rows, logits = forward.rows, forward.logits
        wanted = self._logprobs.wanted_rows(forward)
        masked = self.mask.apply(logits, rows)
        self._bias.apply(logits, rows)
        self._penalties.apply(logits, rows)
        if len(logits):
            variant = (len(logits), bool(self.budget and self.budget.used_in(rows)), self._draw.used_in(rows))
            self._graphs.run(("sample", *variant), partial(self._finish, *variant))
        return Sampled(
            rows=rows,
            outcome=download(self._outcome),
            scores=[(some.rows, self._score(some, logits)) for some in wanted],
            prompt_scores=self._logprobs.score_prompts(forward),
            masked=masked,
            first_lanes=download(forward.hidden[: rows.row_count, 0]) if forward.shape[1] else None,
            fence=Fence(logits.device),
        )

    def draw_drafts(self, logits: torch.Tensor, rows: SampleRows, out: torch.Tensor) -> None:
        """With the penalties, cutoffs and noise that the model's logits will meet at these positions."""
        self._penalties.apply_to_drafts(logits, rows)
        self._draw.apply(logits, rows, out, filtered=True)

    def read(self, step: Sampled) -> StepResult:
        """Wait for the device, and bring each slot's state up to date."""
        step.fence.wait()
        rows, firsts = step.rows, step.rows.first_samples
        tokens, counts = step.outcome.numpy()
        chunks, states = rows.chunks, rows.states
        if len(rows.sampled) < len(chunks):
            indices = rows.sampled.tolist()
            chunks, states = [chunks[at] for at in indices], [states[at] for at in indices]
        starts, ends = firsts.tolist(), (firsts + counts[firsts]).tolist()
        sampled = tokens[: rows.sample_count].tolist()
        for some, scores in step.scores:  # A grammar's mask may have hidden a NaN from the draw.
            for row, is_finite in zip(some, scores.are_finite(), strict=True):
                if not is_finite:
                    sampled[row] = NO_TOKEN
        not_finite = step.spoiled_prefills()
        prompt_logprobs = [scores.read() for scores in step.prompt_scores if scores.chunk not in not_finite]
        if not_finite or NO_TOKEN in sampled:
            for at, (chunk, start) in enumerate(zip(chunks, starts, strict=True)):
                if chunk in not_finite:
                    ends[at] = start
                elif NO_TOKEN in sampled[start : ends[at]]:  # Rows after a rejected draft do not count.
                    ends[at] = sampled.index(NO_TOKEN, start)
                    not_finite.append(chunk)
        accepted = [sampled[start:end] for start, end in zip(starts, ends, strict=True)]
        for state, new in zip(states, accepted, strict=True):
            state.output += new

        logprobs = {}
        if step.scores:
            by_row = {
                row: at for some, scores in step.scores for row, at in zip(some, scores.read(), strict=True)
            }
            for chunk, start, end in zip(chunks, starts, ends, strict=True):
                if start in by_row:
                    logprobs[chunk.slot] = [by_row[row] for row in range(start, end)]
        forced = {}
        for chunk, start, end in zip(chunks, starts, ends, strict=True) if step.masked.forced else ():
            if found := [row - start for row in range(start, end) if row in step.masked.forced]:
                forced[chunk.slot] = found
        failures = []
        for chunk, new in zip(chunks, accepted, strict=True) if step.masked.failures else ():
            sound_rows, failure = step.masked.failures.get(chunk.slot, (0, None))
            if failure and len(new) > sound_rows:
                failures.append((chunk, failure))
        return StepResult(
            sampled=chunks,
            tokens=accepted,
            outlooks=[],
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            failures=failures,
            forced=forced,
            not_finite=not_finite,
        )

    def _score(self, wanted: WantedRows, logits: torch.Tensor) -> Scores:
        slots = self._runner.inputs.sample_rows(len(logits)).slots
        return wanted.score(self._outcome[0], partial(self._draw.drawn_from, logits, slots))

    def _finish(self, count: int, budgeted: bool, filtered: bool) -> None:
        inputs, logits = self._runner.inputs, self._runner.logits[:count]
        rows, (tokens, counts) = inputs.sample_rows(count), self._outcome
        if self.budget and budgeted:
            self.budget.apply(logits)
        self._draw.apply(logits, rows, tokens[:count], filtered=filtered)
        accept_tokens(tokens[:count], rows, inputs.tokens, inputs.lengths, counts)
