"""Messages to and from msgpack: a map of named fields, with a `type` and a `version`."""

import msgspec

from tokenbus.schemas.adapters import AdapterOrder, AdapterSet
from tokenbus.schemas.archive import ArchiveEntry, EraseReq, ErasureNote, Part, Transcript
from tokenbus.schemas.base import FORMAT_VERSION, Message
from tokenbus.schemas.batches import BatchRecord, FileKey, FilePiece, FileRecord
from tokenbus.schemas.control import (
    AbortReq,
    Claim,
    ClaimVerdict,
    EndThinkingReq,
    HolderNote,
    JobOffer,
    StopReq,
)
from tokenbus.schemas.conversations import (
    ResponseDeletion,
    ResponseInput,
    ResponseResult,
    SessionRecord,
    TurnRecord,
)
from tokenbus.schemas.orders import EarlyAbort, Order, OrderConfirmation
from tokenbus.schemas.outputs import BatchSampledOutput, BatchStrOutput, BatchTokenIDOutput
from tokenbus.schemas.pooling import BatchEmbeddingOutput, EmbeddingReqInput, TokenizedEmbeddingReqInput
from tokenbus.schemas.pools import PrefillReq, PrefillStatus
from tokenbus.schemas.prefixes import CacheAdvert
from tokenbus.schemas.records import (
    ClaimsNotice,
    IdempotencyRecord,
    LabelRecord,
    Ledger,
    PromptRecord,
    RequestRecord,
    RouteLease,
    Withdrawal,
)
from tokenbus.schemas.requests import (
    GenerateReqInput,
    TokenizedGenerateReqInput,
    TokenizeReqInput,
    TokenizerVerdict,
)
from tokenbus.schemas.sealed import Sealed
from tokenbus.schemas.status import WorkerExit, WorkerStatus
from tokenbus.schemas.validation import flaw_of
from tokenbus.schemas.weights import ReadWeightsReqInput, WeightsInForce

UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
"""All that msgspec raises for bad input, in msgpack and in JSON."""


class ObjectRef(Message, frozen=True, kw_only=True, tag="ObjectRef"):
    """Stands in for a message that is too large for the broker, and lies in the Object Store."""

    name: str


class CodecError(ValueError):
    """A value that msgpack cannot hold, or bytes that are no sound message of this version."""


_encoder = msgspec.msgpack.Encoder()
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(
    GenerateReqInput
    | TokenizeReqInput
    | TokenizerVerdict
    | TokenizedGenerateReqInput
    | EmbeddingReqInput
    | TokenizedEmbeddingReqInput
    | BatchEmbeddingOutput
    | Claim
    | ClaimVerdict
    | HolderNote
    | AbortReq
    | EndThinkingReq
    | StopReq
    | Order
    | OrderConfirmation
    | EarlyAbort
    | AdapterOrder
    | AdapterSet
    | BatchSampledOutput
    | BatchTokenIDOutput
    | BatchStrOutput
    | RequestRecord
    | PromptRecord
    | LabelRecord
    | IdempotencyRecord
    | FileRecord
    | FileKey
    | FilePiece
    | BatchRecord
    | ResponseInput
    | ResponseDeletion
    | ResponseResult
    | SessionRecord
    | TurnRecord
    | ArchiveEntry
    | Transcript
    | EraseReq
    | ErasureNote
    | Part
    | Sealed
    | RouteLease
    | ClaimsNotice
    | Withdrawal
    | Ledger
    | WorkerStatus
    | WorkerExit
    | ReadWeightsReqInput
    | WeightsInForce
    | CacheAdvert
    | PrefillReq
    | PrefillStatus
    | JobOffer
    | ObjectRef
)


def encode(message: Message) -> bytes:
    try:
        return _encoder.encode(message)
    except (UnicodeError, OverflowError, TypeError, RecursionError) as error:
        raise CodecError(f"cannot encode {type(message).__name__}: {error}") from error


def decode(payload: bytes) -> Message:
    try:
        message = _decoder.decode(payload)
    except UNREADABLE as error:
        raise CodecError(str(error)) from error
    if message.version != FORMAT_VERSION:
        raise CodecError(f"format version {message.version}, where {FORMAT_VERSION} is expected")
    if flaw := flaw_of(message):
        raise CodecError(f"an unsound {type(message).__name__}: {flaw}")
    return message
