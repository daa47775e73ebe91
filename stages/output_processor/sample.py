"""Which executor holds a sample, and how many of those that held it before have crashed.

A holder that is superseded without having released the sample has crashed. Progress clears the counts.
`schemas.quarantine` says what they mean.
"""

from typing import Self

import msgspec
from msgspec.structs import replace

from tokenbus.schemas import quarantine, stamping
from tokenbus.schemas.control import HolderEvent, OutputSpec, Progress
from tokenbus.schemas.outputs import Extras, Finish
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.timeline import Stamps
from tokenbus.stages.decoding.offsets import NO_EXTRAS, Offsets, failed
from tokenbus.stages.decoding.output_parser import Lexicon, Reader


class Custody(msgspec.Struct, kw_only=True):
    first_attempt: int
    attempt: int
    """Only this attempt's rows count."""
    progress: int = 0
    """How far the sample had come when this attempt began."""
    latest: HolderEvent | None = None
    crashes: int = 0
    lone_crashes: int = 0

    @property
    def suspect(self) -> bool:
        return quarantine.EXECUTOR.is_suspect(self.crashes)

    @property
    def guilty(self) -> bool:
        return quarantine.EXECUTOR.is_guilty(self.lone_crashes)

    def pass_to(self, attempt: int, progress: int) -> None:
        if self.latest == "alone":
            self.lone_crashes = 0 if progress > self.progress else self.lone_crashes + 1
        elif progress > self.progress:
            self.crashes = self.lone_crashes = 0
        elif self.latest != "released":
            self.crashes += 1
        self.attempt, self.progress, self.latest = attempt, progress, None

    def note(self, attempt: int, event: HolderEvent) -> None:
        if attempt == self.attempt:
            self.latest = event
            if event == "survived":
                self.crashes = self.lone_crashes = 0


class LiveSample(msgspec.Struct, kw_only=True):
    route: str
    custody: Custody
    prompt_len: int
    max_tokens: int
    cursor: Offsets
    reader: Reader
    unsent_spec: OutputSpec | None
    """It goes to the detokenizer with the first row."""
    end_requested: bool = False
    stamps: Stamps = Stamps()

    @classmethod
    def open(cls, lexicon: Lexicon, spec: OutputSpec, route: str, attempt: int) -> Self:
        return cls(
            route=route,
            custody=Custody(first_attempt=attempt, attempt=attempt),
            prompt_len=spec.prompt_len,
            max_tokens=spec.stop.max_tokens,
            cursor=Offsets(),
            reader=Reader.open(lexicon, spec, wants_text=False),
            unsent_spec=spec,
        )

    @property
    def reasoning_tokens(self) -> int:
        split = self.reader.split
        return 0 if split is None else split.reasoning_tokens

    @property
    def owes_end_thinking(self) -> bool:
        split = self.reader.split
        if not self.end_requested or split is None:
            return False
        return split.requested_at == INT32_MAX or split.scan.is_open

    def pass_to(self, attempt: int) -> None:
        self.custody.pass_to(attempt, self.cursor.offset + self.cursor.prompt_offset)

    def progress(self, rid: str) -> Progress:
        split = self.reader.split
        return Progress(
            rid=rid,
            tokens=self.cursor.offset,
            prompt_offset=self.cursor.prompt_offset,
            close_thinking_at=INT32_MAX if split is None else split.requested_at,
        )

    def judge(
        self, lexicon: Lexicon, offset: int, tokens: list[int], extras: Extras | None, position: int
    ) -> tuple[list[int], Extras | None]:
        """Return the part of an executor's row that is new and precedes any finish."""
        room = self.max_tokens - self.cursor.offset
        tokens, extras = self.cursor.trim(offset, tokens, extras)
        reader = self.reader
        if extras is not None:
            reader.note(extras)

        kept, finish = 0, None
        for token in tokens[:room]:
            reader.push(lexicon, token)
            kept += 1
            if reader.matched is not None:
                finish = Finish(reason="stop", matched=reader.matched)
                break
        else:
            if kept == room and (kept or self._prompt_is_done(extras)):
                finish = Finish(reason="length")
            elif extras is not None and extras.failure is not None:
                finish = failed(extras.failure)
        if reader.decoder is not None:
            reader.take()

        if finish is not None:
            extras = extras or NO_EXTRAS
            extras = replace(extras, logprobs=extras.logprobs[:kept], finish=self.close(lexicon, finish))
            tokens = tokens[:kept]
        if self.unsent_spec is not None:
            extras, self.unsent_spec = (
                replace(extras or NO_EXTRAS, spec=self.unsent_spec, source=position),
                None,
            )
        return tokens, extras

    def stamp(self, tokens: list[int], extras: Extras | None, stored: float) -> Extras | None:
        """Add its stamps to a judged row, whose input the broker stored at that time."""
        if not stored:
            return extras
        self.stamps = stamping.sampled(self.stamps, tokens, extras, stored)
        if extras is not None and extras.finish is not None:
            self.stamps = replace(self.stamps, last_sampled=stored)
        return replace(extras or NO_EXTRAS, stamps=self.stamps)

    def close(self, lexicon: Lexicon, finish: Finish) -> Finish:
        self.reader.finish(lexicon)
        split = self.reader.split
        return finish if split is None else replace(finish, reasoning_end=split.reasoning_end)

    def _prompt_is_done(self, extras: Extras | None) -> bool:
        """With `max_tokens` 0, the sample lasts until all of its prompt logprobs have come."""
        if extras is not None and extras.failure is not None:
            return False
        return not 0 < self.cursor.prompt_offset < self.prompt_len
