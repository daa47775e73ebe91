"""The body of /v1/responses. Options that OpenAI lacks there are taken as in chat."""

from typing import Annotated, Any, Literal, Self

from msgspec import Meta, Struct, field
from msgspec.structs import replace

from tokenbus.gateway import limits
from tokenbus.gateway.api.common import normalize
from tokenbus.gateway.api.common.messages import Conversation
from tokenbus.gateway.api.common.options import UNSET, TurnBody, Verbosity
from tokenbus.gateway.api.common.options import UNSUPPORTED as CHAT_UNSUPPORTED
from tokenbus.gateway.api.responses.items import Item, Tool, Toolbox, ToolChoice, chat_messages
from tokenbus.gateway.api.responses.render import View
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.json_body import Json, json_source, portable
from tokenbus.schemas.requests import ChatPrompt, GenerateReqInput, OutputFormat

UNSUPPORTED = CHAT_UNSUPPORTED | dict.fromkeys(
    ("context_management", "conversation", "logprobs", "messages", "prompt"), UNSET
)

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]
Includable = Literal[
    "message.output_text.logprobs",
    "reasoning.encrypted_content",
    # These add to items that no response here has.
    "code_interpreter_call.outputs",
    "computer_call_output.output.image_url",
    "file_search_call.results",
    "web_search_call.action.sources",
    "web_search_call.results",
    # An input's images are always listed with their URLs.
    "message.input_image.image_url",
]

_ECHOED: Json = {
    "background": False,
    "instructions": None,
    "max_output_tokens": None,
    "max_tool_calls": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "prompt_cache_key": None,
    "reasoning": {"effort": None, "summary": None},
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_logprobs": 0,
    "top_p": None,
    "truncation": "disabled",
    "user": None,
}
"""The fields that a response repeats, with their defaults."""


class Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def output_format(self) -> OutputFormat | None:
        if self.type == "text":
            return None
        if self.type == "json_object":
            return OutputFormat(kind="json_object", param="text.format")
        if self.schema is None:
            raise invalid("text.format", "the type `json_schema` needs a `schema`")
        source = json_source(self.schema, "text.format")
        return OutputFormat(kind="json_schema", source=source, param="text.format", strict=bool(self.strict))


class Text(Struct):
    format: Format | None = None
    verbosity: Verbosity = None


class ResponsesBody(TurnBody, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=limits.MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: Annotated[list[Tool], Meta(max_length=limits.MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = field(default_factory=Text)
    max_output_tokens: limits.TokenCount | None = None
    top_logprobs: limits.TopLogprobs = 0
    max_tool_calls: Annotated[int, Meta(ge=0)] | None = None
    """It bounds the calls of built-in tools, and none is ever made."""
    include: list[Includable] = []
    metadata: Metadata = {}
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    """Under either value no item is dropped, and an input that is too long is refused."""
    prompt_cache_key: str | None = None
    user: str | None = None

    @property
    def top(self) -> int | None:
        asked = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if asked else None

    def normalized(self) -> Self:
        """This body, with its options under the names that chat has for them."""
        if self.lifetime != "plain" and not self.store:
            raise invalid(self.lifetime, "it cannot be combined with `store: false`")
        limit = normalize.agreed(
            {
                "max_output_tokens": self.max_output_tokens,
                "max_completion_tokens": self.max_completion_tokens,
                "max_tokens": self.max_tokens,
            }
        )
        return replace(self, max_tokens=limit[1] if limit else None)

    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def prompt(self, items: list[Json], tools: Toolbox) -> ChatPrompt:
        choice = self.tool_choice
        prompt = Conversation(
            chat_messages(self.instructions, items),
            tools=list(tools.functions.values()),
            tool_choice=choice.for_chat() if isinstance(choice, ToolChoice) else choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
        ).prompt()
        return replace(prompt, param="input")

    def translate(self, route: str, prompt: ChatPrompt) -> GenerateReqInput:
        return self.turn(
            route, prompt, self.text.format.output_format() if self.text.format else None, self.top
        )

    def view(self, fields: Json, tools: Toolbox) -> View:
        return View(
            echoed={name: portable(fields.get(name, default), name) for name, default in _ECHOED.items()},
            namespaces=tools.namespaces,
            call_types=tools.call_types,
            top_logprobs=self.top,
            omit_reasoning=not self.shows_reasoning,
            seal_reasoning="reasoning.encrypted_content" in self.include,
            return_token_ids=self.return_token_ids,
            name_tokens_by_id=self.return_tokens_as_token_ids,
        )
