"""Resolves how long a request may think. `schemas.thinking` has the rule that enforces it."""

from msgspec.structs import replace

from tokenbus.infra.settings import Settings
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import INT32_MAX, Phrase, ThinkingParams
from tokenbus.schemas.requests import ChatPrompt, GenerateOptions, Prompt
from tokenbus.stages.formats import ToolFormat
from tokenbus.stages.tokenizer.prompts import EncodedPrompt
from tokenbus.stages.tokenizer.validation import Refusal

SWITCHES = ("enable_thinking", "thinking")
MAX_ANSWER_ROOM = 1024


class ThinkingBudgets:
    def __init__(self, settings: Settings, markers: Markers | None, form: ToolFormat | None) -> None:
        self._template_efforts = form.efforts if form else {}
        self._default_variables = settings.default_chat_template_kwargs
        self._markers = markers
        self._default = settings.thinking_token_budget
        self._min_answer_tokens = settings.min_answer_tokens
        self._has_own_phrase = settings.reasoning_force is not None
        # A budget of 0 ends the thinking of a model whose template has no switch.
        self._efforts = settings.reasoning_effort_budgets | {"none": 0}

    def budget(self, options: GenerateOptions) -> int:
        effort, budget = options.reasoning_effort, options.thinking_budget
        if effort is not None and effort not in self._efforts:
            raise Refusal(f"reasoning_effort must be one of {', '.join(self._efforts)}.", "reasoning_effort")
        if self._markers is None and budget is not None and budget > 0:
            param = options.thinking_budget_param
            raise Refusal(f"{param} needs a reasoning model, and this server has no thinking markers.", param)
        if budget is None:
            budget = self._default if effort is None else self._efforts[effort]
        if budget < -1:
            raise Refusal("thinking_token_budget must be at least -1.", "thinking_token_budget")
        return INT32_MAX if budget == -1 else min(budget, INT32_MAX)

    def with_switches(self, prompt: Prompt, options: GenerateOptions) -> Prompt:
        """Tells a chat's template whether and how hard to think, unless the request's own variables do.

        The server's default variables yield to both.
        """
        if not isinstance(prompt, ChatPrompt):
            return prompt
        effort, switch = options.reasoning_effort, options.enable_thinking
        variables: dict[str, object] = {}
        if effort is not None and not (effort == "none" and options.thinking_budget):
            switch = effort != "none"
            if effort in self._template_efforts:
                variables["reasoning_effort"] = self._template_efforts[effort]
        if switch is not None and prompt.template_kwargs.keys().isdisjoint(SWITCHES):
            variables |= dict.fromkeys(SWITCHES, switch)
        variables |= prompt.template_kwargs
        # The template may read either name of the switch, so a request that sets one overrides both.
        overridden = () if variables.keys().isdisjoint(SWITCHES) else SWITCHES
        defaults = {name: value for name, value in self._default_variables.items() if name not in overridden}
        return replace(prompt, template_kwargs=defaults | variables)

    def params(
        self, options: GenerateOptions, prompt: EncodedPrompt, max_tokens: int, chat: ChatPrompt | None
    ) -> ThinkingParams | None:
        budget, markers = self.budget(options), self._markers
        if markers is None or (chat and _continues_call(chat, prompt, markers)):
            return None
        answer = self._answer_room(options, chat, budget, max_tokens)
        phrase = self._phrase(markers, budget, max_tokens - answer)
        end = len(prompt.ids) + max_tokens
        return ThinkingParams(
            scan_from=prompt.scan_from,
            answer_from=prompt.answer_from,
            budget=budget,
            close_at=max(end - answer - len(markers.phrase(phrase)), 0) if answer else INT32_MAX,
            phrase=phrase,
            switched_off=chat is not None and any(chat.template_kwargs.get(key) is False for key in SWITCHES),
        )

    def _answer_room(
        self, options: GenerateOptions, chat: ChatPrompt | None, budget: int, max_tokens: int
    ) -> int:
        """A chat that limits its thinking, or says what its answer must be, is taken to want an answer."""
        for given in (options.min_answer_tokens, self._min_answer_tokens):
            if given is not None:
                return given
        wants_answer = chat is not None and (
            budget < INT32_MAX
            or options.reasoning_effort is not None
            or options.output_format is not None
            or chat.tool_choice == "required"
        )
        return min(-(-max_tokens // 4), MAX_ANSWER_ROOM) if wants_answer else 0

    def _phrase(self, markers: Markers, budget: int, room: int) -> Phrase:
        if self._has_own_phrase:
            return "force"
        return "sentence" if budget and len(markers.start) + len(markers.sentence) <= room else "brief"


def _continues_call(chat: ChatPrompt, prompt: EncodedPrompt, markers: Markers) -> bool:
    """A message that has begun a tool call is past its thinking."""
    if not markers.tool or not chat.tools or chat.tool_choice == "none":
        return False
    ids, opener = prompt.ids[prompt.scan_from :], list(markers.tool)
    return any(ids[at : at + len(opener)] == opener for at, token in enumerate(ids) if token == opener[0])
