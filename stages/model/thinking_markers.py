"""Finds the token sequences that delimit thinking, from the flags or else from the model.

The markers work under the rule in `schemas.thinking`: the start opens a block, and the natural
end and each phrase close it with their last token.
"""

import re
from contextlib import suppress

from msgspec.structs import replace

from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import MarkerFamily, Settings
from tokenbus.schemas.model import Markers
from tokenbus.schemas.thinking import Phase, Rule, State, ThinkingScan
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.formats.base import Thinking, ToolFormat
from tokenbus.stages.model.vocab import Vocab

CLOSING_SENTENCE = "\n\nI need to stop thinking now and give my answer directly."
"""Chosen with `benchmarks/closing_sentence.py`."""
ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}
_TAG = re.compile(r"<.*?>|\[.*?]")


def load_markers(settings: Settings, vocab: Vocab, template: str, tool_format: str | None) -> Markers | None:
    thinking = _given(settings) or _detected(vocab, template) or _named(settings.reasoning_parser, vocab)
    if thinking is None:
        _refuse_thinking_flags(settings)
        return None
    force = _unescape(settings.reasoning_force)
    if force is not None and not force.endswith(thinking.end):
        raise StartupError(
            f"--reasoning-force must end with the natural end {thinking.end!r}, but it is {force!r}."
        )
    form = FORMATS[tool_format] if tool_format else None
    opener = _unescape(settings.tool_call_start)
    end = _encode(vocab, thinking.end, "--reasoning-end")
    markers = Markers(
        start=_encode(vocab, thinking.start, "--reasoning-start"),
        end=end,
        # Encoded apart, since the wording's last characters could merge with the end's first.
        force=_encode(vocab, (force or "").removesuffix(thinking.end), "--reasoning-force") + end,
        tool=_spell(vocab, form.opener if form else "")
        if opener is None
        else _encode(vocab, opener, "--tool-call-start"),
        tool_closer=_spell(vocab, form.closer if form else ""),
        call_lead=form.lead if form else "",
        value_tags=(form or ToolFormat).value_tags,
        channels=thinking.channels,
    )
    _check(markers, vocab)
    own_lines = any(thinking.start + line_break in template for line_break in ("\n", "\\n"))
    brief = "\n" if own_lines else ""
    return replace(
        markers,
        sentence=_default_phrase(markers, vocab, CLOSING_SENTENCE + brief),
        brief=_default_phrase(markers, vocab, brief),
    )


def _given(settings: Settings) -> Thinking | None:
    start, end = _unescape(settings.reasoning_start), _unescape(settings.reasoning_end)
    if not start or not end:
        return None
    known = (form.thinking for form in FORMATS.values() if form.thinking[:2] == (start, end))
    return next(known, Thinking(start, end))


def _detected(vocab: Vocab, template: str) -> Thinking | None:
    """Models that do not reason may share a vocabulary with those that do, so the template decides."""
    for thinking in (form.thinking for form in FORMATS.values()):
        if _has_tokens(vocab, thinking) and (thinking.start in template or thinking.end in template):
            return thinking
    return None


def _named(family: MarkerFamily, vocab: Vocab) -> Thinking | None:
    thinking = FORMATS.get("harmony" if family == "openai_gptoss" else family, ToolFormat).thinking
    return thinking if family != "auto" and _has_tokens(vocab, thinking) else None


def _has_tokens(vocab: Vocab, thinking: Thinking) -> bool:
    tags = _TAG.findall(thinking.start + thinking.end)
    return all(vocab.tokenizer.token_to_id(tag) is not None for tag in tags)


def _unescape(flag: str | None) -> str | None:
    """A shell passes "\\n" on as two characters."""
    return flag and re.sub(r"\\([nrt\\])", lambda match: ESCAPES[match[1]], flag)


def _spell(vocab: Vocab, text: str) -> tuple[int, ...]:
    """Empty if the tokenizer cannot spell it, since the model then cannot write it."""
    with suppress(ValueError):
        return tuple(vocab.encode_fragment(text))
    return ()


def _encode(vocab: Vocab, text: str, flag: str) -> tuple[int, ...]:
    try:
        return tuple(vocab.encode_fragment(text))
    except ValueError as error:
        raise StartupError(f"Change {flag}: {error}.") from None


def _refuse_thinking_flags(settings: Settings) -> None:
    given = {
        "--thinking-token-budget": settings.thinking_token_budget != -1,
        "--min-answer-tokens": bool(settings.min_answer_tokens),
        "--reasoning-force": settings.reasoning_force is not None,
    }
    for flag, is_set in given.items():
        if is_set:
            raise StartupError(
                f"{flag} needs thinking markers, and {settings.model} has none that tokenbus knows. "
                "Set --reasoning-start and --reasoning-end."
            )


def _default_phrase(markers: Markers, vocab: Vocab, wording: str) -> tuple[int, ...]:
    """Empty if a marker that a flag gives occurs in the wording."""
    phrase = _spell(vocab, wording) + markers.end
    return phrase if _leads(Rule(markers, vocab.pieces), phrase, Phase.THINKING, Phase.BLANK) else ()


def _check(markers: Markers, vocab: Vocab) -> None:
    rule = Rule(markers, vocab.pieces)
    if not _leads(rule, markers.start, Phase.BLANK, Phase.THINKING) or markers.start == markers.tool:
        raise StartupError("--reasoning-start must differ from the natural end and from the tool opener.")
    if not _leads(rule, markers.end, Phase.THINKING, Phase.BLANK):
        raise StartupError("--reasoning-end must not contain the tool opener.")
    if not _leads(rule, markers.force, Phase.THINKING, Phase.BLANK):
        raise StartupError("--reasoning-force holds a marker before its own end. Reword it.")


def _leads(rule: Rule, tokens: tuple[int, ...], before: Phase, after: Phase) -> bool:
    """Whether the last of the tokens, and no other, takes the rule from one phase to the other."""
    scan = ThinkingScan(State(tools=True, phrase="force", phase=before), position=0)
    *earlier, last = (scan.advance(rule, token).state.phase for token in tokens)
    return last is after and set(earlier) <= {before}
