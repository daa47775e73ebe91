"""The fields that chat and text completions share, and what they mean on the bus."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound import normalize
from tokenbus.gateway.inbound.labels import Label, labels_of
from tokenbus.gateway.openai.formats import FormatFields
from tokenbus.gateway.openai.render import View
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.records import Lifetime
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, Prompt

Verbosity = Literal["low", "medium", "high"] | None
"""A hint that only OpenAI's own models are trained to follow. It has no effect."""


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerateBody(FormatFields, kw_only=True):
    n: limits.Choices = 1
    best_of: int | None = None
    seed: int | None = None
    priority: limits.Priority = 0
    cache_salt: str | None = None
    extra_key: str | None = None
    rid: limits.Name | list[limits.Name] | None = None
    request_id: limits.Name | None = None

    temperature: limits.Temperature | None = None
    top_p: limits.Probability | None = None
    top_k: limits.TopK | None = None
    min_p: limits.Probability | None = None
    presence_penalty: limits.Penalty | None = None
    frequency_penalty: limits.Penalty | None = None
    repetition_penalty: limits.RepetitionPenalty | None = None
    logit_bias: limits.LogitBias = {}

    max_tokens: limits.TokenCount | None = None
    max_completion_tokens: limits.TokenCount | None = None
    min_tokens: limits.TokenCount = 0
    stop: limits.StopStrings = []
    stop_token_ids: limits.StopTokenIds = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True

    verbosity: Verbosity = None

    stream: bool = False
    resumable: bool = False
    background: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    echo: bool = False
    prompt_logprobs: limits.TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def lifetime(self) -> Lifetime:
        return "background" if self.background else "resumable" if self.resumable else "plain"

    def labels(self, request: GenerateReqInput) -> list[Label]:
        """SGLang names a request in `rid`, and vLLM in `request_id`."""
        prompts = len(request.prompts)
        named = labels_of(self.rid, prompts, self.n, batch=prompts * self.n > 1)
        return [*named, Label(self.request_id)] if self.request_id else named

    def shared_view(self, top_logprobs: int | None) -> View:
        return View(
            include_usage=bool(self.stream_options.include_usage) or not self.stream,
            continuous_usage=bool(self.stream_options.continuous_usage_stats),
            echo=self.echo,
            top_logprobs=top_logprobs,
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=self.return_token_ids,
            name_tokens_by_id=self.return_tokens_as_token_ids,
        )

    def request(
        self, route: str, prompts: list[Prompt], *, top_logprobs: int | None, default_max_tokens: int | None
    ) -> GenerateReqInput:
        if self.best_of not in (None, 1, self.n):
            raise invalid("best_of", "it must equal `n`, since every sampled choice is returned")
        return normalize.generate_request(
            route,
            prompts,
            self._options(top_logprobs, default_max_tokens),
            n=self.n,
            seed=self.seed,
            priority=self.priority,
            cache_salt=self.cache_salt,
            extra_key=self.extra_key,
            return_prompts=self.echo or self.return_token_ids,
        )

    def _options(self, top_logprobs: int | None, default_max_tokens: int | None) -> GenerateOptions:
        limits_given = (self.max_completion_tokens, self.max_tokens, default_max_tokens)
        max_tokens = next((limit for limit in limits_given if limit is not None), None)
        if max_tokens is not None and self.min_tokens > max_tokens:
            raise invalid("min_tokens", f"it exceeds `max_tokens`, which is {max_tokens}")
        greedy = self.top_p == 0  # The smallest nucleus still holds the likeliest token.
        return replace(
            self.thinking_options(),
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=1.0 if greedy else self.top_p,
            top_k=1 if greedy else normalize.top_k(self.top_k),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=list(self.logit_bias.items()),
            stop=normalize.stop_strings(self.stop),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            include_stop=self.include_stop_str_in_output or self.no_stop_trim,
            logprobs=self._logprobs(top_logprobs),
            output_format=self.output_format(),
        )

    def _logprobs(self, top: int | None) -> LogprobParams | None:
        if top is None and self.prompt_logprobs is None:
            return None
        of_prompt = self.echo or self.prompt_logprobs is not None
        return LogprobParams(
            top=max(top or 0, self.prompt_logprobs or 0), prompt_from=0 if of_prompt else None
        )
