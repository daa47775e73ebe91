"""Messages from the gateway to the tokenizer, and the tokenizer's answers and jobs."""

from typing import Any, Literal

from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.base import BaseReq, Failure, Record
from tokenbus.schemas.images import ImageFile, Tile
from tokenbus.schemas.params import LogprobParams, SamplingParams, StopParams, TextParams, ThinkingParams

MAX_EMBED_VALUE = 10_000
"""More could overflow float16, and leave NaN in KV blocks that other requests use later."""
MAX_SUBQUEUES = 32
"""For API keys."""
BATCH_SUBQUEUE = MAX_SUBQUEUES
"""One more, in which the batch work of all keys waits."""
SUBQUEUES = range(BATCH_SUBQUEUE + 1)
MIN_SAVING = 16
"""The fewest tokens of prefill for which a job goes to another executor."""


class TextPrompt(Record, frozen=True, kw_only=True, tag="text", tag_field="kind"):
    text: str
    add_special_tokens: bool = True
    history: list[int] = []
    """Token ids that precede the text, which then gets no BOS of its own."""
    param: str = "prompt"
    """The request field to blame when the prompt is empty or too long."""
    images: list[ImageFile] = []
    """One for each of the model's image placeholders in the text."""


class TokenPrompt(Record, frozen=True, kw_only=True, tag="tokens", tag_field="kind"):
    token_ids: list[int]
    history: list[int] = []
    param: str = "prompt"
    images: list[ImageFile] = []


class EmbedsPrompt(Record, frozen=True, kw_only=True, tag="embeds", tag_field="kind"):
    vectors: bytes
    """Little-endian float32, a position after another. They replace the model's embeddings."""
    width: int


class ChatPrompt(Record, frozen=True, kw_only=True, tag="chat", tag_field="kind"):
    messages: list[dict[str, Any]]
    """In OpenAI's form. A `content` is a string or, with images, a list of "text" and "image" parts."""
    images: list[ImageFile] = []
    """One for each "image" part."""
    tools: list[dict[str, Any]] = []
    """In OpenAI's form."""
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None
    """With "required": the one function to call."""
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = {}
    param: str = "messages"


Prompt = TextPrompt | TokenPrompt | EmbedsPrompt | ChatPrompt


def images_of(prompt: object) -> list[ImageFile]:
    return prompt.images if isinstance(prompt, TextPrompt | TokenPrompt | ChatPrompt) else []


class OutputFormat(Record, frozen=True, kw_only=True):
    kind: Literal["json_object", "json_schema", "regex", "grammar", "choice"]
    source: str = ""
    """The schema or list of choices as JSON, the pattern, or the grammar."""
    param: str = "response_format"
    """The request field to blame when the format is invalid."""
    strict: bool = True
    """False lets the grammar skip a schema's keywords that it cannot enforce."""


class GenerateOptions(Record, frozen=True, kw_only=True):
    """What the caller asked for. None takes the default of the model or the server.

    The gateway has checked types and ranges; the tokenizer checks what depends on the model.
    """

    max_tokens: int | None = None
    """None: as many as the context holds."""
    fit_context: bool = False
    """Cut any `max_tokens` to what the context holds. If false, only one as long as the context is cut."""
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: list[tuple[int, float]] = []
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop: bool = False
    thinking_budget: int | None = None
    """-1: unlimited."""
    thinking_budget_param: str = "thinking_token_budget"
    """The name of the field in which the caller gave the budget."""
    reasoning_effort: str | None = None
    """The effort "none" switches thinking off."""
    enable_thinking: bool | None = None
    """True switches a template's thinking on, with or without an effort."""
    min_answer_tokens: int | None = None
    logprobs: LogprobParams | None = None
    output_format: OutputFormat | None = None
    adapter: Adapter | None = None


class Terms(Record, frozen=True, kw_only=True):
    """How one prompt of a batch is run, overriding the request's fields of these names."""

    seed: int
    options: GenerateOptions | None = None
    """None: the request's options."""
    priority: int = 0
    cache_salt: str | None = None
    routing_key: str | None = None


class GenerateReqInput(BaseReq, frozen=True, kw_only=True, tag="GenerateReqInput"):
    """One HTTP call. The tokenizer accepts all of its prompts or none."""

    prompts: list[Prompt]
    n: int = 1
    seed: int
    options: GenerateOptions
    return_prompts: bool = False
    """Have the verdict carry each prompt's text and ids."""
    priority: int = 0
    """Higher runs first."""
    cache_salt: str | None = None
    """A hash of the caller's label. Only requests with the same salt share cached prefixes."""
    routing_key: str | None = None
    """A hash of the caller's key. Requests with the same key tend to run together, on one executor."""
    terms: list[Terms] = []
    """One for each prompt, or none when they are all run alike."""
    tenant: str = ""
    """The name of the caller's API key, and empty without one."""
    subqueue: int = 0
    """The part of each queue in which the request and its jobs wait. Each API key has its own."""
    received_time: float

    def terms_of(self, prompt: int) -> "Terms | GenerateReqInput":
        return self.terms[prompt] if self.terms else self

    def options_of(self, prompt: int) -> GenerateOptions:
        return self.terms_of(prompt).options or self.options


class TokenizeReqInput(BaseReq, frozen=True, kw_only=True, tag="TokenizeReqInput"):
    """Asks only for a prompt's ids and text: the verdict is the whole reply."""

    prompt: Prompt
    options: GenerateOptions = GenerateOptions()
    """The options for thinking can change how a chat is rendered."""
    tenant: str = ""
    subqueue: int = 0


class PromptInfo(Record, frozen=True, kw_only=True):
    num_tokens: int
    token_ids: list[int] | None = None
    text: str | None = None


class TokenizerVerdict(BaseReq, frozen=True, kw_only=True, tag="TokenizerVerdict"):
    """Sent to the reply route. It may arrive after the first output, and more than once."""

    prompts: list[PromptInfo] = []
    failure: Failure | None = None
    request_time: float = 0.0
    """When the broker stored the request."""


class Sample(Record, frozen=True, kw_only=True):
    rid: str
    seed: int


class Destination(Record, frozen=True, kw_only=True):
    """Where a job had best run. It is advice: any executor may run any job."""

    savings: dict[str, int] = {}
    """By executor, the tokens of prefill that running there is worth. For any other it is 0."""
    prefill_savings: dict[str, int] = {}
    """The same within the prefill pool, for the decode executor that chooses among it."""


class TokenizedGenerateReqInput(BaseReq, frozen=True, kw_only=True, tag="TokenizedGenerateReqInput"):
    """An executor's job: one prompt and all of its samples. `rid` is the first sample's."""

    input_ids: list[int]
    input_embeds: bytes = b""
    """An `EmbedsPrompt`'s vectors. `input_ids` then only stand in for them."""
    tiles: list[Tile] = []
    """The tiles of the prompt's images, in order."""
    samples: list[Sample]
    sampling: SamplingParams = SamplingParams()
    stop: StopParams
    thinking: ThinkingParams | None = None
    """None when no marker counts in this request."""
    logprobs: LogprobParams | None = None
    text: TextParams = TextParams()
    adapter: Adapter | None = None
    priority: int = 0
    cache_salt: str | None = None
    routing_key: str | None = None
    tenant: str = ""
    subqueue: int = 0
    received_time: float = 0.0
    destination: Destination | None = None
