"""The workloads. Prompts are drawn anew for every run, so that no prefix cache can help."""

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

    @property
    def thinks(self) -> bool:
        return "thinking_token_budget" in self.options

    def bodies(self, prompt_end: list[int], fields: Json) -> list[Json]:
        """Requests for /v1/completions. `fields` override the workload's own."""
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        common = {"max_tokens": self.output_tokens, "ignore_eos": True} | stream | self.options | fields
        drawn = self.prompt_tokens - len(prompt_end)
        return [
            {"prompt": random.choices(PROMPT_IDS, k=drawn) + prompt_end} | common
            for _ in range(self.requests)
        ]


_WARM: Json = {"temperature": 0.6}
_NUCLEUS: Json = _WARM | {"top_k": 20, "top_p": 0.95}

WORKLOADS = {
    "solo": Workload(1, 3, 128, 512, _WARM),
    "chat": Workload(64, 256, 1024, 256, _WARM),
    "reasoning": Workload(256, 256, 256, 1024, _NUCLEUS),
    "budget": Workload(256, 256, 256, 1024, _NUCLEUS | {"thinking_token_budget": 512}),
    "prefill": Workload(16, 64, 8192, 16, _WARM),
    "cpu-solo": Workload(1, 3, 64, 128, _WARM),
    "cpu-batch": Workload(16, 32, 128, 64, _WARM),
}
