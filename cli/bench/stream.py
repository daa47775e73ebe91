"""Times one streamed completion. A stream counts only if it ends with exactly the tokens asked for."""

import time
from array import array
from dataclasses import dataclass

import msgspec

from tokenbus.cli.bench import BenchError
from tokenbus.cli.bench.client import excerpt
from tokenbus.schemas.codec import UNREADABLE

LONGEST_LINE = 2**24


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


@dataclass(frozen=True)
class Timing:
    """Times are on the monotonic clock, which a machine's processes share."""

    start: float
    chunks: "array[float]"
    end: float
    usage: Usage


class Stopwatch:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._chunks = array("d")
        self._usage: Usage | None = None
        self._partial_line = b""

    def receive(self, data: bytes) -> None:
        now = time.monotonic()
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        if len(self._partial_line) > LONGEST_LINE:
            raise BenchError("the reply is not an event stream")
        for line in lines:
            if not line.startswith(b"data:") or (payload := line[5:].strip()) == b"[DONE]":
                continue
            try:
                event = _decode(payload)
            except UNREADABLE:
                raise BenchError(f"unexpected event: {excerpt(payload)}") from None
            if event.error:
                raise BenchError(f"a stream failed: {excerpt(payload)}")
            if event.choices:
                self._chunks.append(now)
            self._usage = event.usage or self._usage

    def stop(self, max_tokens: int) -> Timing:
        if self._usage is None or not self._chunks:
            raise BenchError(f"A stream ended after {len(self._chunks)} chunks, without its output or usage.")
        if (got := self._usage.completion_tokens) != max_tokens:
            raise BenchError(f"A stream asked for {max_tokens} tokens and got {got}.")
        return Timing(self._start, self._chunks, time.monotonic(), self._usage)
