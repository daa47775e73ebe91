"""The body of /generate, and the one request that it becomes. A list has a value for each prompt."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.errors import invalid, missing
from tokenbus.gateway.inbound import normalize
from tokenbus.gateway.pipelines.adapters import Adapters
from tokenbus.gateway.sglang.images import with_images
from tokenbus.gateway.sglang.logprobs import LogprobFields
from tokenbus.gateway.sglang.sampling import SamplingParams
from tokenbus.gateway.sglang.sessions.params import Name, SessionParams
from tokenbus.gateway.sglang.spread import Spread
from tokenbus.gateway.sglang.vectors import HiddenStates, embeds_prompts, with_states
from tokenbus.gateway.sglang.view import PromptView, View
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.records import Lifetime
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, Prompt, Terms


class Call(NamedTuple):
    request: GenerateReqInput
    view: View
    sessions: Sequence[SessionParams | None]


class GenerateBody(LogprobFields, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[limits.TokenId | list[limits.TokenId]] | None = None
    input_embeds: list[Any] | None = None
    image_data: Any = None
    sampling_params: dict[str, Any] | list[dict[str, Any] | None] = {}
    session_params: SessionParams | list[SessionParams | None] | None = None

    rid: Name | list[Name] | None = None
    priority: limits.Priority | list[limits.Priority | None] | None = None
    routing_key: str | list[str | None] | None = None
    cache_salt: str | list[str | None] | None = None
    extra_key: str | list[str | None] | None = None
    """SGLang's older name for a part of the cache's key."""
    lora_path: str | list[str | None] | None = None
    """An adapter's name."""

    return_prompt_token_ids: bool = False
    return_hidden_states: HiddenStates | list[HiddenStates] = False

    stream: bool = False
    background: bool = False
    resumable: bool = False

    @property
    def lifetime(self) -> Lifetime:
        if self.background:
            return "background"
        return "resumable" if self.resumable else "plain"

    def adapters(self, loaded: Adapters, of_model: Adapter | None) -> Adapter | list[Adapter | None] | None:
        def find(name: str | None) -> Adapter | None:
            if name and of_model and name != of_model.name:
                raise invalid("lora_path", "it conflicts with `model`")
            return loaded.named(name, "lora_path") if name else of_model

        return [*map(find, self.lora_path)] if isinstance(self.lora_path, list) else find(self.lora_path)

    def translate(
        self, route: str, adapters: Adapter | list[Adapter | None] | None, *, incremental: bool
    ) -> Call:
        prompts, batch = self._prompts()
        prompts = with_images(prompts, self.image_data, batch=batch)
        each = Spread(len(prompts))
        params, options = zip(*self._sampling(each), strict=True)
        if any(one.n != params[0].n for one in params):
            raise invalid("sampling_params.n", "it must be the same for every prompt")
        logprobs = self.logprobs(each)
        if self.input_embeds and any(one and one.prompt_from is not None for one in logprobs):
            raise invalid("logprob_start_len", "`input_embeds` has no tokens to score, so it must be -1")
        states: list[HiddenStates] = each("return_hidden_states", self.return_hidden_states)
        if any(wanted and one.max_tokens == 0 for wanted, one in zip(states, options, strict=True)):
            raise invalid("return_hidden_states", "it needs a `max_new_tokens` of at least 1")
        own = zip(options, map(with_states, logprobs, states), each("lora_path", adapters), strict=True)
        terms = self._terms(
            each, params, [replace(one, logprobs=its, adapter=adapter) for one, its, adapter in own]
        )
        request = normalize.request_on_terms(
            route, prompts, terms, n=params[0].n, return_prompts=self.return_prompt_token_ids
        )
        view = View(
            array=batch or request.n > 1,
            names=self.rid if self.rid is None or isinstance(self.rid, str) else each.listed("rid", self.rid),
            prompts=[
                PromptView(interval=one.stream_interval, logprobs=wanted, hidden_states=its_states)
                for one, wanted, its_states in zip(params, logprobs, states, strict=True)
            ],
            token_texts=self.return_text_in_logprobs,
            prompt_ids=self.return_prompt_token_ids,
            incremental=incremental,
        )
        if isinstance(view.names, list) and len(set(view.names)) < len(view.names):
            raise invalid("rid", "two prompts have the same one")
        return Call(request, view, each("session_params", self.session_params))

    def _prompts(self) -> tuple[list[Prompt], bool]:
        """And whether they came as a list."""
        given = [name for name in ("text", "input_ids", "input_embeds") if getattr(self, name) is not None]
        if not given:
            raise missing("text", "One of `text`, `input_ids` and `input_embeds` is required.")
        if len(given) > 1:
            raise invalid(given[1], f"it cannot be combined with `{given[0]}`")
        name, value = given[0], getattr(self, given[0])
        if value == [] and name == "input_ids" and self.session_params:  # The turn adds nothing.
            return normalize.raw_prompts(value, name, add_special_tokens=True), False
        if value == []:
            raise invalid(name, "it is empty")
        if name == "input_embeds":
            if self.return_prompt_token_ids:
                raise invalid("return_prompt_token_ids", "`input_embeds` has no tokens")
            return embeds_prompts(value)
        batch = isinstance(value, list) and not isinstance(value[0], int)
        return normalize.raw_prompts(value, name, add_special_tokens=True), batch

    def _sampling(self, each: Spread) -> list[tuple[SamplingParams, GenerateOptions]]:
        def read(given: dict[str, Any] | None) -> tuple[SamplingParams, GenerateOptions]:
            params = SamplingParams.read(given or {})
            return params, params.options(self)

        if isinstance(self.sampling_params, dict):
            return [read(self.sampling_params)] * each.size
        return [read(given) for given in each.listed("sampling_params", self.sampling_params)]

    def _terms(
        self, each: Spread, params: Sequence[SamplingParams], options: Sequence[GenerateOptions]
    ) -> list[Terms]:
        return [
            Terms(
                options=its_options,
                seed=normalize.seed_for(its_params.sampling_seed),
                priority=priority or 0,
                cache_salt=normalize.cache_key(salt, extra),
                routing_key=key,
            )
            for its_options, its_params, priority, salt, extra, key in zip(
                options,
                params,
                each("priority", self.priority),
                each.hashed("cache_salt", self.cache_salt),
                each.hashed("extra_key", self.extra_key),
                each.hashed("routing_key", self.routing_key),
                strict=True,
            )
        ]
