"""The ways to ask for structured output: OpenAI's, vLLM's two and SGLang's. A request may use one."""

from typing import Any, Literal

from msgspec import Struct, field

from tokenbus.gateway.errors import invalid, unsupported
from tokenbus.gateway.inbound.body import json_source
from tokenbus.gateway.inbound.thinking import ThinkingFields
from tokenbus.schemas.requests import OutputFormat

Schema = dict[str, Any] | str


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
    """A struct can have only one base with fields, so a body's groups of fields form a chain."""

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
