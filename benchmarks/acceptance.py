"""Tokens a step with a real draft model, beside what the same model's greedy drafts get.

    python benchmarks/acceptance.py HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM2-135M-Instruct

Every step makes the same number of drafts, so the figures depend on the two models and not on the device.
"""

import argparse
from functools import partial
from unittest import mock

from transformers import AutoTokenizer

from tokenbus.infra.settings import Settings, SpeculativeConfig
from tokenbus.schemas.params import SamplingParams, StopParams
from tokenbus.schemas.requests import Sample, TokenizedGenerateReqInput
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.model.checkpoint import fetch
from tokenbus.stages.model.config import load_card
from tokenbus.stages.model.vocab import Vocab

PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
    "Write a short poem about autumn.",
    "What is the difference between a virus and a bacterium?",
    "How do I cook rice?",
    "Summarize the plot of Romeo and Juliet.",
    "A train covers 180 km in 2.5 hours. What is its average speed?",
    "Write an email that asks my manager for a day off.",
    "Explain what a hash table is.",
    "Plan a weekend in Lisbon.",
    "What caused the French Revolution?",
    "Tell me a story about a lost dog.",
    "Write an SQL query for the five customers with the most orders.",
    "How does compound interest work?",
    "Suggest a workout for a beginner.",
    "What are the pros and cons of working from home?",
    "My laptop will not turn on. What should I try?",
    "Describe the water cycle to a child.",
    "Recommend some science fiction novels, and say why.",
]


def generate(engine, card, prompts, temperature, max_tokens):
    """Returns the outputs, and their tokens a step. A first token comes from the prefill, and is left out."""
    outputs, steps = {}, 0
    for seed, prompt in enumerate(prompts):
        job = TokenizedGenerateReqInput(
            rid=str(seed),
            route="direct",
            input_ids=prompt,
            samples=[Sample(rid=str(seed), seed=seed)],
            sampling=SamplingParams(temperature=temperature),
            stop=StopParams(max_tokens=max_tokens, eos_token_ids=list(card.eos_token_ids)),
        )
        engine.add(job, attempt=0)
    while engine.busy:
        batch = engine.step()
        for rid, offset, tokens in zip(batch.rids, batch.offsets, batch.token_ids, strict=True):
            outputs.setdefault(rid, []).extend(tokens)
            steps += offset > 0
    return outputs, sum(len(tokens) - 1 for tokens in outputs.values()) / steps


def draw_greedily(logits, rows, out):
    out.copy_(logits.argmax(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("draft")
    parser.add_argument("--drafts", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    config = SpeculativeConfig(
        method="draft_model", model=arguments.draft, num_speculative_tokens=arguments.drafts
    )
    settings = Settings(
        model=arguments.model,
        speculative_config=config,
        max_model_len=512,
        dtype=arguments.dtype,
        enforce_eager=True,
    )
    vocab = Vocab.load(folder := fetch(settings, weights=True))
    card = load_card(settings, folder, vocab)
    engine = load_engine(settings, card, folder, vocab, name="direct", progress=lambda _: None)
    engine.scheduler.drafts.choose = lambda *_: arguments.drafts
    render = partial(AutoTokenizer.from_pretrained(folder).apply_chat_template, add_generation_prompt=True)
    prompts = [render([{"role": "user", "content": prompt}])["input_ids"] for prompt in PROMPTS]
    run = partial(generate, engine, card, prompts, max_tokens=arguments.max_tokens)

    print(f"temperature 0: {run(0)[1]:.2f} tokens a step, with drafts that are greedy too", flush=True)
    outputs, shared = run(0.7)
    with mock.patch.object(engine.worker.sampler, "draw_drafts", draw_greedily):
        others, greedy = run(0.7)
    equal = sum(outputs[rid] == others[rid] for rid in outputs)
    print(f"temperature 0.7: {shared:.2f} with the model's noise, and {greedy:.2f} with greedy drafts")
    print(f"{equal} of {len(outputs)} outputs are the same with both")


if __name__ == "__main__":
    main()
