"""Checks what a message's types cannot say. A message that fails is garbage, and no stage's logic sees it.

The ranges are those that a reader needs, and are wider than what the gateway accepts. A batch's rows are
not looked at, since that would cost time for each token: a bad row fails its own sample.
"""

import re
from functools import cache
from itertools import chain
from typing import get_args

import msgspec

from tokenbus.schemas.base import BaseBatchReq, BaseReq, Message
from tokenbus.schemas.batches import MAX_BATCH_LINES, LineResult, Listed
from tokenbus.schemas.control import AbortReq, Claim, OutputSpec
from tokenbus.schemas.conversations import SessionRecord, TurnRecord
from tokenbus.schemas.ids import SAMPLE_ID_SPACE
from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.pooling import AnyJob, TokenizedEmbeddingReqInput
from tokenbus.schemas.records import IdempotencyRecord, LabelRecord, Ledger, Notice, RequestRecord
from tokenbus.schemas.requests import (
    BATCH_SUBQUEUE,
    Destination,
    GenerateReqInput,
    Sample,
    TokenizedGenerateReqInput,
)
from tokenbus.schemas.status import WorkerStatus
from tokenbus.schemas.weights import WeightUpdate

KEY = re.compile(r"[0-9A-Za-z_-]{1,64}")
"""The strings that are safe as part of a subject."""
LATEST_TIME = 1e11

_NUMBERS = (int, float)
_LARGE = 1e30
"""Large, but finite as a float32."""
_RANGES: dict[str, tuple[float, float]] = {
    "status": (400, 599),
    "subqueue": (0, BATCH_SUBQUEUE),
    "repetition_penalty": (1 / _LARGE, _LARGE),
    **dict.fromkeys(("n", "num_prompts"), (1, SAMPLE_ID_SPACE)),
    **dict.fromkeys(("max_tokens", "min_tokens", "top", "prompt_from", "prompt_len"), (0, INT32_MAX)),
    **dict.fromkeys(("scan_from", "budget", "close_at", "pool_from", "min_answer_tokens"), (0, INT32_MAX)),
    **dict.fromkeys(("lookahead", "first_block"), (0, INT32_MAX)),
    **dict.fromkeys(("queue_seconds", "prefill_seconds", "longest_wait"), (0, LATEST_TIME)),
    **dict.fromkeys(("transfers", "transfer_bytes", "transfer_seconds", "transfer_failures"), (0, _LARGE)),
    "port": (1, 65535),
    **dict.fromkeys(("vocab_size", "max_model_len", "dimensions", "width", "block_size"), (1, INT32_MAX)),
    **dict.fromkeys(("thinking_budget", "truncate"), (-1, INT32_MAX)),
    **dict.fromkeys(("temperature", "top_p", "min_p"), (0, _LARGE)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-_LARGE, _LARGE)),
    **dict.fromkeys(("time", "expires", "received_time", "used_time", "finished_time"), (0, LATEST_TIME)),
}
"""The valid range of a number, by its field's name, which means the same in every message."""


def flaw_of(message: Message) -> str | None:
    if isinstance(message, BaseBatchReq):
        rows = len(message)
        if any(len(getattr(message, name)) != rows for name in message.columns()):
            return "its columns differ in length"
        return None if all(map(KEY.fullmatch, set(message.routes))) else "a route is no key"
    return _flaw_within(message)


def suits(job: AnyJob, card: ModelCard) -> bool:
    """Whether this model's tokenizer could have made the job. An id out of range would crash a GPU."""
    if isinstance(job, TokenizedEmbeddingReqInput):
        fits = "generate" not in card.tasks and max(map(len, job.inputs)) <= card.max_model_len
        return fits and _are_below([*chain.from_iterable(job.inputs)], card.vocab_size)
    length, vision = len(job.input_ids), card.vision
    named = [*job.stop.token_ids, *job.sampling.call_starts, *(token for token, _ in job.sampling.logit_bias)]
    named += {*job.stop.eos_token_ids}.difference(card.eos_token_ids)
    named += job.logprobs.token_ids if job.logprobs else []
    return (
        "generate" in card.tasks
        and length + job.stop.max_tokens <= card.max_model_len
        and _are_below(job.input_ids, card.vocab_size)
        and _are_below(named, card.vocab_size)
        and (job.logprobs is None or job.logprobs.top <= card.vocab_size)
        and len(job.input_embeds) in (0, 4 * length * card.hidden_size)
        and all(
            vision is not None
            and 0 <= tile.start == tile.end - vision.tile_tokens <= length - vision.tile_tokens
            and len(tile.pixels) == vision.tile_bytes
            for tile in job.tiles
        )
    )


def _are_below(ids: list[int], size: int) -> bool:
    return not ids or (min(ids) >= 0 and max(ids) < size)


def _flaw_within(record: msgspec.Struct) -> str | None:
    ranged, nested = _fields_to_check(type(record))
    for name, low, high in ranged:
        if isinstance(value := getattr(record, name), _NUMBERS) and not low <= value <= high:
            return f"its `{name}` is {value}"
    for name in nested:
        value = getattr(record, name)
        for one in value if isinstance(value, list) else (value,):
            if isinstance(one, msgspec.Struct) and (flaw := _flaw_within(one)):
                return flaw
    if isinstance(record, (BaseReq, TurnRecord)) and not all(map(KEY.fullmatch, (record.rid, record.route))):
        return "its id or route is no key"
    if (tenant := getattr(record, "tenant", "")) and not KEY.fullmatch(tenant):
        return "its tenant is no key"
    return None if _agrees(record) else f"the fields of a {type(record).__name__} disagree"


@cache
def _fields_to_check(kind: type[msgspec.Struct]) -> tuple[list[tuple[str, float, float]], list[str]]:
    """A type's fields that have a range, and those that may hold a record or a list of records."""
    fields = msgspec.structs.fields(kind)
    return (
        [(field.name, *_RANGES[field.name]) for field in fields if field.name in _RANGES],
        [field.name for field in fields if _holds_records(field.type)],
    )


def _holds_records(annotation: object) -> bool:
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return True
    return any(map(_holds_records, get_args(annotation)))


def _agrees(record: msgspec.Struct) -> bool:
    match record:
        case Sample(rid=rid, seed=seed):
            return bool(KEY.fullmatch(rid)) and 0 <= seed < 2**63
        case GenerateReqInput(prompts=prompts):
            return len(prompts) * record.n <= SAMPLE_ID_SPACE and len(record.terms) in (0, len(prompts))
        case TokenizedGenerateReqInput():
            rids = [sample.rid for sample in record.samples]
            biases = all(abs(bias) <= _LARGE for _, bias in record.sampling.logit_bias)
            return (
                bool(record.input_ids) and rids[:1] == [record.rid] and len({*rids}) == len(rids) and biases
            )
        case TokenizedEmbeddingReqInput(inputs=inputs, type_ids=types):
            lengths = [*map(len, inputs)]
            return min(lengths, default=0) > 0 and (types is None or [*map(len, types)] == lengths)
        case OutputSpec():
            return 0 <= record.context_from == record.prompt_len - len(record.context)
        case Claim(rids=rids) | AbortReq(rids=rids):
            return all(map(KEY.fullmatch, rids))
        case RequestRecord(num_prompts=prompts):
            in_range = min(record.log_ends.values(), default=0) >= 0
            return (
                in_range
                and prompts * record.n <= SAMPLE_ID_SPACE
                and len(record.logprobs_from) in (0, prompts)
            )
        case LabelRecord(samples=(first, end)):
            return 0 <= first <= end <= SAMPLE_ID_SPACE
        case SessionRecord(key=key) | WeightUpdate(key=key):
            return bool(KEY.fullmatch(key))
        case IdempotencyRecord(key=key) | Listed(id=key):
            return bool(KEY.fullmatch(key))
        case LineResult(line=line):
            return 0 < line <= MAX_BATCH_LINES
        case Destination():
            return all(map(KEY.fullmatch, (*record.savings, *record.prefill_savings)))
        case Markers():
            return bool(record.start and record.end and record.force)
        case WorkerStatus():
            positions = (record.position or 0, *record.partitions, *record.partitions.values())
            named = KEY.fullmatch(record.worker) and all("/" not in name for name in record.counters)
            return bool(named) and _are_totals(record.totals) and _are_below([*positions], 2**63 - 1)
        case Notice(oldest=oldest):
            return min(oldest.values(), default=0) >= 0
        case Ledger():
            return all(map(_are_totals, (record.totals, *record.counted.values())))
    return True


def _are_totals(totals: dict[str, float]) -> bool:
    """A NaN would stay in a metric for as long as any gateway lives."""
    return all(key.count("/") == 1 and abs(total) <= _LARGE for key, total in totals.items())
