"""Compares our logprobs in bfloat16, and transformers' own, with transformers' in float32.

    python benchmarks/accuracy.py qwen3.5-9b

transformers draws the weights, so the device must hold them in float32, and the temporary folder in bfloat16.
The server samples a reply to each prompt, and transformers scores the same tokens. Other flags go to
`tokenbus serve`.
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

import torch
from make_model import SHAPES, write_model
from transformers import AutoConfig, AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.servers import Server

PROMPTS, INPUT, OUTPUT = 4, 768, 256


def save_random_model(shape, folder, device):
    write_model(shape, folder)
    config = AutoConfig.from_pretrained(folder).get_text_config()
    torch.manual_seed(0)
    with torch.device(device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def sample(server):
    """The tokens of each prompt and its reply, and the logprobs of all but the first."""
    rng = random.Random(0)
    prompts = [rng.choices(range(1000, 30_000), k=INPUT) for _ in range(PROMPTS)]
    body = {"prompt": prompts, "max_tokens": OUTPUT, "ignore_eos": True, "seed": 0}
    body |= {"echo": True, "logprobs": 0, "return_token_ids": True}
    choices = server.http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
    tokens = [prompt + choice["token_ids"][-OUTPUT:] for prompt, choice in zip(prompts, choices, strict=True)]
    return torch.tensor(tokens), torch.tensor(
        [choice["logprobs"]["token_logprobs"][1:] for choice in choices]
    )


@torch.inference_mode()
def score(folder, dtype, device, tokens):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)
    logprobs = [
        model(row[None, :-1]).logits[0].float().log_softmax(-1).gather(1, row[1:, None])[:, 0]
        for row in tokens.to(device)
    ]
    return torch.stack(logprobs).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shape", choices=SHAPES, metavar="shape", help="one of make_model.py's")
    parser.add_argument("--device", default="cuda")
    arguments, others = parser.parse_known_args()
    flags = ("--device", arguments.device, "--dtype", "bfloat16", "--max-model-len", INPUT + OUTPUT, *others)
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(arguments.shape, Path(folder), arguments.device)
        torch.cuda.empty_cache()
        with Server("--model", folder, *flags) as server:
            tokens, ours = sample(server)
        theirs = score(folder, torch.bfloat16, arguments.device, tokens)
        exact = score(folder, torch.float32, arguments.device, tokens)
    for name, logprobs in ("tokenbus", ours), ("transformers", theirs):
        prompt, reply = (logprobs - exact).abs().tensor_split([INPUT - 1], dim=1)
        print(f"{name}: a mean error of {prompt.mean():.4f} in prompts, and {reply.mean():.4f} in replies")


if __name__ == "__main__":
    main()
