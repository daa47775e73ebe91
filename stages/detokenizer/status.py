"""One live sample in the detokenizer: a row's tokens in, its text, tool calls and logprob bytes out."""

import hashlib
from typing import Self

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.control import OutputSpec
from tokenbus.schemas.outputs import Extras, Finish, Logprob, PositionLogprobs
from tokenbus.schemas.params import TextParams
from tokenbus.stages.decoding.lexicon import Lexicon
from tokenbus.stages.decoding.offsets import Offsets
from tokenbus.stages.decoding.reader import Reader
from tokenbus.stages.formats.parser import CallParser, Ending


class DecodeStatus(msgspec.Struct, kw_only=True):
    cursor: Offsets
    reader: Reader
    calls: CallParser | None
    route: str = ""

    @classmethod
    def open(cls, lexicon: Lexicon, spec: OutputSpec, rid: str) -> Self:
        text, calls = spec.text, None
        if lexicon.parses(text):
            calls = CallParser(
                # Hashed, since a rid gives access to its stream and call ids travel on in chat histories.
                digest=hashlib.blake2b(rid.encode(), digest_size=11).hexdigest(),
                finds_calls=text.parse_tools,
                parallel=text.parallel_tool_calls,
                repairs=text.repairs_arguments,
                types=text.tool_types,
            )
        return cls(cursor=Offsets(), reader=Reader.open(lexicon, spec, wants_text=True), calls=calls)

    def decode(
        self, lexicon: Lexicon, tokens: list[int], extras: Extras | None
    ) -> tuple[str, str, Extras | None]:
        """Return the reasoning, the answer and the extras for a row's new tokens."""
        reader = self.reader
        if extras is not None:
            reader.note(extras)
        for token in tokens:
            reader.push(lexicon, token)
        if extras is not None:
            if extras.finish is not None:
                reader.finish(lexicon)
            extras = replace(
                extras,
                spec=None,
                source=0,
                logprobs=_with_pieces(extras.logprobs, lexicon, reader.params),
                prompt_logprobs=_with_pieces(extras.prompt_logprobs, lexicon, reader.params),
            )
        reasoning, answer = reader.take()
        if self.calls is not None:
            answer, extras = _parse_calls(self.calls, lexicon, answer, extras)
        return reasoning, "" if reader.params.calls_only else answer, extras


def _parse_calls(
    parser: CallParser, lexicon: Lexicon, answer: str, extras: Extras | None
) -> tuple[str, Extras | None]:
    assert lexicon.tools is not None
    finish = extras.finish if extras is not None else None
    parsed = parser.feed(lexicon.tools, answer, _ending(finish, lexicon) if finish else None)
    if finish is not None and finish.reason == "stop" and parser.complete:
        finish = replace(finish, reason="tool_calls")
    if parsed.calls or finish is not None:
        extras = replace(extras or Extras(), tool_calls=parsed.calls, finish=finish)
    return parsed.content, extras


def _ending(finish: Finish, lexicon: Lexicon) -> Ending:
    if finish.reason != "stop":
        return "cut"
    return "turn" if finish.matched in lexicon.eos_ids else "stop"


def _with_pieces(
    positions: list[PositionLogprobs], lexicon: Lexicon, text: TextParams
) -> list[PositionLogprobs]:
    pieces, special_ids = lexicon.vocab.pieces, lexicon.vocab.special_ids

    def fill(entry: Logprob) -> Logprob:
        return Logprob(token_id=entry.token_id, logprob=entry.logprob, piece=pieces[entry.token_id])

    return [
        PositionLogprobs(
            token=fill(at.token),
            top=[*map(fill, at.top)],
            chosen=[*map(fill, at.chosen)],
            state=at.state,
            skipped=at.token.token_id in special_ids and lexicon.hides(at.token.token_id, text),
        )
        for at in positions
    ]
