"""Which streams there are, what each carries and for how long, and where a message belongs.

Stream `tokenbus_MODEL_sampled` holds the subjects `tokenbus.MODEL.sampled.KEY`, and so on. A key is a
partition number, a route, an id or a hash, and never text from a user.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nats.js import api

from tokenbus.schemas.adapters import AdapterSet, ReadAdapterReqInput, SyncAdaptersReqInput
from tokenbus.schemas.archive import ArchiveEntry, EraseReq, ErasureNote, Transcript
from tokenbus.schemas.base import BaseBatchReq, Message
from tokenbus.schemas.batches import BatchRecord, FileKey, FilePiece, FileRecord
from tokenbus.schemas.control import AbortReq, Claim, ClaimVerdict, EndThinkingReq, HolderNote, StopReq
from tokenbus.schemas.conversations import (
    ResponseDeletion,
    ResponseInput,
    ResponseResult,
    SessionRecord,
    TurnRecord,
    result_key,
)
from tokenbus.schemas.ids import partition_of
from tokenbus.schemas.orders import (
    CheckReqInput,
    ContinueGenerationReqInput,
    EarlyAbort,
    FlushCacheReqInput,
    OrderConfirmation,
    PauseGenerationReqInput,
)
from tokenbus.schemas.outputs import BatchOutput, BatchSampledOutput, BatchStrOutput, BatchTokenIDOutput
from tokenbus.schemas.pooling import BatchEmbeddingOutput, EmbeddingReqInput, TokenizedEmbeddingReqInput
from tokenbus.schemas.records import IdempotencyRecord, LabelRecord, PromptRecord, RequestRecord
from tokenbus.schemas.requests import (
    GenerateReqInput,
    TokenizedGenerateReqInput,
    TokenizeReqInput,
    TokenizerVerdict,
)
from tokenbus.schemas.validation import KEY
from tokenbus.schemas.weights import ReadWeightsReqInput, WeightsInForce

PARTITIONS = 4
"""The default of `Streams.partitions`. Each costs an executor up to one publish a step."""
ALL = "all"
"""The key of a stream that is not divided."""
TO_EXECUTORS, TO_GATEWAYS = "executors", "gateways"
"""The two keys of the ORDERS log."""

MAX_AGE = 6 * 3600.0
DUPLICATE_WINDOW = 60.0
MIB = 2**20


@dataclass(frozen=True, eq=False)
class Stream:
    name: str
    carries: tuple[type[Message], ...]
    max_bytes: int
    """The default limit. --retention-bytes is divided in the same proportions."""
    expires: bool = True
    """False if its messages stay for as long as they are needed, whatever --retention-seconds says."""


class Queue(Stream):
    """Each message goes to one worker, and stays until acknowledged. When full, it refuses new ones."""


class Log(Stream):
    """Anyone can read it, in order. When full, it discards the oldest messages."""


class Table(Stream):
    """It keeps the latest message of each GROUP.KEY. When full, it discards the oldest. See `tables`."""


@dataclass(frozen=True, eq=False)
class Shelf(Stream):
    """Part of the archive, which keeps each request under keys of its own. See `archive`."""

    discards: bool = False
    """When full, it discards the oldest messages. Otherwise it refuses new ones."""


REQUESTS = Queue(
    "requests", (GenerateReqInput, EmbeddingReqInput, TokenizeReqInput), 256 * MIB, expires=False
)
JOBS = Queue("jobs", (TokenizedGenerateReqInput, TokenizedEmbeddingReqInput), 512 * MIB, expires=False)
PRIORITY_JOBS = Queue("priority-jobs", JOBS.carries, 256 * MIB, expires=False)
SAMPLED = Log("sampled", (BatchSampledOutput, Claim, HolderNote, AbortReq, EndThinkingReq), 2048 * MIB)
TOKENS = Log("tokens", (BatchTokenIDOutput,), 2048 * MIB)
TEXT = Log("text", (BatchStrOutput, BatchEmbeddingOutput, TokenizerVerdict), 2048 * MIB)
CONTROL = Log("control", (StopReq, ClaimVerdict, EndThinkingReq), 64 * MIB)
ORDERS = Log(
    "orders",
    (
        FlushCacheReqInput,
        CheckReqInput,
        ReadAdapterReqInput,
        SyncAdaptersReqInput,
        ReadWeightsReqInput,
        OrderConfirmation,
        EarlyAbort,
    ),
    16 * MIB,
)
PAUSE = Log("pause", (PauseGenerationReqInput, ContinueGenerationReqInput), 0)
ADAPTERS = Log("adapters", (AdapterSet,), 0)
WEIGHTS_IN_FORCE = Log("weights", (WeightsInForce,), 0)
BUCKET_KEYS = (PAUSE, ADAPTERS, WEIGHTS_IN_FORCE)
"""No streams of their own, but keys of the bucket: logs that keep their latest message, for ever."""
OBJECTS = Stream("objects", (), 1024 * MIB)
"""The Object Store, for messages that are too large for the broker."""
SNAPSHOTS = Stream("snapshots", (), 512 * MIB, expires=False)
RECORDS = Log("records", (RequestRecord,), 256 * MIB)
PROMPTS = Log("prompts", (PromptRecord,), 1024 * MIB)
LABELS = Log("labels", (LabelRecord, IdempotencyRecord), 64 * MIB)
RESPONSES = Log("responses", (ResponseInput, ResponseDeletion, ResponseResult), 512 * MIB)
SESSIONS = Table("sessions", (SessionRecord,), 16 * MIB)
TURNS = Table("turns", (TurnRecord,), 512 * MIB)
ONGOING = Shelf("ongoing", (ArchiveEntry, EraseReq, ErasureNote), 256 * MIB, expires=False)
CHECKPOINTS = Shelf("checkpoints", (Transcript, GenerateReqInput, ResponseInput), 512 * MIB, expires=False)
RESULTS = Shelf("results", (ArchiveEntry, Transcript, ResponseInput), 1024 * MIB)
TRANSCRIPTS = Shelf("transcripts", RESULTS.carries, 256 * MIB, discards=True)
FILES = Stream("files", (FileKey, FilePiece), 2048 * MIB, expires=False)
BATCHES = Stream("batches", (FileRecord, BatchRecord), 16 * MIB, expires=False)
"""A table that refuses new records when full. See `files`, for both."""

SHELVES = (ONGOING, CHECKPOINTS, RESULTS, TRANSCRIPTS)
TABLES = (SESSIONS, TURNS)
QUEUES = (REQUESTS, JOBS, PRIORITY_JOBS)
LOGS = (SAMPLED, TOKENS, TEXT, CONTROL, ORDERS, RECORDS, PROMPTS, LABELS, RESPONSES)


class Streams:
    """The names of one model's streams and subjects."""

    def __init__(self, model_name: str) -> None:
        readable = re.sub(r"[^a-z0-9]+", "-", model_name.rstrip("/").rpartition("/")[2].lower())[:40]
        digest = hashlib.sha256(model_name.encode()).hexdigest()[:6]
        self.model = model_name
        self.partitions = PARTITIONS
        """Of the sampled and tokens logs. See `partitions`."""
        self.namespace = f"{readable}-{digest}".lstrip("-")
        self.status = f"tokenbus.{self.namespace}.status"
        self.roll_call = f"tokenbus.{self.namespace}.roll-call"
        self.exits = f"tokenbus.{self.namespace}.exits"
        self.notices = f"tokenbus.{self.namespace}.notices"
        self.ledger = f"tokenbus.{self.namespace}.ledger"
        self.adverts = f"tokenbus.{self.namespace}.adverts"
        self.adverts_wanted = f"tokenbus.{self.namespace}.adverts-wanted"
        self.objects = f"tokenbus_{self.namespace}_objects"
        self.state = f"tokenbus_{self.namespace}_state"
        self.archived = f"$KV.{self.state}.archived"

    def stream(self, stream: Stream) -> str:
        if stream is OBJECTS:
            return f"OBJ_{self.objects}"
        return f"KV_{self.state}" if stream in BUCKET_KEYS else f"tokenbus_{self.namespace}_{stream.name}"

    def subject(self, stream: Stream, key: int | str = ALL) -> str:
        if isinstance(key, str) and not KEY.fullmatch(key):
            raise ValueError(f"{key[:80]!r} cannot be part of a subject")
        if stream in BUCKET_KEYS:
            return f"$KV.{self.state}.{stream.name}"
        return f"tokenbus.{self.namespace}.{stream.name}.{key}"

    def any_subject(self, stream: Stream) -> str:
        """A wildcard for all of the stream's keys."""
        return f"tokenbus.{self.namespace}.{stream.name}.*"

    def subqueue(self, queue: Queue, number: int) -> str:
        return self.subject(queue, number or ALL)

    def partition_of(self, rid: str) -> int:
        return partition_of(rid, self.partitions)

    def handover(self, executor: str) -> str:
        return f"tokenbus.{self.namespace}.handover.{executor}"

    def prefill(self, executor: str) -> str:
        return f"tokenbus.{self.namespace}.prefill.{executor}"

    def shelf_of(self, subject: str) -> Shelf | None:
        name = subject.split(".")[2]
        return next((shelf for shelf in SHELVES if shelf.name == name), None)

    def address(self, message: Message) -> list[tuple[str, Message]]:
        """Where a message goes. A batch is divided, with its rows kept in order."""
        match message:
            case BatchStrOutput() | BatchEmbeddingOutput():
                return self._divide(message, TEXT, message.routes)
            case BatchOutput():
                log = SAMPLED if isinstance(message, BatchSampledOutput) else TOKENS
                return self._divide(
                    message, log, [partition_of(rid, self.partitions) for rid in message.rids]
                )
            case Claim() | HolderNote() | AbortReq() | EndThinkingReq():
                subject = self.subject(SAMPLED, self.partition_of(message.rid))
            case GenerateReqInput() | EmbeddingReqInput() | TokenizeReqInput():
                subject = self.subqueue(REQUESTS, message.subqueue)
            case TokenizedGenerateReqInput() | TokenizedEmbeddingReqInput():
                subject = self.subqueue(PRIORITY_JOBS if message.priority > 0 else JOBS, message.subqueue)
            case TokenizerVerdict():
                subject = self.subject(TEXT, message.route)
            case StopReq() | ClaimVerdict():
                subject = self.subject(CONTROL)
            case PauseGenerationReqInput() | ContinueGenerationReqInput():
                subject = self.subject(PAUSE)
            case AdapterSet():
                subject = self.subject(ADAPTERS)
            case WeightsInForce():
                subject = self.subject(WEIGHTS_IN_FORCE)
            case (
                FlushCacheReqInput()
                | CheckReqInput()
                | ReadAdapterReqInput()
                | SyncAdaptersReqInput()
                | ReadWeightsReqInput()
            ):
                subject = self.subject(ORDERS, TO_EXECUTORS)
            case OrderConfirmation() | EarlyAbort():
                subject = self.subject(ORDERS, TO_GATEWAYS)
            case RequestRecord():
                subject = self.subject(RECORDS, message.rid)
            case PromptRecord():
                subject = self.subject(PROMPTS, message.rid)
            case LabelRecord() | IdempotencyRecord():
                subject = self.subject(LABELS, message.key)
            case ResponseInput() | ResponseDeletion():
                subject = self.subject(RESPONSES, message.rid)
            case ResponseResult():
                subject = self.subject(RESPONSES, result_key(message.rid))
            case _:
                raise ValueError(f"no stream carries a {type(message).__name__}")
        return [(subject, message)]

    def _divide(self, batch: BaseBatchReq, log: Log, keys: Sequence[int | str]) -> list[tuple[str, Message]]:
        if len(set(keys)) == 1:
            return [(self.subject(log, keys[0]), batch)]
        groups: defaultdict[int | str, list[int]] = defaultdict(list)
        for row, key in enumerate(keys):
            groups[key].append(row)
        return [(self.subject(log, key), batch.select(rows)) for key, rows in groups.items()]

    def stream_configs(self) -> list[api.StreamConfig]:
        base = api.StreamConfig(
            description=self.model,
            storage=api.StorageType.FILE,
            discard=api.DiscardPolicy.OLD,
            max_age=MAX_AGE,
            duplicate_window=DUPLICATE_WINDOW,
        )
        refusing = base.evolve(discard=api.DiscardPolicy.NEW)
        bases: dict[Stream, api.StreamConfig] = {
            **dict.fromkeys(QUEUES, refusing.evolve(retention=api.RetentionPolicy.WORK_QUEUE)),
            **dict.fromkeys((*LOGS, SNAPSHOTS), base),
            **{shelf: base if shelf.discards else refusing for shelf in SHELVES},
            FILES: refusing,
            BATCHES: refusing.evolve(max_msgs_per_subject=1),
        }
        configs = [
            config.evolve(
                name=self.stream(stream),
                subjects=[f"tokenbus.{self.namespace}.{stream.name}.*"],
                max_bytes=stream.max_bytes,
                max_age=MAX_AGE if stream.expires else 0,
            )
            for stream, config in bases.items()
        ]
        configs += [
            base.evolve(
                name=self.stream(table),
                subjects=[f"tokenbus.{self.namespace}.{table.name}.*.*"],
                max_bytes=table.max_bytes,
                max_msgs_per_subject=1,
            )
            for table in TABLES
        ]
        # The client's own Object Store would refuse new objects when full. This one ages like a log.
        objects = base.evolve(
            name=self.stream(OBJECTS),
            subjects=[f"$O.{self.objects}.C.>", f"$O.{self.objects}.M.>"],
            max_bytes=OBJECTS.max_bytes,
            allow_rollup_hdrs=True,
            allow_direct=True,
        )
        state = api.StreamConfig(
            name=f"KV_{self.state}",
            subjects=[f"$KV.{self.state}.>"],
            discard=api.DiscardPolicy.NEW,
            max_bytes=16 * MIB,
            max_msgs_per_subject=1,
            allow_rollup_hdrs=True,
        )
        return [*configs, objects, state]
