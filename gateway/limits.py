"""The bounds on a request, the same in every dialect, and field types that enforce them."""

from typing import Annotated

from msgspec import Meta

from tokenbus.schemas.params import INT32_MAX

MAX_HEAD_BYTES = 64 * 2**10
MAX_BODY_BYTES = 32 * 2**20
BODY_ROOM_BYTES = 256 * 2**20
"""The memory for all large bodies that the tokenizer has yet to answer, once decoded. One more
may go beyond it.
"""
MAX_UPLOAD_SECONDS = 120
MAX_UNREAD_SECONDS = 600
MAX_DEPTH = 128
MAX_VALUES = 2**22
MAX_CONTAINERS = 2**19
MAX_MESSAGES = 16384
MAX_TOOLS = 4096
MAX_PROMPTS = 2048
MAX_CHOICES = 1024
MAX_SAMPLES = 4096
"""Prompts times choices."""
MAX_RESUMABLE_SAMPLES = 256
"""An event's id has the offset of every sample, and must fit in a header."""
MAX_OPEN_SAMPLES = 2**17
"""Samples, over all of a gateway's requests."""
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_BIASED_TOKENS = 1024
MAX_TOP_LOGPROBS = 20
MAX_CHOSEN_LOGPROBS = 128
MAX_WHOLE_LOGPROBS = 2**22
"""Logprobs of the output, in a reply that is not streamed. `max_tokens` says too little of their number."""
MAX_NAME_LENGTH = 256
"""The length of a `rid`, a session's id or a tool's name. Each may be repeated thousands of times."""
MAX_OPTIONS_BYTES = 64 * 2**20
"""Every job has a copy of its prompt's schema, and every sample one of its stop strings."""
MAX_TURNS = 1024
"""The turns that a session keeps. Each holds its whole history, so only a branch from an older one is lost.
"""
MAX_TURNS_AT_ONCE = 64

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
TokenId = Annotated[int, Meta(ge=0, le=INT32_MAX)]
TokenCount = Annotated[int, Meta(ge=0, le=INT32_MAX)]
Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
Priority = Annotated[int, Meta(ge=-INT32_MAX, le=INT32_MAX)]
Temperature = Annotated[float, Meta(ge=0, le=1000)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
LogitBias = Annotated[
    dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]],
    Meta(max_length=MAX_BIASED_TOKENS, extra_json_schema={"propertyNames": {"pattern": "^[0-9]+$"}}),
]
StopString = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
StopStrings = StopString | Annotated[list[StopString], Meta(max_length=MAX_STOPS)]
StopTokenIds = Annotated[list[TokenId], Meta(max_length=MAX_STOP_TOKEN_IDS)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
