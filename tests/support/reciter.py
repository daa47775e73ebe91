"""A tiny model trained to give fixed replies, for tests that need a model to say a given thing."""

import json

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.stages.tokenizer.models import CALL_TOKENS, THINK_TOKENS, write_model
from tokenbus.stages.model.vocab import Vocab

TEMPLATE = "{# tools, tool_calls, <tool_call>, </think> #}<s>{{ messages[-1].content }}:"
"""The reply depends on the last message alone. The comment makes it a reasoning model with Hermes calls."""
EOS = 257


def train_reciter(folder, replies, template=TEMPLATE, special=("<|python_tag|>",)):
    """Writes a model that answers each key of `replies` with its value, under greedy sampling."""
    write_model(folder, template, added=THINK_TOKENS + CALL_TOKENS, special=special)
    tokenizer = Vocab.load(folder).tokenizer
    pairs = [
        (tokenizer.encode(f"{key}:").ids, [*tokenizer.encode(reply, add_special_tokens=False).ids, EOS])
        for key, reply in replies.items()
    ]
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = json.loads((folder / "config.json").read_text())
    model = LlamaForCausalLM(LlamaConfig(**config, **shape, bos_token_id=256, eos_token_id=EOS))
    teach(model, pairs).save_pretrained(folder)
    return folder


def teach(model, pairs):
    """Trains a model until it follows each prompt with its reply. Both are lists of ids."""
    width = max(len(prompt) + len(reply) for prompt, reply in pairs)
    ids, labels = torch.zeros(len(pairs), width, dtype=torch.long), torch.full((len(pairs), width), -100)
    for row, (prompt, reply) in enumerate(pairs):
        ids[row, : len(prompt) + len(reply)] = torch.tensor(prompt + reply)
        labels[row, len(prompt) : len(prompt) + len(reply)] = torch.tensor(reply)

    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # More are slower at this size.
    try:
        for _ in range(1000):
            logits = model(ids).logits[:, :-1].transpose(1, 2)
            losses = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="none")
            if losses.max() < 0.3:  # Every token is then likelier than all others together.
                return model
            optimizer.zero_grad()
            losses.mean().backward()
            optimizer.step()
    finally:
        torch.set_num_threads(threads)
    raise AssertionError("the model did not learn its replies")
