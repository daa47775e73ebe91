"""A batch's output and error files while it runs. They are also its only record of which lines are done."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from tokenbus.infra.bus.files import PIECE_BYTES, FileStore, LineSet
from tokenbus.infra.bus.keyring import Key
from tokenbus.schemas.batches import BatchRecord, FileRecord, LineResult, TokenCounts


@dataclass
class _File:
    id: str
    kind: str
    key: Key | None = None
    unstored: list[tuple[LineResult, bytes]] = field(default_factory=list)
    lines: int = 0
    size: int = 0
    end: int = 0
    omitted: list[int] = field(default_factory=list)


class Results:
    def __init__(self, store: FileStore, batch: BatchRecord) -> None:
        self._store = store
        self._output, self._errors = _File(batch.output_file, "output"), _File(batch.error_file, "error")
        self.done = LineSet()
        self._tokens = TokenCounts()
        self._unstored_bytes = 0
        self._flushing = asyncio.Lock()

    @classmethod
    async def stored(cls, store: FileStore, batch: BatchRecord) -> "Results":
        """What all gateways have stored so far. Of a line's results, the first success counts."""
        results, succeeded = cls(store, batch), LineSet()
        for file in (results._output, results._errors):
            async for write in store.writes(file.id):
                file.end = write.position
                for result in write.results:
                    if file is results._output:
                        succeeded.add(result.line)
                    elif result.line in succeeded:
                        file.omitted.append(result.line)
                    if results.done.add(result.line):
                        results._count(file, result)
        return results

    @property
    def is_due(self) -> bool:
        """Whether to flush before more is added."""
        return self._unstored_bytes >= PIECE_BYTES

    def add(self, line: int, text: bytes, tokens: TokenCounts, *, failed: bool) -> None:
        self.done.add(line)
        (self._errors if failed else self._output).unstored.append(
            (LineResult(line, len(text), tokens), text)
        )
        self._unstored_bytes += len(text)

    async def flush(self, check_room: Callable[[], Awaitable[None]]) -> None:
        """Raises StoreFullError. If it is cancelled, the next flush writes the same again."""
        async with self._flushing:
            for file in (self._output, self._errors):
                if taken := file.unstored[:]:
                    await check_room()
                    results, data = [result for result, _ in taken], b"".join(text for _, text in taken)
                    file.key = file.key or await self._store.create_key(file.id)
                    await self._store.append(file.id, file.key, data, results)
                    del file.unstored[: len(taken)]
                    self._unstored_bytes -= len(data)
                    for result in results:
                        self._count(file, result)

    def counted(self, batch: BatchRecord) -> BatchRecord:
        """The record with the counts of what is stored."""
        output, errors = self._output, self._errors
        size = output.size + errors.size
        return replace(batch, completed=output.lines, failed=errors.lines, tokens=self._tokens, size=size)

    def files(self, batch: BatchRecord) -> list[FileRecord]:
        """Those that have a line. Call it on what `stored` has just returned."""
        return [
            FileRecord(
                id=file.id,
                tenant=batch.tenant,
                created_at=int(time.time()),
                keep_seconds=batch.keep_seconds,
                size=file.size,
                filename=f"{batch.id}_{file.kind}.jsonl",
                purpose="batch_output",
                end=file.end,
                omitted=file.omitted,
            )
            for file in (self._output, self._errors)
            if file.lines
        ]

    def _count(self, file: _File, result: LineResult) -> None:
        file.lines += 1
        file.size += result.size
        self._tokens += result.tokens
