"""Resolves how long a request may think. `schemas.thinking` has the rule that enforces it."""

import re

from msgspec.structs import replace

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import INT32_MAX, ThinkingParams
from tokenbus.schemas.requests import ChatPrompt, GenerateOptions, Prompt
from tokenbus.stages.tokenizer.encoded import EncodedPrompt
from tokenbus.stages.tokenizer.refusal import Refusal

SWITCHES = ("enable_thinking", "thinking")


class Budgets:
    def __init__(self, settings: Settings, markers: Markers | None) -> None:
        self._markers = markers
        self._default = settings.thinking_token_budget
        self._min_answer_tokens = settings.min_answer_tokens
        # A budget of 0 ends the thinking of a model whose template has no switch.
        self._efforts = _parse_efforts(settings.reasoning_effort_budgets) | {"none": 0}

    def budget(self, options: GenerateOptions) -> int:
        effort, budget = options.reasoning_effort, options.thinking_budget
        if effort is not None and effort not in self._efforts:
            raise Refusal(f"reasoning_effort must be one of {', '.join(self._efforts)}.", "reasoning_effort")
        if self._markers is None and budget is not None:
            param = options.thinking_budget_param
            raise Refusal(f"{param} needs a reasoning model, and this server has no thinking markers.", param)
        if budget is None:
            budget = self._default if effort is None else self._efforts[effort]
        if budget < -1:
            raise Refusal("thinking_token_budget must be at least -1.", "thinking_token_budget")
        return INT32_MAX if budget == -1 else min(budget, INT32_MAX)

    @staticmethod
    def with_switches(prompt: Prompt, options: GenerateOptions) -> Prompt:
        """Tells a chat's template of the effort, unless the request's own variables do."""
        effort = options.reasoning_effort
        if (
            not isinstance(prompt, ChatPrompt)
            or effort is None
            or (effort == "none" and options.thinking_budget)
        ):
            return prompt
        return replace(
            prompt, template_kwargs=dict.fromkeys(SWITCHES, effort != "none") | prompt.template_kwargs
        )

    def params(
        self, options: GenerateOptions, prompt: EncodedPrompt, max_tokens: int, chat: ChatPrompt | None
    ) -> ThinkingParams | None:
        budget, markers = self.budget(options), self._markers
        if markers is None or (chat and _holds(prompt.ids[prompt.scan_from :], markers.tool)):
            return None  # A turn that has begun a tool call is past its thinking.
        answer = self._min_answer_tokens if options.min_answer_tokens is None else options.min_answer_tokens
        close_at = max(len(prompt.ids) + max_tokens - answer - len(markers.force), 0) if answer else INT32_MAX
        off = chat is not None and any(chat.template_kwargs.get(switch) is False for switch in SWITCHES)
        return ThinkingParams(scan_from=prompt.scan_from, budget=budget, close_at=close_at, switched_off=off)


def _holds(ids: list[int], marker: tuple[int, ...]) -> bool:
    starts = (start for start, token in enumerate(ids) if marker and token == marker[0])
    return any(tuple(ids[start : start + len(marker)]) == marker for start in starts)


def _parse_efforts(table: str) -> dict[str, int]:
    efforts = {}
    for entry in filter(str.strip, table.split(",")):
        if not (match := re.fullmatch(r"\s*([\w-]+)\s*=\s*(-1|\d+)\s*", entry)):
            raise StartupError(
                f"--reasoning-effort-budgets takes entries like low=1024,high=-1, not {entry!r}."
            )
        efforts[match[1]] = int(match[2])
    return efforts
