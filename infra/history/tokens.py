"""Each token that a sample sent, with its text and its part in the thinking. It needs no tokenizer."""

from collections import defaultdict
from typing import Literal

import msgspec
from msgspec.structs import replace

from tokenbus.infra.bus import SAMPLED, TEXT
from tokenbus.infra.history.output import Output, Row, outputs
from tokenbus.infra.history.request import History
from tokenbus.schemas.control import Claim, OutputSpec
from tokenbus.schemas.model import Markers
from tokenbus.schemas.params import ThinkingParams
from tokenbus.schemas.thinking import Marker, ThinkingScan


class Token(msgspec.Struct, kw_only=True):
    offset: int
    id: int
    kind: Literal["reasoning", "forced", "answer"] = "answer"
    """A forced token belongs to the reasoning too, and so do a block's markers."""
    marker: Literal["start", "end", "tool"] | None = None
    """The marker that it is a part of. Chat leaves a marker's text out."""
    text: str = ""
    """What was sent with it, a tool call's name and arguments included. Text that was held back, such as
    half a character, comes with a later token, and a row of several tokens gives its text to the last."""
    logprob: float | None = None
    attempt: int
    time: float
    """When its text was stored, on the broker's clock."""


def tokens_of(history: History, rid: str, output: Output | None = None) -> list[Token]:
    """For many samples, pass each one's `output` of the text log, so that it is read only once."""
    output = output or outputs(history.logs[TEXT.name])[rid]
    tokens = [token for row in output.rows for token in _bare(row)]
    card, spec = history.prompts and history.prompts.card, _spec_of(history, rid)
    if card and card.markers and spec and spec.thinking and not output.gap:
        limits = replace(spec.thinking, close_at=min(spec.thinking.close_at, output.close_thinking_at))
        _sort(tokens, card.markers, spec, limits)
    _hand_out_text(tokens, output.rows)
    return tokens


def _bare(row: Row) -> list[Token]:
    tokens = [
        Token(offset=offset, id=token, attempt=row.attempt, time=row.time)
        for offset, token in enumerate(row.token_ids, row.offset)
    ]
    for token, logprobs in zip(tokens, row.extras.logprobs, strict=False):
        token.logprob = logprobs.token.logprob
    return tokens


def _spec_of(history: History, rid: str) -> OutputSpec | None:
    claims = (entry.message for entry in history.logs[SAMPLED.name])
    return next((claim.spec for claim in claims if isinstance(claim, Claim) and rid in claim.rids), None)


def _sort(tokens: list[Token], markers: Markers, spec: OutputSpec, limits: ThinkingParams) -> None:
    scan = ThinkingScan.after_context(markers, spec, limits)
    # Without bytes no character looks unfinished. But while one was, the token is not the phrase's.
    pieces: defaultdict[int, bytes] = defaultdict(bytes)
    for end, token in enumerate(tokens, 1):
        if scan.is_open:
            token.kind = "forced" if scan.forced_token(markers, limits, pieces) == token.id else "reasoning"
        match scan.advance(markers, token.id):
            case Marker.START | Marker.REPEATED_START:
                for part in tokens[max(end - len(markers.start), 0) : end]:
                    part.kind, part.marker = "forced" if part.kind == "forced" else "reasoning", "start"
            case Marker.END:
                for part in tokens[max(end - len(markers.end), 0) : end]:
                    part.marker = "end"
            case Marker.TOOL:
                for part in tokens[max(end - len(markers.tool), 0) : end]:
                    part.kind, part.marker = "answer", "tool"


def _hand_out_text(tokens: list[Token], rows: list[Row]) -> None:
    count = 0
    for row in rows:
        start, count = count, count + len(row.token_ids)
        if not count:
            continue
        last = tokens[count - 1]
        thoughts = [token for token in tokens[max(start - 1, 0) : count] if token.kind != "answer"]
        (thoughts[-1] if thoughts else last).text += row.reasoning
        last.text += row.text + "".join((call.name or "") + call.arguments for call in row.extras.tool_calls)
