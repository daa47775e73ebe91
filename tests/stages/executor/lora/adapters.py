"""Adapters that PEFT writes, and PEFT's own model of each."""

import copy
import zlib

import torch
from peft import LoraConfig, get_peft_model

EVERY = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(base, folder, seed=None, **config):
    """Its weights are random, and strong enough to change the tokens."""
    torch.manual_seed(zlib.crc32((seed or folder.name).encode()))
    defaults = {"r": 4, "lora_alpha": 8, "target_modules": EVERY, "init_lora_weights": False}
    model = get_peft_model(copy.deepcopy(base), LoraConfig(**defaults | config)).eval()
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.requires_grad_(False)


@torch.no_grad()
def logprobs(model, ids):
    """Row i has the distribution of the token after `ids[i]`."""
    return model(input_ids=torch.tensor([ids])).logits[0].double().log_softmax(-1)


def assert_greedy(model, prompt, output):
    assert output
    assert logprobs(model, prompt + output)[len(prompt) - 1 : -1].argmax(-1).tolist() == output
