"""Options that OpenAI, vLLM or SGLang act on and we do not. They are refused, never ignored."""

from collections.abc import Collection, Mapping

from tokenbus.gateway.errors import unsupported

_UNSET: tuple[object, ...] = (False, "", [], {})

# Each with the values that ask for nothing, which clients often send by default.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "length_penalty": (1,),
    "modalities": ([], ["text"]),
    "function_call": ("none",),
    "verbosity": ("medium",),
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
        "documents",
        "functions",
        "guided_whitespace_pattern",
        "kv_transfer_params",
        "logits_processors",
        "logprob_token_ids",
        "mm_processor_kwargs",
        "moderation",
        "prompt_embeds",
        "repetition_detection",
        "return_hidden_states",
        "return_token_strs",
        "session_params",
        "stop_regex",
        "structural_tag",
        "suffix",
        "truncate_prompt_tokens",
        "use_beam_search",
    ),
    _UNSET,
)


def refuse_unsupported(fields: Mapping[str, object], also: Collection[str] = ()) -> None:
    for name, value in fields.items():
        if (name in _HARMLESS or name in also) and value not in _HARMLESS.get(name, _UNSET):
            raise unsupported(name)
