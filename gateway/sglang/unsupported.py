"""Options that SGLang acts on and we do not. They are refused, unless their value asks for nothing."""

from collections.abc import Mapping, Set

from tokenbus.gateway.errors import unsupported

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


def refuse_unsupported(fields: Mapping[str, object], names: Set[str], prefix: str = "") -> None:
    for name, value in fields.items():
        if name in names and _asks(value, 2):
            raise unsupported(prefix + name)


def _asks(value: object, depth: int) -> bool:
    """A batch has a value for each prompt, and that may be a list again."""
    if isinstance(value, list) and depth:
        return any(_asks(item, depth - 1) for item in value)
    return value is not None and value is not False and value not in ("", {})
