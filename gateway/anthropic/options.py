"""The options of /v1/messages. Those that Anthropic lacks are taken as in chat."""

from typing import Any, Literal, Self

from msgspec import Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.anthropic.render import View
from tokenbus.gateway.blocks.options import TurnBody
from tokenbus.gateway.errors import missing, unsupported
from tokenbus.gateway.inbound import normalize
from tokenbus.gateway.inbound.body import json_source
from tokenbus.schemas.requests import ChatPrompt, GenerateReqInput, OutputFormat

UNSUPPORTED = ("compaction", "container", "fallbacks", "logprobs", "mcp_servers", "resumption", "thread")


class Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: str | None = None
    format: Format | None = None
    task_budget: object = None


class Edit(Struct):
    type: str
    keep: object = None

    @property
    def changes_nothing(self) -> bool:
        return self.type.startswith("clear_thinking") and self.keep in ("all", {"type": "all"})


class ContextManagement(Struct):
    edits: list[Edit] = []


class MessagesBody(TurnBody, kw_only=True):
    stop_sequences: limits.StopStrings | None = None
    output_config: OutputConfig = field(default_factory=OutputConfig)
    output_format_: Format | None = field(default=None, name="output_format")
    context_management: ContextManagement = field(default_factory=ContextManagement)

    def settled(self) -> Self:
        """With its own spellings moved to chat's."""
        if self.output_config.task_budget is not None:
            raise unsupported("output_config.task_budget")
        for edit in self.context_management.edits:
            if not edit.changes_nothing:
                raise unsupported("context_management", f"this edit, `{edit.type:.100}`,")
        effort = normalize.agreed(
            {"output_config.effort": self.output_config.effort, "reasoning_effort": self.reasoning_effort}
        )
        stop = normalize.agreed({"stop_sequences": self.stop_sequences, "stop": self.stop or None})
        return replace(self, reasoning_effort=effort[1] if effort else None, stop=stop[1] if stop else [])

    def translate(self, route: str, prompt: ChatPrompt) -> GenerateReqInput:
        if self.max_tokens is None:
            raise missing("max_tokens")
        spellings = {"output_config.format": self.output_config.format, "output_format": self.output_format_}
        output_format = None
        if (given := normalize.agreed(spellings)) is not None:
            param, source = given[0], json_source(given[1].schema, given[0])
            output_format = OutputFormat(kind="json_schema", source=source, param=param)
        return self.turn(route, prompt, output_format, None)

    def view(self) -> View:
        return View(omit_thinking=not self.shows_reasoning, return_token_ids=self.return_token_ids)
