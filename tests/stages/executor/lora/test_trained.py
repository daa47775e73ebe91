"""A real model, and an adapter that is trained here to give one answer."""

from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.stages.executor.harness import make_engine, make_job, run
from tests.stages.executor.lora.adapters import EVERY, logprobs
from tests.support.servers import MODEL
from tokenbus.infra.settings import Settings
from tokenbus.schemas.params import LogprobParams
from tokenbus.stages.model.checkpoint import fetch

QUESTION, ANSWER = "The capital of France is", " a bus full of tokens."


def test_a_trained_adapter_matches_peft_beside_the_base_model(tmp_path):
    folder = Path(fetch(Settings(model=MODEL), weights=True))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt, answer = (tokenizer.encode(text) for text in (QUESTION, ANSWER))
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=EVERY))
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 2e-3)
    labels = torch.tensor([[-100] * len(prompt) + answer])
    for _ in range(8):
        optimizer.zero_grad()
        model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
    model.eval().save_pretrained(tmp_path)

    engine = make_engine(folder, dtype="float32", enable_lora=True, lora_modules={"bus": str(tmp_path)})
    fields = {"sampling": {"temperature": 0}, "logprobs": LogprobParams()}
    jobs = [
        make_job(prompt, len(answer), adapter=one, **fields) for one in (*engine.worker.adapters.named, None)
    ]
    adapted, plain = run(engine, jobs)

    def assert_matches(result):
        exact = logprobs(model, prompt + result.tokens)[len(prompt) - 1 : -1].max(-1)
        assert result.tokens == exact.indices.tolist()
        assert [one.token.logprob for one in result.logprobs] == pytest.approx(
            exact.values.tolist(), abs=1e-3
        )

    assert_matches(adapted)
    with model.disable_adapter():
        assert_matches(plain)
    assert tokenizer.decode(adapted.tokens) == ANSWER
    assert "Paris" in tokenizer.decode(plain.tokens)
