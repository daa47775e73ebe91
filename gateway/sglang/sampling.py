"""`sampling_params`. Its defaults are SGLang's, and not those of the model's generation_config.json."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound import normalize
from tokenbus.gateway.inbound.body import json_source, parse, present
from tokenbus.gateway.inbound.thinking import CustomParams, ThinkingFields
from tokenbus.gateway.sglang.unsupported import UNSUPPORTED_SAMPLING, refuse_unsupported
from tokenbus.schemas.requests import GenerateOptions, OutputFormat

_GRAMMARS: dict[str, Literal["json_schema", "regex", "grammar"]] = {
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
}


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
