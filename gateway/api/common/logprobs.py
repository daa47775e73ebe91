"""Logprobs in their three shapes: chat's, the legacy one of completions, and vLLM's `prompt_logprobs`.

`top` is how many alternatives to show; the bus may carry more, for another shape's sake.
"""

from collections.abc import Callable, Iterable

from tokenbus.schemas.outputs import Logprob, PositionLogprobs

Namer = Callable[[Logprob], str]

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def name_by_text(token: Logprob) -> str:
    """A token that is not whole characters is spelled as OpenAI does, so that no two look alike."""
    piece = token.piece or b""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def name_by_id(token: Logprob) -> str:
    return f"token_id:{token.token_id}"


def chat_logprobs(positions: list[PositionLogprobs], top: int, name: Namer) -> dict[str, object]:
    def entry(token: Logprob) -> dict[str, object]:
        return {"token": name(token), "logprob": token.logprob, "bytes": list(token.piece or b"")}

    def describe(position: PositionLogprobs) -> dict[str, object]:
        described = entry(position.token) | {"top_logprobs": [entry(token) for token in position.top[:top]]}
        return described | {"forced": True} if position.forced else described

    return {"content": [*map(describe, positions)]}


def legacy_logprobs(
    positions: list[PositionLogprobs], offsets: list[int], top: int, name: Namer
) -> dict[str, object]:
    def alternatives(position: PositionLogprobs) -> dict[str, float | None] | None:
        if position.token.logprob is None:
            return None
        named: dict[str, float | None] = {}
        for token in (*position.top[:top], position.token):
            named.setdefault(name(token), token.logprob)
        return named

    return {
        "tokens": [name(position.token) for position in positions],
        "token_logprobs": [position.token.logprob for position in positions],
        "top_logprobs": [alternatives(position) for position in positions],
        "text_offset": offsets,
    }


def prompt_logprobs(positions: list[PositionLogprobs], top: int) -> list[dict[int, object] | None]:
    """The prompt's own token comes first. Its rank is known only if it is among the likeliest."""

    def by_id(position: PositionLogprobs) -> dict[int, object]:
        ranks = {token.token_id: rank for rank, token in enumerate(position.top, 1)}
        return {
            token.token_id: {
                "logprob": token.logprob,
                "rank": ranks.get(token.token_id),
                "decoded_token": name_by_text(token),
            }
            for token in (position.token, *position.top[:top])
        }

    return [None if position.token.logprob is None else by_id(position) for position in positions]


def characters(piece: bytes) -> int:
    """How many characters begin in `piece`."""
    return len(piece.translate(None, _CONTINUATION_BYTES))


def offsets_in(text: str, positions: Iterable[PositionLogprobs]) -> list[int]:
    """Where each of a prompt's tokens begins. One that is not in the text, such as BOS, takes no room."""
    encoded, offsets, cursor, offset = text.encode(), [], 0, 0
    for position in positions:
        offsets.append(offset)
        piece = position.token.piece or b""
        # SentencePiece puts a space before the first word.
        for form in (piece, piece.removeprefix(b" ")):
            if encoded.startswith(form, cursor):
                cursor += len(form)
                offset += characters(form)
                break
    return offsets
