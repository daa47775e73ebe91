"""The options of chat and text completions, and what they mean on the bus.

The Responses and Messages APIs take them too, beside their own spellings.
"""

from collections.abc import Collection, Mapping
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.api.common import normalize
from tokenbus.gateway.api.common.normalize import Label, labels_of
from tokenbus.gateway.api.common.thinking import ThinkingFields
from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.http.json_body import json_source
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.records import Lifetime
from tokenbus.schemas.requests import ChatPrompt, GenerateOptions, GenerateReqInput, OutputFormat, Prompt

Schema = dict[str, Any] | str

Verbosity = Literal["low", "medium", "high"] | None
"""A hint that only OpenAI's own models are trained to follow. It has no effect."""

UNSET: tuple[object, ...] = (False, "", [], {})

# Options that OpenAI, vLLM or SGLang act on and we do not, each with the values that ask for nothing.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "modalities": ([], ["text"]),
    "function_call": ("none",),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    "web_search_options": (),
} | dict.fromkeys(
    (
        "allowed_token_ids",
        "audio",
        "bad_words",
        "bootstrap_host",
        "chat_template",
        "custom_logit_processor",
        "doc_split_options",
        "documents",
        "functions",
        "guided_whitespace_pattern",
        "input_ids",
        "kv_transfer_params",
        "logits_processors",
        "logprob_token_ids",
        "mm_processor_kwargs",
        "moderation",
        "prompt_embeds",
        "repetition_detection",
        "return_cached_tokens_details",
        "return_flat_raw_output_top_logprobs",
        "return_flat_raw_sampling_mask",
        "return_hidden_states",
        "return_input_ids_in_sglext",
        "return_meta_info",
        "return_output_ids_in_sglext",
        "return_prompt_token_ids",
        "return_routed_experts",
        "return_sampling_mask",
        "return_spec_tokens_details",
        "return_token_strs",
        "session_params",
        "stop_regex",
        "structural_tag",
        "suffix",
        "truncate_prompt_tokens",
        "use_beam_search",
        "watermark",
    ),
    UNSET,
)


class NamedSchema(Struct):
    schema: Schema | None = None
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Schema | None = None


class StructuredOutputs(Struct):
    json: Schema | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: object = None
    whitespace_pattern: object = None
    disable_any_whitespace: object = None
    disable_additional_properties: object = None


class FormatFields(ThinkingFields, kw_only=True):
    """The ways to ask for structured output: OpenAI's, vLLM's two and SGLang's. A request may use one.

    A struct can have only one base with fields, so a body's groups of fields form a chain.
    """

    response_format: ResponseFormat = field(default_factory=lambda: ResponseFormat("text"))
    structured_outputs: StructuredOutputs = field(default_factory=StructuredOutputs)
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None

    def output_format(self) -> OutputFormat | None:
        response, structured = self.response_format, self.structured_outputs
        for name in (
            "structural_tag",
            "whitespace_pattern",
            "disable_any_whitespace",
            "disable_additional_properties",
        ):
            if getattr(structured, name):
                raise unsupported(f"structured_outputs.{name}")
        schema = response.json_schema.schema if response.json_schema else response.schema
        if response.type == "json_schema" and schema is None:
            raise invalid("response_format", "the type `json_schema` needs `json_schema.schema`")
        any_object = response.type == "json_object" and schema is None
        candidates: list[tuple[str, Any, object]] = [
            ("response_format", "json_schema", schema if response.type != "text" else None),
            ("response_format", "json_object", "" if any_object else None),
            ("structured_outputs.json", "json_schema", structured.json),
            ("structured_outputs.json_object", "json_object", "" if structured.json_object else None),
            ("structured_outputs.regex", "regex", structured.regex),
            ("structured_outputs.choice", "choice", structured.choice),
            ("structured_outputs.grammar", "grammar", structured.grammar),
            ("guided_json", "json_schema", self.guided_json),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_grammar", "grammar", self.guided_grammar),
            ("json_schema", "json_schema", self.json_schema),
            ("regex", "regex", self.regex),
            ("ebnf", "grammar", self.ebnf),
        ]
        lenient = response.type != "text" and response.json_schema and not response.json_schema.strict
        given = [
            OutputFormat(kind=kind, source=json_source(source, param), param=param, strict=not lenient)
            for param, kind, source in candidates
            if source is not None
        ]
        if len(given) > 1:
            raise invalid(given[1].param, f"it cannot be combined with `{given[0].param}`")
        return given[0] if given else None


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
    prompt_cache_key: object = None
    """A hint for routing. One that is no string is ignored."""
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
            routing_key=self.prompt_cache_key if isinstance(self.prompt_cache_key, str) else None,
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


class TurnBody(GenerateBody, kw_only=True):
    """For a dialect that has one choice, and spells some of chat's options in its own way."""

    chat_template_kwargs: dict[str, Any] = {}

    def turn(
        self, route: str, prompt: ChatPrompt, output_format: OutputFormat | None, top_logprobs: int | None
    ) -> GenerateReqInput:
        """Agents ask for one large `max_tokens` however full the context is, so it is cut to fit."""
        asked = {"n": self.n > 1, "echo": self.echo, "prompt_logprobs": self.prompt_logprobs is not None}
        for name, is_asked in asked.items():
            if is_asked:
                raise unsupported(name, "other values than the default")
        request = self.request(route, [prompt], top_logprobs=top_logprobs, default_max_tokens=None)
        other = request.options.output_format
        if other is not None and output_format is not None:
            raise invalid(other.param, f"it cannot be combined with `{output_format.param}`")
        options = replace(request.options, output_format=output_format or other, fit_context=True)
        return replace(request, options=options)


def refuse_unsupported(
    fields: Mapping[str, object], harmless: Mapping[str, Collection[object]] = UNSUPPORTED
) -> None:
    """An unsupported option is refused, never ignored. `harmless` has the values that ask for nothing."""
    for name, value in fields.items():
        if name in harmless and value not in harmless[name]:
            raise unsupported(name)
