"""The workloads. Prompts are drawn anew for every run, so only a conversation's own prefixes are cached."""

import random
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

PROMPT_IDS = range(1000, 30_000)
"""Ordinary tokens in every common vocabulary."""


@dataclass(frozen=True)
class Workload:
    streams: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    options: Json
    turns: int = 1
    """Each request is a conversation of this many, and each turn adds `prompt_tokens` to the prompt."""
    shared_tokens: int = 0
    """Every prompt begins with the same ones."""

    @property
    def thinks(self) -> bool:
        return "thinking_token_budget" in self.options

    def bodies(self, prompt_end: list[int], fields: Json) -> list[Json]:
        """Requests for /v1/completions, by conversation. `fields` override the workload's own."""
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        common = {"max_tokens": self.output_tokens, "ignore_eos": True} | stream | self.options | fields
        shared, bodies = random.choices(PROMPT_IDS, k=self.shared_tokens), []
        for _ in range(self.requests):
            prompt = shared
            for _ in range(self.turns):
                prompt = (
                    prompt + random.choices(PROMPT_IDS, k=self.prompt_tokens - len(prompt_end)) + prompt_end
                )
                bodies.append({"prompt": prompt} | common)
        return bodies


_WARM: Json = {"temperature": 0.6}
_NUCLEUS: Json = _WARM | {"top_k": 20, "top_p": 0.95}

WORKLOADS = {
    "solo": Workload(1, 3, 128, 512, _WARM),
    "chat": Workload(64, 256, 1024, 256, _WARM),
    "think": Workload(64, 64, 256, 1024, _NUCLEUS),
    "reasoning": Workload(256, 256, 256, 1024, _NUCLEUS),
    "budget": Workload(256, 256, 256, 1024, _NUCLEUS | {"thinking_token_budget": 512}),
    "long": Workload(24, 24, 12_288, 512, _NUCLEUS),
    "agent": Workload(32, 32, 768, 128, _NUCLEUS, turns=6, shared_tokens=4096),
    "prefill": Workload(16, 64, 8192, 16, _WARM),
    "cpu-solo": Workload(1, 3, 64, 128, _WARM),
    "cpu-batch": Workload(16, 32, 128, 64, _WARM),
}
