"""Draws each row's token: temperature, then min-p, top-k and top-p, then seeded noise."""

import numpy as np
import torch

from tokenbus.kernels.cutoff import Filters, cutoffs
from tokenbus.kernels.gumbel import sample
from tokenbus.stages.executor.device import SlotColumn
from tokenbus.stages.executor.inputs import StepInputs
from tokenbus.stages.executor.sampling.concern import Concern
from tokenbus.stages.executor.sequence import Sequence

_COLDEST = 1e-5
"""A lower temperature is greedy: dividing by it would swamp the noise anyway, or overflow."""


class Draw(Concern):
    """Every row is drawn. The sequences that use this concern are those that need a cutoff first."""

    def __init__(self, inputs: StepInputs, vocab_size: int) -> None:
        slots, device = len(inputs.tokens), inputs.tokens.device
        super().__init__(slots)
        self._inputs = inputs
        self._vocab_size = vocab_size
        kinds = (np.float32, np.float32, np.int32, np.float32, np.int64)
        self._columns = [SlotColumn(slots, kind, device) for kind in kinds]
        *filters, self._seeds = (column.device for column in self._columns)
        self._filters = Filters(*filters)

    def _settings(self, sequence: Sequence) -> tuple[float, float, int, float]:
        params = sequence.job.sampling
        temperature = params.temperature if params.temperature >= _COLDEST else 0.0
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        return temperature, params.min_p, top_k, params.top_p

    def wanted_by(self, sequence: Sequence) -> bool:
        temperature, *filters = self._settings(sequence)
        return temperature > 0 and filters != [0, 0, 1]

    def admit(self, sequences: list[Sequence]) -> list[Sequence]:
        for sequence in sequences:
            for column, value in zip(self._columns, (*self._settings(sequence), sequence.seed), strict=True):
                column.host[sequence.slot] = value
        for column in self._columns:
            column.push()
        return super().admit(sequences)

    def apply(self, logits: torch.Tensor, out: torch.Tensor, *, filtered: bool) -> None:
        rows = self._inputs.sample_rows(len(logits))
        levels = cutoffs(logits, rows.slots, self._filters) if filtered else None
        sample(logits, rows, self._filters.temperature, self._seeds, levels, self._inputs.tokens, out)
