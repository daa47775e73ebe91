"""A request's settings once every default is resolved, grouped by the stage that acts on them."""

from typing import Literal

from tokenbus.schemas.base import Record

INT32_MAX = 2**31 - 1
PROBE_PRIORITY = -INT32_MAX - 1
"""Below any caller's. Such a job preempts no caller's job, whatever the tenants' shares."""
BATCH_PRIORITY = PROBE_PRIORITY - 1
"""Marks batch work: the lines of /v1/batches. They get only what the requests of all tenants leave."""
MAX_GRAMMAR_LENGTH = 2**19
"""In characters, of a schema, a pattern or a grammar."""

Phrase = Literal["force", "sentence", "brief"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]
"""Raw values are the model's own, and processed ones are those that the token was drawn from."""


class SamplingParams(Record, frozen=True, kw_only=True):
    """How the executor picks a token."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    """0 keeps every token."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: list[tuple[int, float]] = []
    grammar: str | None = None
    """A validated llguidance grammar for the answer."""
    call_starts: list[int] = []
    """Where the grammar allows calls or a format: the tokens that can begin a call but not the answer. While
    the answer is blank, each is allowed only if it is the model's likeliest without the grammar."""


class StopParams(Record, frozen=True, kw_only=True):
    """When a sample ends."""

    max_tokens: int
    """May be 0. The prompt and this many tokens fit the context."""
    min_tokens: int = 0
    token_ids: list[int] = []
    """The caller's stop ids."""
    eos_token_ids: list[int] = []
    """The model's own stop ids. Empty under `ignore_eos`."""
    strings: list[str] = []


class ThinkingParams(Record, frozen=True, kw_only=True):
    """Where markers count, and how long thinking may last. `schemas.thinking` has the rule."""

    scan_from: int = 0
    """The first prompt position that can be part of a marker."""
    answer_from: int = INT32_MAX
    """Where a message that the output continues begins. Text before it is not part of the answer."""
    budget: int = INT32_MAX
    close_at: int = INT32_MAX
    """From this position of prompt plus output on, any open block is closed."""
    phrase: Phrase = "force"
    """Which of the model's `Markers` is forced."""
    switched_off: bool = False
    """The request has told the chat template not to think, whether or not that has a switch."""


class LogprobParams(Record, frozen=True, kw_only=True):
    top: int = 0
    """How many of the likeliest tokens to report at each position."""
    token_ids: list[int] = []
    """Tokens to report at each position, however unlikely."""
    prompt_from: int | None = None
    """The first prompt position to report, or None for the output alone."""
    hidden_states: bool = False
    """Report with each token the hidden state that it was predicted from."""
    mode: LogprobsMode | None = None
    """In a request, None stands for --logprobs-mode. In a job it stands for "raw_logprobs"."""


class TextParams(Record, frozen=True, kw_only=True):
    """How the detokenizer turns tokens into text."""

    split_reasoning: bool = False
    """Chat: reasoning is sent apart from the answer, and stop strings see the answer only."""
    continues_message: bool = False
    """Chat: the output goes on from text of the same message, so a leading space is kept."""
    drops_layout: bool = False
    """Chat: the line breaks that a template puts around thinking are left out of the text."""
    parse_tools: bool = False
    calls_only: bool = False
    """A grammar holds the answer to calls, so it has no content, and stop strings do not apply."""
    parallel_tool_calls: bool = True
    repairs_arguments: bool = False
    """Arguments that are slightly wrong JSON are repaired. A comma or a quote then waits for what follows."""
    tool_types: dict[str, dict[str, int]] = {}
    """By offered function and parameter, a bit for each JSON type allowed, where values are untyped."""
    skip_special_tokens: bool = True
    include_stop: bool = False
