"""The step that every dialect ends with: one form for each option, and the request's id, seed and labels."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.limits import MAX_OPTIONS_BYTES, MAX_PROMPTS, MAX_SAMPLES
from tokenbus.schemas.ids import new_request_id, new_seed
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.requests import (
    GenerateOptions,
    GenerateReqInput,
    Prompt,
    Terms,
    TextPrompt,
    TokenPrompt,
)

T = TypeVar("T")


def generate_request(
    route: str,
    prompts: list[Prompt],
    options: GenerateOptions,
    *,
    n: int,
    seed: int | None,
    priority: int,
    cache_salt: str | None,
    extra_key: str | None = None,
    routing_key: str | None = None,
    return_prompts: bool,
) -> GenerateReqInput:
    salt, key = cache_key(hashed(cache_salt), hashed(extra_key)), hashed(routing_key)
    # Under one seed, a prompt that a batch repeats would get the same output each time.
    terms = [
        Terms(options=options, seed=seed_for(seed), priority=priority, cache_salt=salt, routing_key=key)
        for _ in prompts
    ]
    return request_on_terms(route, prompts, terms, n=n, return_prompts=return_prompts)


def request_on_terms(
    route: str, prompts: list[Prompt], terms: list[Terms], *, n: int, return_prompts: bool = False
) -> GenerateReqInput:
    """`terms` has an entry for each prompt. The first is the request's, and the rest say how they differ."""
    if len(prompts) * n > MAX_SAMPLES:
        raise invalid("n", f"a request may have {MAX_SAMPLES} choices over all of its prompts")
    first = terms[0]
    assert first.options is not None
    _check_size([one.options or first.options for one in terms], n)
    terms = [replace(one, options=None) if one.options == first.options else one for one in terms]
    return GenerateReqInput(
        rid=new_request_id(),
        route=route,
        prompts=prompts,
        options=first.options,
        n=n,
        seed=first.seed,
        priority=first.priority,
        cache_salt=first.cache_salt,
        routing_key=first.routing_key,
        terms=terms if any(one != terms[0] for one in terms) else [],
        return_prompts=return_prompts,
        received_time=time.time(),
    )


def _check_size(of_prompts: list[GenerateOptions], n: int) -> None:
    """A small body must not become gigabytes on the bus."""
    total = 0
    for options in of_prompts:
        total += len(msgpack.encode(options)) + (n - 1) * len(msgpack.encode(options.stop))
        if total > MAX_OPTIONS_BYTES:
            most = f"{MAX_OPTIONS_BYTES // 2**20} MiB"
            raise refusal(f"The options of all prompts and choices come to over {most}.", status=413)


def seed_for(given: int | None) -> int:
    return new_seed() if given in (None, -1) else given % 2**64


def hashed(label: str | None) -> str | None:
    return hashlib.sha256(label.encode()).hexdigest() if label else None


def cache_key(salt: str | None, extra_key: str | None) -> str | None:
    """One key for the two hashes. Prompts share cached prefixes only if they agree in both."""
    return hashed(f"{salt}:{extra_key}") if extra_key else salt


def raw_prompts(
    given: str | Sequence[str | int | list[int]], param: str, *, add_special_tokens: bool
) -> list[Prompt]:
    """A string or a flat list of ids is one prompt; a list of those is a batch."""
    if isinstance(given, str):
        given = [given]
    ids = [item for item in given if isinstance(item, int)]
    if len(ids) == len(given):
        return [TokenPrompt(token_ids=ids, param=param)]
    if ids:
        raise invalid(param, "a list holds either token ids or prompts, not both")
    if len(given) > MAX_PROMPTS:
        raise invalid(param, f"a request may have {MAX_PROMPTS} prompts")
    return [
        TextPrompt(text=item, add_special_tokens=add_special_tokens, param=param)
        if isinstance(item, str)
        else TokenPrompt(token_ids=item, param=param)
        for item in given
        if not isinstance(item, int)
    ]


def agreed(spellings: Mapping[str, T | None]) -> tuple[str, T] | None:
    """The name and value of an option that has several spellings. Those given must agree."""
    given = [(name, value) for name, value in spellings.items() if value is not None]
    for name, value in given[1:]:
        if value != given[0][1]:
            raise invalid(name, f"it conflicts with `{given[0][0]}`")
    return given[0] if given else None


def top_k(given: int | None) -> int | None:
    """-1 and 0 both mean off, and so does a number larger than any vocabulary."""
    if given is None:
        return None
    return given if 0 < given <= INT32_MAX else 0


def stop_strings(given: str | list[str]) -> list[str]:
    """The stop strings without empty ones, which some clients send for "none"."""
    return [stop for stop in dict.fromkeys([given] if isinstance(given, str) else given) if stop]


class Label(NamedTuple):
    """A caller's own name for a request. Labels are hashed, and nothing makes them unique."""

    text: str
    prompt: int | None = None
    """The one prompt of a batch that it names."""
    choice: int | None = None
    """The one choice of that prompt."""


def sample_names(rid: str | list[str], prompts: int, n: int, *, batch: bool) -> list[str]:
    """What SGLang calls each sample of a request with this `rid`."""
    if isinstance(rid, list):
        return [f"{name}_{choice}" if n > 1 else name for name in rid for choice in range(n)]
    return [f"{rid}_{index}" for index in range(prompts * n)] if batch else [rid]


def labels_of(rid: str | list[str] | None, prompts: int, n: int, *, batch: bool) -> list[Label]:
    """The caller's names for a request and its parts. A list has one for each prompt."""
    if not rid:
        return []
    if isinstance(rid, str):
        given = [Label(rid)]
    elif len(rid) == prompts:
        given = [Label(name, prompt) for prompt, name in enumerate(rid)]
    else:
        raise invalid("rid", f"it is a list of length {len(rid)}, and there are {prompts} prompts")
    names = enumerate(sample_names(rid, prompts, n, batch=batch))
    taken = {label.text for label in given}
    return [*given, *(Label(name, *divmod(index, n)) for index, name in names if name not in taken)]
