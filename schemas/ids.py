"""Bus ids and seeds. Ids are generated, unguessable and fixed in length, so they are safe in subjects.

A request is one HTTP call. It has a sample for each of its prompts and each of its `n` choices,
numbered prompt * n + choice. A sample's id is its request's id followed by that number.

A private request is one whose prompt and output must not stay on disk. Its id says so, and names the key
that its messages are sealed with.
"""

import functools
import hashlib
import secrets
import zlib

REQUEST_ID_LENGTH = 24
SAMPLE_ID_SPACE = 0x10000
PRIVATE = "x"
"""The first character of a private request's id. The name of its key follows."""
KEY_NAME_LENGTH = 11
REQUEST_ID = f"[0-9a-f{PRIVATE}][0-9a-f]{{{REQUEST_ID_LENGTH - 1}}}"
"""A regular expression."""


def new_request_id() -> str:
    return secrets.token_hex(REQUEST_ID_LENGTH // 2)


def new_key_name() -> str:
    return new_request_id()[:KEY_NAME_LENGTH]


def new_private_id(key_name: str) -> str:
    return (PRIVATE + key_name + new_request_id())[:REQUEST_ID_LENGTH]


def key_name_of(rid: str) -> str | None:
    """None unless the request or sample is private."""
    return rid[1 : 1 + KEY_NAME_LENGTH] if rid.startswith(PRIVATE) else None


def sample_id(request_id: str, index: int) -> str:
    return f"{request_id}{index:04x}"


def request_id_of(rid: str) -> str:
    return rid[:REQUEST_ID_LENGTH]


def sample_index_of(rid: str) -> int:
    return int(rid[REQUEST_ID_LENGTH:], 16)


def label_key(label: str) -> str:
    """A caller's own name for something, in a form that is safe in a subject."""
    return hashlib.sha256(label.encode(errors="replace")).hexdigest()[:32]


@functools.lru_cache(4096)  # It is called for every row of every step.
def partition_of(rid: str, partitions: int) -> int:
    """The same for a request and all of its samples, so that they share one ordered log."""
    return zlib.crc32(rid[:REQUEST_ID_LENGTH].encode()) % partitions


def new_seed() -> int:
    return secrets.randbits(63)


def sample_seed(seed: int, choice: int) -> int:
    """The 63-bit seed of a prompt's `choice`-th sample."""
    digest = hashlib.blake2b(f"{seed}:{choice}".encode(), digest_size=8, person=b"sample seed").digest()
    return int.from_bytes(digest) >> 1
