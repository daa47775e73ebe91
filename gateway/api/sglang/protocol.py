"""The body of /generate, and the one request that it becomes. A list has a value for each prompt."""

import re
from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import numpy as np
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.api.common import normalize
from tokenbus.gateway.api.common.thinking import CustomParams, ThinkingFields
from tokenbus.gateway.api.sglang.render import (
    HiddenStates,
    PromptView,
    View,
)
from tokenbus.gateway.errors import invalid, missing, unsupported
from tokenbus.gateway.http.json_body import json_source, parse, present
from tokenbus.gateway.limits import MAX_NAME_LENGTH, MAX_PROMPTS
from tokenbus.gateway.models.adapters import Adapters
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.conversations import TurnRecord
from tokenbus.schemas.images import ImageFile
from tokenbus.schemas.params import INT32_MAX, LogprobParams
from tokenbus.schemas.records import Lifetime
from tokenbus.schemas.requests import (
    MAX_EMBED_VALUE,
    EmbedsPrompt,
    GenerateOptions,
    GenerateReqInput,
    OutputFormat,
    Prompt,
    Terms,
)

T = TypeVar("T")

_GRAMMARS: dict[str, Literal["json_schema", "regex", "grammar"]] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
}

Name = Annotated[str, Meta(min_length=1, max_length=MAX_NAME_LENGTH)]

StartLength = Annotated[int, Meta(ge=-1, le=INT32_MAX)]

_IMAGE_PARAM = "image_data"

_Vector = Annotated[list[Annotated[float, Meta(ge=-MAX_EMBED_VALUE, le=MAX_EMBED_VALUE)]], Meta(min_length=1)]

UNSUPPORTED = frozenset(
    (
        "audio_data",
        "bidir_prefix_len",
        "bootstrap_host",
        "bootstrap_pair_key",
        "bootstrap_port",
        "bootstrap_room",
        "custom_logit_processor",
        "data_parallel_rank",
        "decision_layout",
        "lora_id",
        "multi_item_delimiter_indices",
        "no_logs",
        "positional_embed_overrides",
        "return_entropy",
        "return_flat_raw_output_top_logprobs",
        "return_flat_raw_sampling_mask",
        "return_flat_raw_top_logprobs",
        "return_indexer_topk",
        "return_routed_experts",
        "return_sampling_mask",
        "routed_dp_rank",
        "token_ids_logprob_rows",
        "token_indices_to_pool",
        "video_data",
        "watermark",
    )
)
UNSUPPORTED_SAMPLING = frozenset(("beam_width", "stop_regex", "structural_tag", "watermark"))


class Spread(NamedTuple):
    """Gives each prompt's value of a field. A list has one for each, and anything else is for all."""

    size: int

    def __call__(self, name: str, value: T | list[T]) -> list[T]:
        return self.listed(name, value) if isinstance(value, list) else [value] * self.size

    def listed(self, name: str, value: list[T]) -> list[T]:
        if len(value) != self.size:
            prompts = f"are {self.size} prompts" if self.size > 1 else "is 1 prompt"
            raise invalid(name, f"it is a list of length {len(value)}, and there {prompts}")
        return value

    def hashed(self, name: str, value: str | list[str | None] | None) -> list[str | None]:
        return self(
            name, [*map(normalize.hashed, value)] if isinstance(value, list) else normalize.hashed(value)
        )


# The defaults are SGLang's, and not those of the model's generation_config.json.
class SamplingParams(Struct, kw_only=True):
    max_new_tokens: limits.TokenCount | None = 128
    """Null: as many as the context holds."""
    min_new_tokens: limits.TokenCount = 0
    n: limits.Choices = 1
    sampling_seed: int | None = None

    temperature: limits.Temperature = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: limits.TopK = -1
    min_p: limits.Probability = 0.0
    presence_penalty: limits.Penalty = 0.0
    frequency_penalty: limits.Penalty = 0.0
    repetition_penalty: limits.RepetitionPenalty = 1.0
    logit_bias: limits.LogitBias = {}

    stop: limits.StopStrings = []
    stop_token_ids: limits.StopTokenIds = []
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """With a fast tokenizer, SGLang adds no space under either value."""
    stream_interval: Annotated[int, Meta(ge=1, le=2**31 - 1)] = 1
    custom_params: CustomParams = field(default_factory=CustomParams)

    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        fields = present(given)
        refuse_unsupported(fields, UNSUPPORTED_SAMPLING, "sampling_params.")
        for name in given.keys() - cls.__struct_fields__ - UNSUPPORTED_SAMPLING:
            raise invalid(f"sampling_params.{name[:100]}", "there is no such sampling parameter")
        if "max_new_tokens" in given:
            fields.setdefault("max_new_tokens", None)
        return parse(fields, cls, within="sampling_params")

    def options(self, thinking: ThinkingFields) -> GenerateOptions:
        if self.max_new_tokens is not None and self.min_new_tokens > self.max_new_tokens:
            problem = f"it exceeds `max_new_tokens`, which is {self.max_new_tokens}"
            raise invalid("sampling_params.min_new_tokens", problem)
        budget = {"sampling_params.custom_params.thinking_budget": self.custom_params.thinking_budget}
        return replace(
            thinking.thinking_options(budget),
            max_tokens=self.max_new_tokens,
            min_tokens=self.min_new_tokens,
            top_k=normalize.top_k(self.top_k),
            top_p=self.top_p,
            min_p=self.min_p,
            temperature=self.temperature,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=list(self.logit_bias.items()),
            output_format=self._output_format(),
            stop=normalize.stop_strings(self.stop),
            stop_token_ids=self.stop_token_ids,
            include_stop=self.no_stop_trim,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
        )

    def _output_format(self) -> OutputFormat | None:
        found = None
        for name, kind in _GRAMMARS.items():
            if (source := getattr(self, name)) not in (None, ""):
                param = f"sampling_params.{name}"
                if found is not None:
                    raise invalid(param, f"it cannot be combined with `{found.param}`")
                found = OutputFormat(kind=kind, source=json_source(source, param), param=param)
        return found


class SamplingField(Struct):
    """For /openapi.json. `GenerateBody` decodes this field in a second step."""

    sampling_params: SamplingParams | list[SamplingParams | None] | None = None


class SessionParams(Struct, frozen=True):
    id: Name | None = None
    rid: Name | None = None
    """The turn to go on from. Without one, the prompt stands alone."""
    offset: Annotated[int, Meta(ge=-INT32_MAX, le=INT32_MAX)] | None = None
    replace: bool | None = None
    drop_previous_output: bool | None = None

    def __bool__(self) -> bool:
        """Whether they ask for anything."""
        return any((self.id, self.rid, self.offset, self.replace, self.drop_previous_output))

    def history(self, turn: TurnRecord, capacity: int) -> list[int]:
        ids = turn.input_ids if self.drop_previous_output else turn.input_ids + turn.output_ids
        ids = ids[: self.offset or None]  # As in SGLang, 0 keeps all.
        if 0 < capacity < len(ids):
            problem = f"that turn has {len(ids)} tokens, and `capacity_of_str_len` is {capacity}"
            raise invalid("session_params.rid", problem)
        return ids


class LogprobFields(ThinkingFields, kw_only=True):
    return_logprob: bool | list[bool] = False
    logprob_start_len: StartLength | list[StartLength | None] | None = None
    top_logprobs_num: limits.TopLogprobs | list[limits.TopLogprobs | None] | None = None
    token_ids_logprob: list[limits.TokenId | list[limits.TokenId] | None] = []
    return_text_in_logprobs: bool = False

    def logprobs(self, each: Spread) -> list[LogprobParams | None]:
        flat = [token for token in self.token_ids_logprob if isinstance(token, int)]
        if len(flat) == len(self.token_ids_logprob):
            chosen = [flat] * each.size
        elif flat:
            raise invalid("token_ids_logprob", "a list holds either token ids or lists of them, not both")
        else:
            chosen = [
                ids if isinstance(ids, list) else []
                for ids in each.listed("token_ids_logprob", self.token_ids_logprob)
            ]
        if max(map(len, chosen)) > limits.MAX_CHOSEN_LOGPROBS:
            raise invalid("token_ids_logprob", f"a prompt may have {limits.MAX_CHOSEN_LOGPROBS} ids")
        return [
            LogprobParams(top=top or 0, token_ids=ids, prompt_from=None if start == -1 else start)
            if wanted
            else None
            for wanted, start, top, ids in zip(
                each("return_logprob", self.return_logprob),
                each("logprob_start_len", self.logprob_start_len),
                each("top_logprobs_num", self.top_logprobs_num),
                chosen,
                strict=True,
            )
        ]


class Translation(NamedTuple):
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
    ) -> Translation:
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
        return Translation(request, view, each("session_params", self.session_params))

    def _prompts(self) -> tuple[list[Prompt], bool]:
        """The prompts, and whether they came as a list."""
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
                routing_key=key or normalize.hashed(session.id if session else None),
            )
            for its_options, its_params, priority, salt, extra, key, session in zip(
                options,
                params,
                each("priority", self.priority),
                each.hashed("cache_salt", self.cache_salt),
                each.hashed("extra_key", self.extra_key),
                each.hashed("routing_key", self.routing_key),
                each("session_params", self.session_params),
                strict=True,
            )
        ]


class _Described(Struct):
    url: str
    detail: Literal["auto", "low", "high"] | None = None


class _OfPrompt(Struct):
    image_data: list[str | _Described | None]


def with_images(prompts: list[Prompt], given: Any, *, batch: bool) -> list[Prompt]:
    """`image_data` is an image or a list of them for one prompt, and for a batch a list of those."""
    if given in (None, "", []):
        return prompts
    if isinstance(given, list) and (batch or len(given) == 1):
        each = [*map(_files, Spread(len(prompts)).listed(_IMAGE_PARAM, given))]
    else:
        each = [_files(given)] * len(prompts)  # One copy, however many prompts there are.
    return [_with(prompt, files) if files else prompt for prompt, files in zip(prompts, each, strict=True)]


def _with(prompt: Prompt, files: list[ImageFile]) -> Prompt:
    if isinstance(prompt, EmbedsPrompt):
        raise invalid(_IMAGE_PARAM, "it cannot be combined with `input_embeds`")
    return replace(prompt, images=files)


def _files(given: Any) -> list[ImageFile]:
    listed = parse({_IMAGE_PARAM: given if isinstance(given, list) else [given]}, _OfPrompt).image_data
    return [_file(_Described(one) if isinstance(one, str) else one) for one in listed if one]


def _file(image: _Described) -> ImageFile:
    bare = re.fullmatch(r"[\w+/=\s-]+", image.url[:256])  # base64, and neither a URL nor a file's name
    url = f"data:;base64,{image.url}" if bare else image.url
    return ImageFile(param=_IMAGE_PARAM, url=url, low_detail=image.detail == "low")


class _Batch(Struct):
    input_embeds: Annotated[list[Annotated[list[_Vector], Meta(min_length=1)]], Meta(max_length=MAX_PROMPTS)]


def embeds_prompts(given: list[Any]) -> tuple[list[Prompt], bool]:
    """The prompts, and whether they came as a list. One prompt is a list of vectors."""
    batch = isinstance(given[0], list) and any(isinstance(item, list) for item in given[0][:1])
    prompts: list[Prompt] = []
    for vectors in parse({"input_embeds": given if batch else [given]}, _Batch).input_embeds:
        if len({len(vector) for vector in vectors}) > 1:
            raise invalid("input_embeds", "its vectors differ in length")
        prompts.append(EmbedsPrompt(vectors=np.array(vectors, "<f4").tobytes(), width=len(vectors[0])))
    return prompts, batch


def with_states(logprobs: LogprobParams | None, wanted: HiddenStates) -> LogprobParams | None:
    """What to ask of the executor: a state comes with the logprobs of the token that it predicts."""
    if not wanted:
        return logprobs
    asked = replace(logprobs or LogprobParams(), hidden_states=True)
    return asked if wanted == "last" else replace(asked, prompt_from=0)


def refuse_unsupported(fields: Mapping[str, object], names: Set[str], prefix: str = "") -> None:
    """`names` are options that SGLang acts on and we do not. A value that asks for nothing may pass."""
    for name, value in fields.items():
        if name in names and _asks(value, 2):
            raise unsupported(prefix + name)


def _asks(value: object, depth: int) -> bool:
    """A batch has a value for each prompt, and that may be a list again."""
    if isinstance(value, list) and depth:
        return any(_asks(item, depth - 1) for item in value)
    return value is not None and value is not False and value not in ("", {})
