"""The values of the flags for images, which are spelt as vLLM spells them."""

import re
from typing import Any, Literal

import msgspec

from tokenbus.infra.errors import UsageError
from tokenbus.infra.flags.lists import entries_of
from tokenbus.infra.settings import Count, Settings
from tokenbus.schemas.codec import UNREADABLE

DEFAULT_IMAGES = 32
PROCESSOR_OPTIONS = ("size", "do_image_splitting")


class _Counted(msgspec.Struct):
    count: Count


_Limits = dict[Literal["image", "video", "audio"], Count | _Counted]


def images_per_prompt(settings: Settings) -> int:
    text = (settings.limit_mm_per_prompt or "{}").strip()
    try:
        pairs = (entry.replace(" ", "").partition("=")[::2] for entry in text.split(","))
        given = msgspec.json.decode(text) if text.startswith("{") else dict(pairs)
        limit = msgspec.convert(given, _Limits, strict=False).get("image", DEFAULT_IMAGES)
    except UNREADABLE:
        raise UsageError(
            f'--limit-mm-per-prompt must be like {{"image": 4}} or image=4, not {text!r}.'
        ) from None
    return limit.count if isinstance(limit, _Counted) else limit


def media_domains(settings: Settings) -> frozenset[str]:
    entries = entries_of("--allowed-media-domains", settings.allowed_media_domains)
    hosts = [host for entry in entries for host in entry.split()]
    for host in hosts:
        if not re.fullmatch(r"[a-z0-9_.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*", host):
            raise UsageError(
                f"--allowed-media-domains takes hosts such as cdn.example, with no port or `*`, not {host!r}."
            )
    return frozenset(host.removesuffix(".") for host in hosts)


def processor_options(settings: Settings) -> dict[str, Any]:
    text = settings.mm_processor_kwargs or "{}"
    try:
        options = msgspec.json.decode(text, type=dict[str, Any])
    except UNREADABLE:
        options = None
    if options is None or not options.keys() <= {*PROCESSOR_OPTIONS}:
        raise UsageError(
            f"--mm-processor-kwargs must be a JSON object with {' or '.join(PROCESSOR_OPTIONS)}, "
            f'such as {{"size": {{"longest_edge": 1024}}}}, not {text!r}.'
        )
    return options
