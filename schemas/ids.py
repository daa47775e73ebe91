"""Bus ids and seeds. Ids are generated, unguessable and fixed in length, so they are safe in subjects.

A request is one HTTP call. It has a sample for each of its prompts and each of its `n` choices,
numbered prompt * n + choice. A sample's id is its request's id followed by that number.
"""

import hashlib
import secrets
import zlib

REQUEST_ID_LENGTH = 24
SAMPLE_ID_SPACE = 0x10000


def new_request_id() -> str:
    return secrets.token_hex(REQUEST_ID_LENGTH // 2)


def sample_id(request_id: str, index: int) -> str:
    return f"{request_id}{index:04x}"


def request_id_of(rid: str) -> str:
    return rid[:REQUEST_ID_LENGTH]


def sample_index_of(rid: str) -> int:
    return int(rid[REQUEST_ID_LENGTH:], 16)


def label_key(label: str) -> str:
    """A caller's own name for something, in a form that is safe in a subject."""
    return hashlib.sha256(label.encode(errors="replace")).hexdigest()[:32]


def partition_of(rid: str, partitions: int) -> int:
    """The same for a request and all of its samples, so that they share one ordered log."""
    return zlib.crc32(rid[:REQUEST_ID_LENGTH].encode()) % partitions


def new_seed() -> int:
    return secrets.randbits(63)


def sample_seed(seed: int, choice: int) -> int:
    """The 63-bit seed of a prompt's `choice`-th sample."""
    digest = hashlib.blake2b(f"{seed}:{choice}".encode(), digest_size=8, person=b"sample seed").digest()
    return int.from_bytes(digest) >> 1
