"""Walks a file's parts before Pillow does, so that the work of decoding is bounded by pixels and bytes.

Otherwise a small file could hold a tokenizer, and every request behind it, for minutes.
"""

import re
import struct

MAX_JPEG_SCANS = 64
"""Each is a pass over all the pixels, and may take a few bytes. A progressive photo has about ten."""
MAX_JPEG_SEGMENTS = 2048

_PNG = b"\x89PNG\r\n\x1a\n"
_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_CHUNK_HEADER, _CHECKSUM_BYTES = struct.Struct(">I4s"), 4
_JPEG, _SCAN, _END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xc7\xc9-\xcf\xd9-\xef\xfe]")
"""The end, and those that a length follows."""


def bounded(data: bytes) -> bytes:
    """The same picture. Raises ValueError."""
    if data.startswith(_JPEG):
        _check_jpeg(data)
    return _png_without_metadata(data) if data.startswith(_PNG) else data


def _png_without_metadata(data: bytes) -> bytes:
    """Pillow inflates every text and profile, and refuses a sound picture if one is large or damaged."""
    kept, start = [_PNG], len(_PNG)
    while start + _CHUNK_HEADER.size <= len(data):
        length, kind = _CHUNK_HEADER.unpack_from(data, start)
        end = start + _CHUNK_HEADER.size + length + _CHECKSUM_BYTES
        if kind in _PICTURE_CHUNKS:
            kept.append(data[start:end])
        start = end
    return b"".join(kept)


def _check_jpeg(data: bytes) -> None:
    """Only the first picture counts: a phone puts others, or a video, behind it."""
    scans, start = 0, len(_JPEG)
    for _ in range(MAX_JPEG_SEGMENTS):
        marker = _MARKER.search(data, start)
        if marker is None or (marker[0] == _END and scans):
            return
        scans += marker[0] == _SCAN
        if scans > MAX_JPEG_SCANS:
            raise ValueError(f"over {MAX_JPEG_SCANS} scans")
        start = marker.end()
        if marker[0] != _END:
            start += max(int.from_bytes(data[start : start + 2]), 2)
    raise ValueError(f"over {MAX_JPEG_SEGMENTS:,} segments")
