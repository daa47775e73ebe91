"""Other servers' flags that are no settings here, so that a pasted command runs or says why it cannot."""

from typing import Any, NamedTuple

from tokenbus.infra.errors import UsageError


class Foreign(NamedTuple):
    values: tuple[str, ...] = ()
    """Those that ask for what we do anyway. A flag without any is a switch."""
    otherwise: str = ""
    short: tuple[str, ...] = ()


REASONING_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "gemma4", "glm45", "glm47", "mistral", "openai_gptoss", "qwen3"),
    *("deepseek-r1", "deepseek-v3", "gpt-oss", "qwen3-thinking"),  # SGLang's, where they differ
)

FOREIGN = {
    "allowed_headers": Foreign(('["*"]',), "a page in --allowed-origins may send any header"),
    "allowed_methods": Foreign(('["*"]',), "a page in --allowed-origins may use any method"),
    "enable_auto_tool_choice": Foreign(),
    "enable_chunked_prefill": Foreign(),
    "enable_request_id_headers": Foreign(),
    "reasoning_parser": Foreign(
        REASONING_PARSERS,
        "its markers are not among those detected. Give them with --reasoning-start and --reasoning-end",
    ),
    "tensor_parallel_size": Foreign(
        ("1",), "a model runs on one device. For more copies of it, use --replicas executor=N", short=("-tp",)
    ),
}


def check_foreign(flag: str, foreign: Foreign, given: Any) -> None:
    if foreign.values and given not in foreign.values:
        raise UsageError(f"{flag} {given} is not supported: {foreign.otherwise}.")
