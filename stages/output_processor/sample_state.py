"""One live sample in the output processor: who holds it, which of its tokens count, and why it ends.

After each token the reasons to finish are tried in order: stop id or EOS, stop string, length. An executor's
failure applies only if its row's tokens have not finished the sample.
"""

from typing import Self

import msgspec
from msgspec.structs import replace

from tokenbus.schemas import quarantine, timestamps
from tokenbus.schemas.control import Claim, HolderEvent, OutputSpec, Progress
from tokenbus.schemas.outputs import Extras, Finish
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.timeline import Stamps
from tokenbus.stages.decoding.offsets import NO_EXTRAS, Offsets, failed
from tokenbus.stages.decoding.output_parser import DecodeConfig, OutputParser


class Ownership(msgspec.Struct, kw_only=True):
    """Which executor holds the sample, and how many earlier holders crashed. See `schemas.quarantine`.

    A holder that is superseded without having released the sample has crashed. Progress clears the counts.
    """

    first_attempt: int
    attempt: int
    """Only this attempt's rows count."""
    progress: int = 0
    """How far the sample had come when this attempt began."""
    latest: HolderEvent | None = None
    """What this attempt's holder last said, apart from "running"."""
    waiting: bool = False
    """This attempt's holder would have said so if it had begun to run the sample."""
    crashes: int = 0
    waiting_crashes: int = 0
    lone_crashes: int = 0

    @property
    def suspect(self) -> bool:
        return quarantine.EXECUTOR.is_suspect(self.crashes, self.waiting_crashes)

    @property
    def guilty(self) -> bool:
        return quarantine.EXECUTOR.is_guilty(self.lone_crashes)

    def pass_to(self, attempt: int, progress: int, *, waiting: bool) -> None:
        if self.latest == "alone":
            self.lone_crashes = 0 if progress > self.progress else self.lone_crashes + 1
        elif progress > self.progress:
            self._clear()
        elif self.latest != "released":
            if self.waiting:
                self.waiting_crashes += 1
            else:
                self.crashes += 1
        self.attempt, self.progress, self.latest, self.waiting = attempt, progress, None, waiting

    def note(self, attempt: int, event: HolderEvent) -> None:
        if attempt != self.attempt:
            return
        self.waiting = False
        if event != "running":  # the engine's thread may say so after the job was released
            self.latest = event
        if event == "survived":
            self._clear()

    def _clear(self) -> None:
        self.crashes = self.waiting_crashes = self.lone_crashes = 0


class LiveSample(msgspec.Struct, kw_only=True):
    route: str
    ownership: Ownership
    prompt_len: int
    max_tokens: int
    offsets: Offsets
    parser: OutputParser
    unsent_spec: OutputSpec | None
    """The spec goes to the detokenizer with the first row, and is then None."""
    weight_version: str
    weights: str
    """These two are as in the holder's claim."""
    end_requested: bool = False
    stamps: Stamps = Stamps()
    reasoning_tokens: int = 0
    """As of the last row that was accepted. A bad row leaves it as it was."""

    @classmethod
    def open(cls, config: DecodeConfig, claim: Claim, attempt: int) -> Self:
        spec = claim.spec
        return cls(
            route=claim.route,
            ownership=Ownership(first_attempt=attempt, attempt=attempt, waiting=claim.announces),
            prompt_len=spec.prompt_len,
            max_tokens=spec.stop.max_tokens,
            offsets=Offsets(),
            parser=OutputParser.open(config, spec, wants_text=False),
            unsent_spec=spec,
            weight_version=claim.weight_version,
            weights=claim.weights,
        )

    @property
    def owes_end_thinking(self) -> bool:
        thinking = self.parser.thinking
        if not self.end_requested or thinking is None:
            return False
        return thinking.requested_at == INT32_MAX or thinking.scan.is_open

    def would_mix_weights(self, claim: Claim) -> bool:
        """Whether the sample has output, and this claim is by an executor with other weights."""
        has_output = self.offsets.offset or self.offsets.prompt_offset
        same = claim.weight_version == self.weight_version and self.weights in ("", claim.weights)
        return bool(has_output) and not same

    def pass_to(self, claim: Claim, attempt: int) -> None:
        self.weight_version, self.weights = claim.weight_version, claim.weights
        progress = self.offsets.offset + self.offsets.prompt_offset
        self.ownership.pass_to(attempt, progress, waiting=claim.announces)

    def progress(self, rid: str) -> Progress:
        thinking = self.parser.thinking
        return Progress(
            rid=rid,
            tokens=self.offsets.offset,
            prompt_offset=self.offsets.prompt_offset,
            close_thinking_at=INT32_MAX if thinking is None else thinking.requested_at,
        )

    def accept(
        self, config: DecodeConfig, offset: int, tokens: list[int], extras: Extras | None, position: int
    ) -> tuple[list[int], Extras | None]:
        """Return the part of an executor's row that is new and precedes any finish."""
        room = self.max_tokens - self.offsets.offset
        tokens, extras = self.offsets.trim(offset, tokens, extras)
        parser = self.parser
        if extras is not None:
            parser.note(extras)
            if extras.stats is not None:
                extras = replace(extras, stats=replace(extras.stats, weight_version=self.weight_version))

        kept, finish = 0, None
        for token in tokens[:room]:
            parser.push(config, token)
            kept += 1
            if parser.matched is not None:
                finish = Finish(reason="stop", matched=parser.matched)
                break
        else:
            if kept == room and (kept or self._prompt_is_done(extras)):
                finish = Finish(reason="length")
            elif extras is not None and extras.failure is not None:
                finish = failed(extras.failure)
        if parser.decoder is not None:
            parser.take()
        if parser.thinking is not None:
            self.reasoning_tokens = parser.thinking.reasoning_tokens

        if finish is not None:
            extras = extras or NO_EXTRAS
            end = self.offsets.offset - len(tokens) + kept
            forced, finish = [at for at in extras.forced if at < end], self.close(config, finish)
            extras = replace(extras, logprobs=extras.logprobs[:kept], forced=forced, finish=finish)
            tokens = tokens[:kept]
        if self.unsent_spec is not None:
            extras = replace(extras or NO_EXTRAS, spec=self.unsent_spec, source=position)
            self.unsent_spec = None
        return tokens, extras

    def stamp(self, tokens: list[int], extras: Extras | None, stored: float) -> Extras | None:
        """Add the sample's stamps to an accepted row, whose input the broker stored at that time."""
        if not stored:
            return extras
        self.stamps = timestamps.sampled(self.stamps, tokens, extras, stored)
        if extras is not None and extras.finish is not None:
            self.stamps = replace(self.stamps, last_sampled=stored)
        return replace(extras or NO_EXTRAS, stamps=self.stamps)

    def close(self, config: DecodeConfig, finish: Finish) -> Finish:
        self.parser.finish(config)
        finish = replace(finish, weight_version=self.weight_version)
        if (thinking := self.parser.thinking) is None:
            return finish
        self.reasoning_tokens = thinking.reasoning_tokens
        return replace(finish, reasoning_end=thinking.reasoning_end)

    def _prompt_is_done(self, extras: Extras | None) -> bool:
        """With `max_tokens` 0, the sample lasts until all of its prompt logprobs have come."""
        if extras is not None and extras.failure is not None:
            return False
        return not 0 < self.offsets.prompt_offset < self.prompt_len
