"""Logprobs as SGLang asks for them, and as it has them in `meta_info`: triples of logprob, id and text."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from tokenbus.gateway import limits
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound.thinking import ThinkingFields
from tokenbus.gateway.sglang.spread import Spread
from tokenbus.schemas.outputs import Logprob, PositionLogprobs
from tokenbus.schemas.params import INT32_MAX, LogprobParams

Triple = tuple[float | None, int, str | None]
Columns = dict[str, list[Triple | list[Triple] | None]]
StartLength = Annotated[int, Meta(ge=-1, le=INT32_MAX)]


class LogprobFields(ThinkingFields, kw_only=True):
    return_logprob: bool | list[bool] = False
    logprob_start_len: StartLength | list[StartLength | None] | None = None
    top_logprobs_num: limits.TopLogprobs | list[limits.TopLogprobs | None] | None = None
    token_ids_logprob: list[limits.TokenId | list[limits.TokenId] | None] = []
    return_text_in_logprobs: bool = False

    def logprobs(self, each: Spread) -> list[LogprobParams | None]:
        flat = [token for token in self.token_ids_logprob if isinstance(token, int)]
        if len(flat) == len(self.token_ids_logprob):
            chosen = [flat] * each.size
        elif flat:
            raise invalid("token_ids_logprob", "a list holds either token ids or lists of them, not both")
        else:
            chosen = [
                ids if isinstance(ids, list) else []
                for ids in each.listed("token_ids_logprob", self.token_ids_logprob)
            ]
        if max(map(len, chosen)) > limits.MAX_CHOSEN_LOGPROBS:
            raise invalid("token_ids_logprob", f"a prompt may have {limits.MAX_CHOSEN_LOGPROBS} ids")
        return [
            LogprobParams(top=top or 0, token_ids=ids, prompt_from=None if start == -1 else start)
            if wanted
            else None
            for wanted, start, top, ids in zip(
                each("return_logprob", self.return_logprob),
                each("logprob_start_len", self.logprob_start_len),
                each("top_logprobs_num", self.top_logprobs_num),
                chosen,
                strict=True,
            )
        ]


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
