"""Options that OpenAI, vLLM or SGLang act on and we do not. They are refused, never ignored."""

from collections.abc import Collection, Mapping

from tokenbus.gateway.errors import unsupported

_UNSET: tuple[object, ...] = (False, "", [], {})

# Each with the values that ask for nothing, which clients often send by default.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "modalities": ([], ["text"]),
    "function_call": ("none",),
    "separate_reasoning": (True,),
    "stream_reasoning": (True,),
    "web_search_options": (),
} | dict.fromkeys(
    (
        "allowed_token_ids",
        "audio",
        "bad_words",
        "bootstrap_host",
        "chat_template",
        "custom_logit_processor",
        "doc_split_options",
        "documents",
        "functions",
        "guided_whitespace_pattern",
        "input_ids",
        "kv_transfer_params",
        "logits_processors",
        "logprob_token_ids",
        "mm_processor_kwargs",
        "moderation",
        "prompt_embeds",
        "repetition_detection",
        "return_cached_tokens_details",
        "return_flat_raw_output_top_logprobs",
        "return_flat_raw_sampling_mask",
        "return_hidden_states",
        "return_input_ids_in_sglext",
        "return_meta_info",
        "return_output_ids_in_sglext",
        "return_prompt_token_ids",
        "return_routed_experts",
        "return_sampling_mask",
        "return_spec_tokens_details",
        "return_token_strs",
        "session_params",
        "stop_regex",
        "structural_tag",
        "suffix",
        "truncate_prompt_tokens",
        "use_beam_search",
        "watermark",
    ),
    _UNSET,
)


def refuse_unsupported(fields: Mapping[str, object], also: Collection[str] = ()) -> None:
    for name, value in fields.items():
        if (name in _HARMLESS or name in also) and value not in _HARMLESS.get(name, _UNSET):
            raise unsupported(name)
