"""What the inspector's page shows: a model's pipeline, its latest requests, and one request in detail."""

import asyncio
from collections import Counter
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from tokenbus.gateway.observability.inspector.waterfall import QUEUE_OR_PREFILL, WAITS, Bar, waterfall
from tokenbus.infra.bus import SAMPLED, TEXT, Bus, BusError, Membership
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.reads import find_prompts, first_after, stream_info
from tokenbus.infra.bus.streams import JOBS, PRIORITY_JOBS, RECORDS, Queue
from tokenbus.infra.diagnostics.backlog import Meter
from tokenbus.infra.diagnostics.history import History, Output, outputs, recent, tokens_of
from tokenbus.schemas.base import BaseReq
from tokenbus.schemas.control import Claim
from tokenbus.schemas.ids import key_name_of, request_id_of
from tokenbus.schemas.images import named_texts
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.pooling import EmbeddingReqInput, Input, InputGroup, TextPair
from tokenbus.schemas.records import PromptRecord, RequestRecord
from tokenbus.schemas.requests import ChatPrompt, TextPrompt, TokenizedGenerateReqInput, TokenPrompt

MAX_LISTED = 30
MAX_UNFINISHED = 256
"""The requests of this many of a queue's oldest jobs are listed too."""
JOB_BYTE_BUDGET = 4 * 2**20
"""Once one call has read this much of a queue, its other jobs wait for the next."""
PREVIEW_TOKEN_BUDGET = 100_000
"""Once one call has read this much of prompts, the other previews wait for the next."""

MAX_SHOWN = 16
"""The most that are shown of a request's prompts, of its samples, and of the requests that share its label.
"""

MAX_TURNS = 100
MAX_CHARACTERS = 20_000
PREVIEW_CHARACTERS = 120


class Overview:
    """One model's pipeline: the measured backlog, beside what the workers report."""

    def __init__(self, bus: Bus, membership: Membership) -> None:
        self._membership, self._meter = membership, Meter(bus, membership)

    async def read(self, card: ModelCard) -> dict[str, object]:
        """`load` is None while the broker is away."""
        try:
            load = await self._meter.measure()
        except BusError:
            load = None
        workers = self._membership.workers()
        engines = [worker.engine for worker in workers if worker.engine is not None]
        blocks = sum(engine.kv_blocks for engine in engines)
        return {
            "model": {
                "name": card.name,
                "chats": "generate" in card.tasks,
                "thinks": card.markers is not None,
            },
            "load": load,
            "open_requests": sum(one.tables.get("requests", 0) for one in workers if one.stage == "gateway"),
            "running": sum(engine.running for engine in engines),
            "kv_cache_usage": sum(engine.kv_blocks_used for engine in engines) / blocks if blocks else None,
        }


class Unfinished:
    """The requests that have a job in one queue. A job stays there until it ends, whoever its gateway is."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._position = 0
        self._ids: dict[int, str] = {}
        """By the job's position. A job holds its whole prompt, so each is read only once."""

    async def read(self, bus: Bus) -> list[RequestRecord]:
        state = (await stream_info(bus, self._queue)).state
        if state.last_seq < self._position:  # The queue was made anew.
            self._position, self._ids = 0, {}
        self._ids = {position: rid for position, rid in self._ids.items() if position >= state.first_seq}
        await self._read_jobs(bus)
        found = await asyncio.gather(*(find_record(bus, rid) for rid in set(self._ids.values())))
        records = [record for record in found if record is not None]
        ended = {record.rid for record in records if record.outcome is not None}
        self._ids = {position: rid for position, rid in self._ids.items() if rid not in ended}
        return [record for record in records if record.outcome is None]

    async def _read_jobs(self, bus: Bus) -> None:
        size = 0
        while len(self._ids) < MAX_UNFINISHED and size < JOB_BYTE_BUDGET:
            if (stored := await first_after(bus, self._queue, self._position)) is None:
                return
            if isinstance(job := await bus.link.unpack(stored.payload, self._queue.carries), BaseReq):
                self._ids[stored.position] = request_id_of(job.rid)
            self._position, size = stored.position, size + len(stored.payload)


class Listing:
    """One model's running requests, then its latest. Those are read again only when their log has changed."""

    def __init__(self) -> None:
        self._extent: tuple[int, int] | None = None
        self._latest: list[RequestRecord] = []
        self._unfinished = [Unfinished(queue) for queue in (PRIORITY_JOBS, JOBS)]
        self._previews: dict[str, str] = {}

    async def read(self, bus: Bus) -> list[dict[str, object]]:
        state = (await stream_info(bus, RECORDS)).state
        if (extent := (state.first_seq, state.last_seq)) != self._extent:
            self._latest = [found.record for found in await recent([bus], MAX_LISTED)]
            self._extent = extent
        by_id = {record.rid: record for queue in self._unfinished for record in await queue.read(bus)}
        by_id |= {record.rid: record for record in self._latest}
        records = sorted(by_id.values(), key=lambda one: (one.outcome is not None, -one.received_time))
        await self._read_previews(bus, records)
        return [_entry(record, self._previews.get(record.rid)) for record in records]

    async def _read_previews(self, bus: Bus, records: list[RequestRecord]) -> None:
        known, self._previews, tokens = self._previews, {}, 0
        for record in records:
            if record.erased or key_name_of(record.rid):  # A preview would outlast a private request's key.
                continue
            if record.rid in known:
                self._previews[record.rid] = known[record.rid]
            elif (
                tokens < PREVIEW_TOKEN_BUDGET
                and record.accepted_time
                and (prompts := await find_prompts(bus, record.rid))
            ):
                self._previews[record.rid] = preview_of(prompts.request.prompts[0])
                tokens += size_of(prompts)


def state_of(record: RequestRecord) -> str:
    return "running" if record.outcome is None else record.outcome.kind


def _entry(record: RequestRecord, preview: str | None) -> dict[str, object]:
    outcome = record.outcome
    return {
        "id": record.response_id,
        "preview": preview or (outcome and outcome.failure and outcome.failure.message),
        "state": state_of(record),
        "received": record.received_time,
        "completion_tokens": outcome and outcome.completion_tokens,
        "latency": outcome and outcome.timeline and outcome.timeline.e2e_latency,
    }


def detail_of(history: History, namesakes: list[RequestRecord], now: float) -> dict[str, object]:
    """Times within the request are seconds since it was received."""
    record, stored, timeline = history.record, history.prompts, history.timeline(now)
    failure = record.outcome and record.outcome.failure
    pooled = stored is not None and isinstance(stored.request, EmbeddingReqInput)
    rids = [] if pooled or record.accepted_time is None else record.sample_ids()
    texts, start = outputs(history.logs[TEXT.name]), timeline.received_time
    bars = waterfall(history, timeline)
    waits = [bar.end - bar.start for bar in bars if bar.stage in WAITS]
    return {
        "id": history.response_id,
        "model": history.model,
        "state": state_of(record),
        "failure": failure and failure.message,
        "caveats": _caveats(history, bars),
        "namesakes": [
            {"id": one.response_id, "received": one.received_time} for one in namesakes[-MAX_SHOWN:]
        ],
        "received": record.received_time,
        "queue_time": sum(waits) if waits else None,
        "time_to_first_token": timeline.time_to_first_token,
        "latency": timeline.e2e_latency,
        "slices": bars,
        "seed": str(record.seed),  # JavaScript's numbers would round it.
        "thinking_budget": _budget(history),
        "num_prompts": record.num_prompts,
        "prompt_tokens": stored and size_of(stored),
        "prompts": [turns_of(prompt) for prompt in stored.request.prompts[:MAX_SHOWN]] if stored else [],
        "num_samples": len(rids),
        "samples": [_sample(history, rid, texts[rid], start) for rid in rids[:MAX_SHOWN]],
    }


def _sample(history: History, rid: str, output: Output, start: float) -> dict[str, object]:
    tokens = tokens_of(history, rid, output)
    sent = Counter(token.attempt for token in tokens)
    return {
        "tokens": [asdict(token) | {"after": max(token.time - start, 0)} for token in tokens],
        "attempts": [
            {"executor": entry.message.executor, "tokens": sent[entry.position]}
            for entry in history.logs[SAMPLED.name]
            if isinstance(entry.message, Claim) and rid in entry.message.rids
        ],
        "finish": output.finish,
    }


def _budget(history: History) -> int | None:
    """The first prompt's thinking budget, as the tokenizer resolved it."""
    job = history.prompts and history.prompts.jobs[0]
    if not isinstance(job, TokenizedGenerateReqInput) or job.thinking is None:
        return None
    return -1 if job.thinking.budget == INT32_MAX else job.thinking.budget


def _caveats(history: History, bars: list[Bar]) -> list[str]:
    caveats, record = [], history.record
    if record.erased:
        caveats.append("This request's prompt and output have been erased. Its times and counts stay.")
    if history.discarded:
        logs = ", ".join(history.discarded)
        caveats.append(f"Part of this request has expired from the logs ({logs}), so this is incomplete.")
    if len(record.sample_ids()) > MAX_SHOWN:
        caveats.append(f"Only the first {MAX_SHOWN} prompts and outputs are shown. tokenbus trace has all.")
    if any(bar.stage == QUEUE_OR_PREFILL for bar in bars):
        caveats.append(
            "An executor took this request. It waited there, or was in the first step of its prefill, "
            "or with the prefill pool."
        )
    return caveats


class Turn(Struct, frozen=True):
    role: str
    text: str
    left_out: int = 0


def turns_of(prompt: object) -> list[Turn]:
    """The prompt as it was sent, turn by turn, and cut where it is long."""
    turns = _turns(prompt)
    if len(turns) > MAX_TURNS:
        turns = [("…", f"{len(turns) - MAX_TURNS} earlier messages"), *turns[-MAX_TURNS:]]
    return [Turn(role, text[:MAX_CHARACTERS], max(len(text) - MAX_CHARACTERS, 0)) for role, text in turns]


def preview_of(prompt: object) -> str:
    """The start of what the user said last."""
    turns = _turns(prompt)
    text = next((text for role, text in reversed(turns) if role == "user"), turns[-1][1])
    return text.strip()[:PREVIEW_CHARACTERS]


def size_of(prompts: PromptRecord) -> int:
    """The length of all the prompts, in tokens."""
    return sum(
        len(job.input_ids) if isinstance(job, TokenizedGenerateReqInput) else job.num_tokens
        for job in prompts.jobs
    )


def _turns(prompt: object) -> list[tuple[str, str]]:
    match prompt:
        case ChatPrompt():
            texts = zip(prompt.messages, named_texts(prompt.messages, prompt.images), strict=True)
            return [(message["role"], _with_calls(text, message)) for message, text in texts]
        case TextPrompt():
            return [*_context(prompt), ("text", prompt.text)]
        case TokenPrompt():
            return [*_context(prompt), *_input_turns(prompt.token_ids)]
        case InputGroup():
            return [turn for one in prompt.inputs for turn in _input_turns(one)]
    return [("input", "(not text)")]


def _context(prompt: TextPrompt | TokenPrompt) -> list[tuple[str, str]]:
    earlier = [("earlier turns", " ".join(map(str, prompt.history)))] if prompt.history else []
    return [*earlier, *(("image", one.name) for one in prompt.images)]


def _input_turns(given: Input) -> list[tuple[str, str]]:
    if isinstance(given, TextPair):
        return [("query", given.query), ("document", given.document)]
    return [("text", given) if isinstance(given, str) else ("token ids", " ".join(map(str, given)))]


def _with_calls(text: str, message: dict[str, Any]) -> str:
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [f"{function['name']}({function.get('arguments', '')})" for function in functions]
    return "\n".join(filter(None, [text, *calls]))
