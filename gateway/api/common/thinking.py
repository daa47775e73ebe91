"""The thinking options, in every spelling that clients send. Every API that generates reads them here.

They come down to three: a switch, an effort and a budget. The spellings of each must agree.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct, field

from tokenbus.gateway import limits
from tokenbus.gateway.api.common.normalize import agreed
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.requests import GenerateOptions

Budget = int | float | None


class Thinking(Struct):
    """Anthropic's object."""

    type: Literal["enabled", "adaptive", "disabled"] | None = None
    budget_tokens: Budget = None
    display: str | None = None


class Reasoning(Struct):
    """OpenAI's object, with the fields that OpenRouter adds."""

    effort: str | None = None
    mode: str | None = None
    max_tokens: Budget = None
    enabled: bool | None = None
    exclude: bool | None = None


class CustomParams(Struct):
    """SGLang's object."""

    thinking_budget: Budget = None


class ThinkingFields(Struct, kw_only=True):
    thinking_token_budget: Budget = None
    thinking_budget_tokens: Budget = None
    thinking_budget: Budget = None
    max_thinking_tokens: Budget = None
    custom_params: CustomParams = field(default_factory=CustomParams)
    thinking: Thinking = field(default_factory=Thinking)
    reasoning: Reasoning = field(default_factory=Reasoning)
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool = True
    min_answer_tokens: limits.TokenCount | None = None

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude and self.thinking.display != "omitted"

    def thinking_options(self, more_budgets: Mapping[str, Budget] | None = None) -> GenerateOptions:
        """`more_budgets` has the spellings of the budget that are outside these fields."""
        if self.reasoning.mode not in (None, "standard"):
            raise unsupported("reasoning.mode", "other values than `standard`")
        budget_param, budget = self._budget(more_budgets or {})
        efforts = {"reasoning.effort": self.reasoning.effort, "reasoning_effort": self.reasoning_effort}
        effort_param, effort = agreed(efforts) or ("", None)
        switches = {
            "enable_thinking": self.enable_thinking,
            "reasoning.enabled": self.reasoning.enabled,
            "thinking.type": None if self.thinking.type is None else self.thinking.type != "disabled",
        }
        switch_param, on = agreed(switches) or ("", None)
        if switch_param in ("enable_thinking", "reasoning.enabled"):  # `thinking.type` gives way instead.
            if on and effort == "none":
                raise invalid(switch_param, f"it conflicts with `{effort_param}`")
            if not on:
                budget = None  # Clients leave their budget in place when they turn thinking off.
        if on is False:
            effort = "none"
        elif self.reasoning.max_tokens:
            on = True  # As at OpenRouter.
        return GenerateOptions(
            thinking_budget=budget,
            thinking_budget_param=budget_param,
            reasoning_effort=effort,
            enable_thinking=True if on and (effort != "none" or budget) else None,
            min_answer_tokens=self.min_answer_tokens,
        )

    def _budget(self, more: Mapping[str, Budget]) -> tuple[str, int | None]:
        """The budget's name in this request, and its value."""
        spellings = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget_tokens": self.thinking_budget_tokens,
            "thinking_budget": self.thinking_budget,
            "max_thinking_tokens": self.max_thinking_tokens,
            "custom_params.thinking_budget": self.custom_params.thinking_budget,
            "thinking.budget_tokens": self.thinking.budget_tokens,
            "reasoning.max_tokens": self.reasoning.max_tokens,
            **more,
        }
        if (given := agreed(spellings)) is None:
            return "thinking_token_budget", None
        name, budget = given
        if budget < -1 or budget != int(budget):
            raise invalid(name, "expected a whole number of tokens, or -1 for no limit")
        return name, min(int(budget), INT32_MAX)
