"""Resolves how a request samples and stops: the caller's options first, then the model's defaults."""

from pathlib import Path
from typing import Any

import msgspec

from tokenbus.infra.errors import StartupError
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import LogprobParams, LogprobsMode, SamplingParams, StopParams
from tokenbus.schemas.requests import GenerateOptions
from tokenbus.stages.model.generation_config import FILE
from tokenbus.stages.tokenizer.validation import Refusal, check_ids, too_long

DEFAULTED = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)


def default_params(defaults: dict[str, Any], folder: Path) -> SamplingParams:
    """From `generation_defaults`, which has checked all but the model's own."""
    try:
        return msgspec.convert(
            {name: defaults[name] for name in DEFAULTED if name in defaults}, SamplingParams, strict=False
        )
    except msgspec.ValidationError as error:
        raise StartupError(f"{folder / FILE} has an invalid default ({error}). Correct it.") from None


def sampling_params(
    options: GenerateOptions, defaults: SamplingParams, card: ModelCard, grammar: str | None
) -> SamplingParams:
    bias = dict(options.logit_bias)
    check_ids(list(bias), card.vocab_size, "logit_bias")
    given = {name: value for name in DEFAULTED if (value := getattr(options, name)) is not None}
    if not 0 < given.get("top_k", defaults.top_k) < card.vocab_size:
        given["top_k"] = 0
    return msgspec.structs.replace(defaults, **given, logit_bias=list(bias.items()), grammar=grammar)


def stop_params(
    options: GenerateOptions, card: ModelCard, prompt_len: int, param: str, cap: int | None
) -> StopParams:
    """`cap` is the server's limit on any output."""
    check_ids(options.stop_token_ids, card.vocab_size, "stop_token_ids")
    room = card.max_model_len - prompt_len
    max_tokens = max(room, 1) if options.max_tokens is None else options.max_tokens
    max_tokens = min(max_tokens, cap or max_tokens)
    if (
        options.fit_context or (options.max_tokens or 0) >= card.max_model_len
    ):  # No prompt could meet such a cap.
        max_tokens = min(max_tokens, max(room, 1))
    if max_tokens > room:
        asked = f"{prompt_len + max_tokens}: {prompt_len} for its {param} and {max_tokens} for the output"
        raise too_long(card.max_model_len, asked, "max_tokens" if room else param)
    if options.min_tokens > max_tokens:
        message = f"min_tokens is {options.min_tokens}, but the output can have only {max_tokens} tokens."
        raise Refusal(message, "min_tokens")
    return StopParams(
        max_tokens=max_tokens,
        min_tokens=options.min_tokens,
        token_ids=options.stop_token_ids,
        eos_token_ids=[] if options.ignore_eos else list(card.eos_token_ids),
        strings=options.stop,
    )


def logprob_params(
    options: GenerateOptions, card: ModelCard, prompt_len: int, mode: LogprobsMode
) -> LogprobParams | None:
    logprobs = options.logprobs
    if logprobs is None:
        return None
    check_ids(logprobs.token_ids, card.vocab_size, "token_ids_logprob")
    scores_prompt = logprobs.prompt_from is not None and logprobs.prompt_from < prompt_len
    return msgspec.structs.replace(
        logprobs,
        top=min(logprobs.top, card.vocab_size),
        prompt_from=logprobs.prompt_from if scores_prompt else None,
        mode=logprobs.mode or mode,
    )
