"""Tiny random models, and an engine driven directly: on the GPU where there is one."""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import LogprobParams, SamplingParams, StopParams
from tokenbus.schemas.requests import Sample, TokenizedGenerateReqInput
from tokenbus.stages.executor.loader import load_engine
from tokenbus.stages.executor.sharing.sharing import UNSHARED
from tokenbus.stages.executor.weights import DummyWeights
from tokenbus.stages.model.vocab import Vocab

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXACT_DTYPE = "bfloat16" if DEVICE == "cuda" else "float64"
"""A type in which a token does not depend on its batch."""
VOCAB = 256
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_ids = itertools.count()


def save_model(folder, family="Qwen3", **changes):
    """Write a checkpoint with a tokenizer of single bytes, and return transformers' model of it."""
    config = getattr(transformers, f"{family}Config")(**SHAPE | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    return save_network(folder, model)


def save_network(folder, model):
    weights = DummyWeights(torch.device("cpu"), torch.float32)
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights.get(name, *parameter.shape or [1]).view(parameter.shape))
    for module in model.modules():
        if type(module).__name__ in ("Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):  # These scale by 1 + weight.
            module.weight.data -= 1
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model


def make_engine(folder, markers=None, max_model_len=256, eos=(), ranks=None, sharing=UNSHARED, **settings):
    vocab = Vocab.load(folder)
    card = ModelCard(
        name="tiny",
        source=str(folder),
        vocab_size=len(vocab.pieces),
        max_model_len=max_model_len,
        eos_token_ids=eos,
        markers=markers,
        tool_format=None,
    )
    defaults = {"dtype": EXACT_DTYPE, "block_size": 16, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    defaults |= {"device": DEVICE, "num_gpu_blocks_override": max(256, max_model_len // 4)}
    return load_engine(
        Settings(**defaults | settings),
        card,
        folder,
        vocab,
        name="test",
        progress=lambda _: None,
        ranks=ranks,
        sharing=sharing,
    )


def random_tokens(count, seed, vocab=VOCAB):
    return random.Random(seed).choices(range(vocab), k=count)


def make_job(prompt, max_tokens=16, seeds=(0,), sampling=None, stop=None, **fields):
    samples = [Sample(rid=f"{next(_ids):028x}", seed=seed) for seed in seeds]
    return TokenizedGenerateReqInput(
        rid=samples[0].rid,
        route="test",
        input_ids=prompt,
        samples=samples,
        sampling=SamplingParams(**sampling or {}),
        stop=StopParams(max_tokens=max_tokens, **stop or {}),
        **fields,
    )


@dataclass
class Result:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    extras: list = field(default_factory=list)


class Recorder:
    """Steps an engine and joins each sample's rows, checking that they leave no gap and never overlap."""

    def __init__(self, engine, jobs=()):
        self.engine = engine
        self.results = defaultdict(Result)
        for job in jobs:
            engine.add(job, attempt=1)

    def step(self):
        batch = self.engine.step()
        for rid, offset, tokens, extras in zip(
            batch.rids, batch.offsets, batch.token_ids, batch.extras, strict=True
        ):
            result = self.results[rid]
            assert offset == len(result.tokens)
            result.tokens += tokens
            if extras:
                result.extras.append(extras)
                result.logprobs += extras.logprobs
                result.prompt_logprobs += extras.prompt_logprobs

    def finish(self):
        while self.engine.busy:
            self.step()
        assert self.engine.stats().kv_blocks_used == 0
        return self.results


def run(engine, jobs):
    """The result of every sample of `jobs`, run together."""
    results = Recorder(engine, jobs).finish()
    return [results[sample.rid] for job in jobs for sample in job.samples]


def same_bits(values, device=DEVICE):
    return pytest.approx(values, rel=0, abs=0 if device == "cuda" else 1e-9)


def worst_error(engine, reference):
    """The largest gap between any logprob of two sequences that run together and transformers' own."""
    everything = LogprobParams(token_ids=list(range(VOCAB)), prompt_from=0)
    prompts = [random_tokens(70, seed=1), random_tokens(45, seed=2)]
    results = run(engine, [make_job(prompt, 8, logprobs=everything) for prompt in prompts])
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        ours = [[entry.logprob for entry in at.chosen] for at in result.prompt_logprobs[1:] + result.logprobs]
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + result.tokens[:-1]]), use_cache=False).logits[0]
        errors.append((torch.tensor(ours) - logits.log_softmax(1)).abs().max())
    return torch.stack(errors).max().item()
