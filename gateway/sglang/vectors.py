"""Vectors in and out of /generate: `input_embeds`, and hidden states."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace

from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound.body import parse
from tokenbus.gateway.limits import MAX_PROMPTS
from tokenbus.schemas.outputs import PositionLogprobs
from tokenbus.schemas.params import LogprobParams
from tokenbus.schemas.requests import MAX_EMBED_VALUE, EmbedsPrompt, Prompt

HiddenStates = bool | Literal["last"]

_Vector = Annotated[list[Annotated[float, Meta(ge=-MAX_EMBED_VALUE, le=MAX_EMBED_VALUE)]], Meta(min_length=1)]


class _Batch(Struct):
    input_embeds: Annotated[list[Annotated[list[_Vector], Meta(min_length=1)]], Meta(max_length=MAX_PROMPTS)]


def embeds_prompts(given: list[Any]) -> tuple[list[Prompt], bool]:
    """And whether they came as a list. One prompt is a list of vectors."""
    batch = isinstance(given[0], list) and any(isinstance(item, list) for item in given[0][:1])
    prompts: list[Prompt] = []
    for vectors in parse({"input_embeds": given if batch else [given]}, _Batch).input_embeds:
        if len({len(vector) for vector in vectors}) > 1:
            raise invalid("input_embeds", "its vectors differ in length")
        prompts.append(EmbedsPrompt(vectors=np.array(vectors, "<f4").tobytes(), width=len(vectors[0])))
    return prompts, batch


def with_states(logprobs: LogprobParams | None, wanted: HiddenStates) -> LogprobParams | None:
    """What to ask of the executor: a state comes with the logprobs of the token that it predicts."""
    if not wanted:
        return logprobs
    asked = replace(logprobs or LogprobParams(), hidden_states=True)
    return asked if wanted == "last" else replace(asked, prompt_from=0)


def hidden_states(prompt: list[PositionLogprobs], states: list[bytes], wanted: HiddenStates) -> list[Any]:
    """SGLang's form: a list with the prompt's vectors, then one vector for each later step."""

    def numbers(state: bytes | None) -> list[float]:
        values: list[float] = np.frombuffer(state or b"", "<f4").tolist()
        return values

    if not states:
        return []
    if wanted == "last":
        return numbers(states[-1])
    of_prompt = [*(at.state for at in prompt[1:]), states[0]]
    return [[*map(numbers, of_prompt)], *map(numbers, states[1:])]
