"""Prompts with vectors or images: which rows of a step take those in place of their tokens' embeddings."""

import numpy as np
import torch

from tokenbus.stages.executor.device import upload
from tokenbus.stages.executor.inputs import StepRows
from tokenbus.stages.executor.sequence import Sequence
from tokenbus.stages.executor.vision.encoder import TileEncoder

Given = list[tuple[int, torch.Tensor]]
"""A row of the forward pass, and the vectors of the rows from there on."""


class InputEmbeds:
    def __init__(self, slots: int, device: torch.device, images: TileEncoder | None) -> None:
        self._used = np.zeros(slots, bool)
        self._device = device
        self._images = images

    def given(self, admitted: list[Sequence], rows: StepRows) -> Given:
        for sequence in admitted:
            self._used[sequence.slot] = bool(sequence.job.input_embeds or sequence.job.tiles)
        given: Given = []
        for index in self._used[rows.slots].nonzero()[0].tolist():
            chunk = rows.chunks[index]
            if self._images and chunk.sequence.job.tiles:
                given += self._images.given(chunk, int(rows.first_rows[index]))
            elif (count := min(chunk.length, chunk.sequence.prompt_len - chunk.start)) > 0:
                vectors = np.frombuffer(chunk.sequence.embeds(chunk.start, chunk.start + count), "<f4")
                on_device = upload(vectors.reshape(count, -1), self._device, np.float32)
                given.append((int(rows.first_rows[index]), on_device))
        return given
