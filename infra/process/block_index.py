"""Brings the index of a block of nats-server 2.9 up to date with the messages that were erased from it.

The broker overwrites a message at once, but saves the index up to seconds later. After a crash in between, it
counts a message that it can neither read nor delete. Once that one is its block's oldest, the next write
makes the broker forget every other message in the block. And where a block ends with an erased message, the
broker starts by taking all of the block to be as old as its first. Later versions have no such files.
"""

import os
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

INDEX_HEADER = bytes([22, 1])
"""A magic number and a version. Seven varints, the block's last checksum and the deleted offsets follow."""
CHECKSUM_BYTES = 8
RECORD_HEADER = struct.Struct("<IQQ")
HAS_HEADERS, IS_ERASED = 1 << 31, 1 << 63


class _Record(NamedTuple):
    position: int
    time: int
    size: int
    is_erased: bool


def note_erasures(block: Path) -> None:
    """For a broker that is not running. Raises OSError, or ValueError for an index that is cut short."""
    index = block.with_suffix(".idx")
    if not (saved := index.read_bytes()).startswith(INDEX_HEADER):
        return
    rest = iter(saved[len(INDEX_HEADER) :])
    _, _, first, _, last, last_time, count = islice(_varints(rest), 7)
    checksum = bytes(islice(rest, CHECKSUM_BYTES))
    if index.stat().st_mtime_ns > block.stat().st_mtime_ns and checksum == _last_checksum(block):
        return
    deleted = {first + offset for offset in islice(_varints(rest), count)}
    records = list(_records(data := block.read_bytes()))
    if not (erased := {one.position for one in records if one.is_erased}):
        return
    live = [
        one for one in records if one.position >= first and not (one.is_erased or one.position in deleted)
    ]
    last = max(last, records[-1].position)
    first, first_time = (live[0].position, live[0].time) if live else (last + 1, 0)
    offsets = sorted(position - first for position in deleted | erased if position > first)
    # Times are signed, and so stored doubled.
    last_time = max(last_time, *(2 * one.time for one in records))
    head = [len(live), sum(one.size for one in live), first, 2 * first_time, last, last_time, len(offsets)]
    # An erasure syncs the file. Any other end may be damaged, and a wrong checksum makes the broker look.
    is_synced = (
        records[-1].is_erased
        and records[-1].position == last
        and sum(one.size for one in records) == len(data)
    )
    checksum = data[-CHECKSUM_BYTES:] if is_synced else bytes(CHECKSUM_BYTES)
    block.with_suffix(".fss").unlink(missing_ok=True)  # its counts by subject
    with index.open("r+b") as file:  # Without truncating, so that a crash leaves one index or the other.
        file.write(INDEX_HEADER + _encoded(head) + checksum + _encoded(offsets))


def _last_checksum(block: Path) -> bytes:
    with block.open("rb") as file:
        file.seek(-CHECKSUM_BYTES, os.SEEK_END)
        return file.read()


def _records(block: bytes) -> Iterator[_Record]:
    start = 0
    while start + RECORD_HEADER.size <= len(block):
        length, position, time = RECORD_HEADER.unpack_from(block, start)
        length &= ~HAS_HEADERS
        if length < RECORD_HEADER.size or (start := start + length) > len(block):
            return  # a write that was cut short
        yield _Record(position & ~IS_ERASED, time, length, bool(position & IS_ERASED))


def _varints(data: Iterator[int]) -> Iterator[int]:
    value = shift = 0
    for byte in data:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            yield value
            value = shift = 0


def _encoded(values: list[int]) -> bytes:
    data = bytearray()
    for value in values:
        *low, high = [value >> shift & 0x7F for shift in range(0, value.bit_length() or 1, 7)]
        data += bytes([*(group | 0x80 for group in low), high])
    return bytes(data)
