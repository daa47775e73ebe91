"""Compiles the kernels that run outside graphs, so that no request has to wait for one."""

import torch

from tokenbus.kernels.logits import mask_tokens
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import LogprobParams, SamplingParams, StopParams, ThinkingParams
from tokenbus.schemas.requests import Sample, TokenizedGenerateReqInput
from tokenbus.stages.executor.engine import Engine


def exercise_options(engine: Engine, card: ModelCard, logits: torch.Tensor) -> None:
    prompt_len = min(card.max_model_len // 2, 4)
    job = TokenizedGenerateReqInput(
        rid="",
        route="",
        input_ids=[0] * prompt_len,
        samples=[Sample(rid="", seed=0)],
        sampling=SamplingParams(top_k=2, presence_penalty=1, logit_bias=[(0, 1)]),
        stop=StopParams(max_tokens=prompt_len),
        thinking=ThinkingParams(budget=0),
        logprobs=LogprobParams(top=2, prompt_from=0),
    )
    engine.add(job, attempt=0)
    while engine.busy:
        engine.step()
    masks = logits.new_zeros(1, -(-card.vocab_size // 32), dtype=torch.int32)
    mask_tokens(logits, masks.new_zeros(1), masks)
