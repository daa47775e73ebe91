"""Every setting of a server. A field is the flag of that name, and the variable TOKENBUS_<NAME>."""

from typing import Literal

import msgspec

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    # The model
    model: str = DEMO_MODEL
    revision: str | None = None
    served_model_name: str | None = None
    max_model_len: int | None = None
    chat_template: str | None = None
    tool_call_parser: str | None = None

    # Thinking
    reasoning_start: str | None = None
    reasoning_end: str | None = None
    reasoning_force: str | None = None
    tool_call_start: str | None = None
    thinking_token_budget: int = -1
    min_answer_tokens: int = 0
    reasoning_effort_budgets: str = "minimal=128,low=1024,medium=4096,high=16384,xhigh=-1"

    # The executor. None takes a default that suits the device.
    device: str = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32", "float64"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    gpu_memory_utilization: float = 0.92
    num_gpu_blocks_override: int | None = None
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    speculative_ngram: int = 0

    # HTTP
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None

    # The bus
    data_dir: str | None = None
    nats_url: str | None = None
