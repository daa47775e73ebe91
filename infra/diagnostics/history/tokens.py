"""Each token that a sample sent, with its text and its part in the thinking. It needs no tokenizer."""

from collections import defaultdict
from typing import Literal

import msgspec

from tokenbus.infra.bus import SAMPLED, TEXT
from tokenbus.infra.diagnostics.history.request import History, Output, Row, outputs
from tokenbus.schemas.control import Claim, OutputSpec
from tokenbus.schemas.model import Markers
from tokenbus.schemas.reasoning_parser import ReasoningParser
from tokenbus.schemas.thinking import Role, Rule

_MARKERS: dict[Role, Literal["start", "end"]] = {Role.START: "start", Role.END: "end"}


class Token(msgspec.Struct, kw_only=True):
    offset: int
    id: int
    kind: Literal["reasoning", "forced", "answer"] = "answer"
    """A forced token belongs to the reasoning too, and so do the thinking markers."""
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
    tokens = [token for row in output.rows for token in _tokens_in(row)]
    card, spec = history.prompts and history.prompts.card, _spec_of(history, rid)
    if card and card.markers and spec and spec.thinking and not output.gap:
        _classify(tokens, card.markers, spec, output)
    _hand_out_text(tokens, output.rows)
    return tokens


def _tokens_in(row: Row) -> list[Token]:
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


def _classify(tokens: list[Token], markers: Markers, spec: OutputSpec, output: Output) -> None:
    # The log has only the bytes of the tokens that decided something. Without the rest, the rule cannot see
    # that a character is unfinished. That is harmless: a token sampled then is not the forced phrase's.
    rule = Rule(
        markers, defaultdict(bytes, (item for row in output.rows for item in row.extras.pieces.items()))
    )
    split = ReasoningParser.after_prompt(rule, spec)
    roles: list[tuple[int, Role]] = []
    split.requested_at = output.close_thinking_at
    stopped = output.finish is not None and isinstance(output.finish.matched, int)
    for token in tokens:
        if (forced := split.forced(rule)) and forced.token == token.id:
            token.kind = "forced"
        roles += split.push(rule, token.id, token.id, ends_turn=stopped and token is tokens[-1])
    for token, (_, role) in zip(tokens, [*roles, *split.finish(cut=False)], strict=True):
        token.marker = _MARKERS.get(role)
        if role is not Role.ANSWER and token.kind != "forced":
            token.kind = "reasoning"
    for at in range(len(tokens)) if spec.text.parse_tools else ():
        opener = tokens[at : at + len(markers.tool)]
        if tuple(token.id for token in opener if token.kind == "answer") == markers.tool:
            for token in opener:
                token.marker = "tool"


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
