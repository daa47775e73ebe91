"""Logprobs as SGLang has them in `meta_info`: triples of logprob, token id, and text or null."""

from collections.abc import Iterable

from tokenbus.schemas.outputs import Logprob, PositionLogprobs
from tokenbus.schemas.params import LogprobParams

Triple = tuple[float | None, int, str | None]
Columns = dict[str, list[Triple | list[Triple] | None]]


def columns(side: str, positions: list[PositionLogprobs], wanted: LogprobParams, *, texts: bool) -> Columns:
    """The lists of one side, "input" or "output", with an entry for each position."""

    def triple(token: Logprob) -> Triple:
        return token.logprob, token.token_id, (token.piece or b"").decode(errors="replace") if texts else None

    def triples(tokens: Iterable[Logprob]) -> list[Triple] | None:
        return [*map(triple, tokens)] or None

    lists: Columns = {f"{side}_token_logprobs": [triple(at.token) for at in positions]}
    if wanted.top:
        lists[f"{side}_top_logprobs"] = [triples(at.top) for at in positions]
    if wanted.token_ids:
        lists[f"{side}_token_ids_logprobs"] = [triples(at.chosen) for at in positions]
    return lists


def input_columns(positions: list[PositionLogprobs], wanted: LogprobParams, *, texts: bool) -> Columns:
    """The first position is unscored wherever it lies. Clients that add up the rest rely on that."""
    unscored = [
        PositionLogprobs(token=Logprob(token_id=at.token.token_id, logprob=None, piece=at.token.piece))
        for at in positions[:1]
    ]
    return columns("input", unscored + positions[1:], wanted, texts=texts)
