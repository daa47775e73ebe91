"""A model small enough for two cores, and seeded requests that use all the state a stream can have.

Its weights are `--load-format dummy`'s, so each token depends on all before it, and a takeover that got
one wrong would show. Half of its tokens are single bytes, so characters are often left incomplete.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchmarks.make_model import write_model

Json = dict[str, Any]

VOCAB = 512
THINK_END = VOCAB - 3
SHAPE = {
    "vocab_size": VOCAB,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 96,
    "head_dim": 16,
}
SHAPE["tie_word_embeddings"] = False  # or it would mostly repeat its last token
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TIMEOUT = 1.5
"""Seconds of silence after which an impatient client reconnects."""
MODEL = "toy"
LONG_TOKENS = 1900
PLANTED = "zq"
"""How a planted word begins. Twelve hexadecimal digits follow."""
PRIVATE_SHARE = 0.2

WORDS = ["river", "stone", "why", "count", "the", "blue", "naïve", "seven", "한글", "🦊", "of", "light"]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "sure": {"type": "boolean"}},
    "required": ["city", "sure"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("find", "book")]
CONSTRAINTS = [
    {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}},
    {"regex": r"([a-z]{3}-[0-9]{2};){2,4}"},
    {"tools": TOOLS, "tool_choice": "required"},
    {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "book"}}},
]


@dataclass(frozen=True)
class Request:
    path: str
    body: Json
    timeout: float | None = None
    key: str | None = None
    word: str | None = None
    """The word that is planted in its prompt."""

    @property
    def private(self) -> bool:
        return self.body.get("store") is False

    @property
    def resumable(self) -> bool:
        return bool(self.body.get("resumable") or self.body.get("background"))


def model_flags(folder: Path, max_model_len: int = 2048, dtype: str = "float64", **shape: int) -> list[str]:
    """Write the model, and return the flags that serve it. In float64, no token depends on its batch."""
    write_model("qwen3-tiny", folder, **SHAPE | shape)
    return [
        *("--model", str(folder), "--served-model-name", MODEL, "--load-format", "dummy"),
        *("--device", "cpu", "--dtype", dtype, "--max-model-len", str(max_model_len)),
        *("--reasoning-start", "<think>", "--reasoning-end", "</think>"),
        *("--reasoning-force", " Time is up.\n</think>"),
    ]


def mixed(count: int, seed: int, lifetimes: tuple[str, ...]) -> list[Request]:
    """`lifetimes` are drawn from, and may be "plain", "whole", "resumable" and "background"."""
    draw = random.Random(seed)
    return [_request(draw, draw.choice(lifetimes)) for _ in range(count)]


def steady(tokens: int, seed: int, timeout: float | None = None, **fields: object) -> Request:
    """A stream of exactly that many tokens."""
    body = {"prompt": f"Stream {seed}", "max_tokens": tokens, "ignore_eos": True, "seed": seed}
    return Request(COMPLETIONS, body | {"stream": True, "return_token_ids": True} | fields, timeout)


def marked(requests: list[Request], seed: int, keys: Sequence[str]) -> list[Request]:
    """The same, each with an API key and a planted word, and some of them private."""
    draw = random.Random(f"marks {seed}")
    return [_mark(one, draw, keys, private=draw.random() < PRIVATE_SHARE) for one in requests]


def long_requests(seed: int, keys: Sequence[str]) -> list[Request]:
    """A stream of each lifetime, both ordinary and private. Their stop string is often begun in vain."""
    draw, requests = random.Random(f"long {seed}"), []
    for lifetime in ({}, {"resumable": True}, {"background": True}):
        for private in (False, True):
            fields = {"stream_options": {"include_usage": True}, "stop": " bab!", "logprobs": 1} | lifetime
            request = steady(LONG_TOKENS, draw.getrandbits(32), TIMEOUT if lifetime else None, **fields)
            requests.append(_mark(request, draw, keys, private=private))
    return requests


def _mark(request: Request, draw: random.Random, keys: Sequence[str], *, private: bool) -> Request:
    word, body = f"{PLANTED}{draw.getrandbits(48):012x}", dict(request.body)
    if "messages" in body:
        body["messages"] = [{"role": "system", "content": word}, *body["messages"]]
    elif isinstance(prompt := body["prompt"], str):
        body["prompt"] = f"{word} {prompt}"
    else:
        body["prompt"] = [f"{word} {one}" for one in prompt]
    if private:
        body["store"] = False
    return replace(request, body=body, key=draw.choice(keys), word=word)


def _request(draw: random.Random, lifetime: str) -> Request:
    body: Json = {
        "seed": draw.getrandbits(48),
        "n": draw.choice([1, 1, 1, 1, 1, 2, 3]),
        "max_tokens": draw.randint(12, 40),
        "temperature": draw.choice([0, 0.7, 1, 1, 1.3]),
        "return_token_ids": True,
    }
    body |= draw.choice([{}, {}, {"top_p": 0.9}, {"top_k": 40}, {"min_p": 0.02}])
    if draw.random() < 0.3:
        body |= {"presence_penalty": 0.8, "frequency_penalty": 0.6, "repetition_penalty": 1.3}
    if draw.random() < 0.1:
        body["priority"] = 1
    text = " ".join(draw.choices(WORDS, k=draw.randint(1, 6)))
    path, fields = (CHAT, _chat(draw, text)) if draw.random() < 0.75 else (COMPLETIONS, _raw(draw, text))
    body |= fields
    if lifetime != "whole":
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    if lifetime in ("resumable", "background"):
        return Request(path, body | {lifetime: True}, draw.choice([TIMEOUT, None]))
    return Request(path, body)


def _chat(draw: random.Random, text: str) -> Json:
    fields: Json = {"messages": [{"role": "user", "content": text}]}
    fields["thinking_token_budget"] = draw.randint(0, 16)
    if draw.random() < 0.3:
        fields["logit_bias"] = {str(THINK_END): 5}  # so that some thinking ends by itself
    if draw.random() < 0.25:
        fields |= {"logprobs": True, "top_logprobs": draw.randint(0, 3)}
    if draw.random() < 0.2:
        return fields | draw.choice(CONSTRAINTS) | {"max_tokens": 104}
    return fields | _stops(draw)


def _raw(draw: random.Random, text: str) -> Json:
    fields: Json = {"prompt": draw.choice([text, text, [text, text[::-1]]])}
    if draw.random() < 0.4:
        fields |= {"logprobs": 2, "echo": draw.random() < 0.5}
    return fields | _stops(draw)


def _stops(draw: random.Random) -> Json:
    """The model's words are " bababa" and the like, so these span tokens, and are often begun in vain."""
    return draw.choice([{}, {"stop": ["a baba", "u babo"]}, {"stop": "o bab", "min_tokens": 8}])
