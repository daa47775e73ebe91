"""Prompts that come as vectors: which rows of a step take them in place of their tokens' embeddings."""

import numpy as np
import torch

from tokenbus.stages.executor.device import upload
from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.sequence import Sequence

Given = list[tuple[int, torch.Tensor]]
"""A row of the forward pass, and the vectors of the rows from there on."""


class InputEmbeds:
    def __init__(self, slots: int, device: torch.device) -> None:
        self._used = np.zeros(slots, bool)
        self._device = device

    def given(self, admitted: list[Sequence], rows: StepRows) -> Given:
        for sequence in admitted:
            self._used[sequence.slot] = bool(sequence.job.input_embeds)
        given = []
        for index in self._used[rows.slots].nonzero()[0].tolist():
            chunk = rows.chunks[index]
            if (count := min(chunk.length, chunk.sequence.prompt_len - chunk.start)) > 0:
                vectors = np.frombuffer(chunk.sequence.embeds(chunk.start, chunk.start + count), "<f4")
                on_device = upload(vectors.reshape(count, -1), self._device, np.float32)
                given.append((int(rows.first_rows[index]), on_device))
        return given
