"""`tokenbus replay --regenerate`: runs a request's jobs on the model again, and compares the tokens.

The jobs are the recorded ones, so neither a changed default nor the date in a chat template comes into it.
"""

import asyncio
import math
import secrets
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import aclosing, suppress
from itertools import pairwise
from typing import Literal, Self

from msgspec.structs import asdict, replace

from tokenbus.cli.connect import Source, run_on
from tokenbus.cli.display import without_image_bytes
from tokenbus.cli.escape import escaped
from tokenbus.cli.settings_parser import Target
from tokenbus.infra.bus import TEXT, TOKENS, Bus, Membership, notices
from tokenbus.infra.bus.identity import TENSORS, WEIGHTS, on_record
from tokenbus.infra.bus.streams import MAX_AGE
from tokenbus.infra.diagnostics.history import BOUNDARIES, Entry, History, Output, outputs, rows_of
from tokenbus.infra.diagnostics.history.compare import Check, differing
from tokenbus.infra.errors import StartupError
from tokenbus.infra.settings import MAX_PIXELS
from tokenbus.infra.tasks import cancel
from tokenbus.schemas.ids import new_request_id, sample_id, sample_index_of
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.records import Outcome, PromptRecord, RequestRecord, RouteLease
from tokenbus.schemas.requests import MAX_EMBED_VALUE, Sample, TokenizedGenerateReqInput, images_of
from tokenbus.stages.multimodal.processor import BadImage, ImageProcessor

Job = TokenizedGenerateReqInput

MUST_AGREE = ("tokenizer", "thinking markers")
MAY_DIFFER = (WEIGHTS, TENSORS, "model configuration")
INEXACT = (
    "Only a GPU promises equal tokens. On a CPU, rounding depends on the batch and can tip a close draw."
)
TILES_CHANGED = (
    "Cannot regenerate: this request's images do not give the tiles that they gave when it was served."
)
PREFIX = "replay-"
PRIORITY = -INT32_MAX
WORKER_TIMEOUT = 10
"""Seconds for which a stage may be missing."""
FLUSH_TIMEOUT = 2.0


class Submission:
    """Sends jobs as a new request, and stands in for its gateway: it keeps the record and holds the lease.

    If the command is interrupted it aborts the request, and if it is killed the lease runs out.
    """

    def __init__(self, bus: Bus, membership: Membership, card: ModelCard, record: RequestRecord) -> None:
        self.card, self.rid, self.route = card, record.rid, record.route
        self.response_id = PREFIX + record.rid
        self._bus, self._membership, self._record = bus, membership, record
        self._outputs: defaultdict[str, Output] = defaultdict(Output)
        self._position: int | None = None

    @classmethod
    async def open(cls, bus: Bus, like: RequestRecord) -> Self:
        """Nothing is sent yet. Raises StartupError."""
        membership = await bus.membership()
        try:
            card = await asyncio.wait_for(membership.card(), WORKER_TIMEOUT)
        except TimeoutError:
            raise StartupError(f"Cannot regenerate: {escaped(bus.streams.model)} has no workers.") from None
        rid, now = new_request_id(), time.time()
        record = RequestRecord(
            rid=rid,
            route=secrets.token_hex(8),
            partition=bus.streams.partition_of(rid),
            num_prompts=like.num_prompts,
            n=like.n,
            seed=like.seed,
            priority=PRIORITY,
            options=like.options,
            lifetime="plain",
            id_prefix=PREFIX,
            grace=0.0,
            received_time=now,
            accepted_time=now,
            tokenized_time=now,
            deadline=now + MAX_AGE,
            log_ends={log.name: await bus.end_of(log) for log in BOUNDARIES},
        )
        return cls(bus, membership, card, record)

    async def run(self, prompts: PromptRecord) -> defaultdict[str, Output]:
        """Each sample's output, once all have finished. Raises StartupError."""
        request = replace(prompts.request, rid=self.rid, route=self.route)
        prompts = replace(prompts, rid=self.rid, route=self.route, request=request, card=self.card)
        waiting = {sample.rid for job in prompts.jobs for sample in job.samples}
        kind: Literal["completed", "aborted"] = "aborted"
        recorded = replace(prompts, jobs=[*map(without_image_bytes, prompts.jobs)])
        for message in (self._record, recorded, *prompts.jobs):
            self._bus.post(message)
        tasks = [asyncio.create_task(self._read(waiting)), asyncio.create_task(self._keep_lease())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            kind = "completed"
        finally:
            for task in tasks:
                cancel(task)
            await self._close(kind)
        return self._outputs

    async def _read(self, waiting: set[str]) -> None:
        cursor = await self._bus.follow(TEXT, self.route, after=self._record.log_ends[TEXT.name])
        async with aclosing(aiter(cursor)) as messages:
            async for position, message in messages:
                for row in rows_of([Entry(position=position, time=cursor.stored_time, message=message)]):
                    (output := self._outputs[row.rid]).add(row)
                    if output.finish is None:
                        continue
                    if output.gap or output.finish.reason in ("abort", "error"):
                        failure = output.finish.failure
                        reason = escaped(failure.message) if failure else "It was cut short."
                        raise StartupError(f"Cannot regenerate: {self.response_id} failed. {reason}")
                    waiting.discard(row.rid)
                if not waiting:
                    self._position = position
                    return

    async def _keep_lease(self) -> None:
        """Renew the request's lease. Ends only by raising, when a stage stays missing or paused."""
        rounds = 0
        while True:
            await notices.announce(self._bus, RouteLease(route=self.route, rids=[self.rid]))
            await asyncio.sleep(notices.INTERVAL)
            problems = [f"the {s} is {p}" for s, p in self._membership.problems().items() if s != "tokenizer"]
            if self._membership.paused():
                problems.append("generation is paused")
            if (rounds := rounds + 1 if problems else 0) >= WORKER_TIMEOUT:
                raise StartupError(f"Cannot regenerate: {problems[0]}.")

    async def _close(self, kind: Literal["completed", "aborted"]) -> None:
        if kind == "aborted":
            self._bus.post(self._record.abort())
        tokens = sum(len(output.token_ids) for output in self._outputs.values())
        outcome = Outcome(
            kind=kind, finished_time=time.time(), completion_tokens=tokens, last_position=self._position
        )
        self._bus.post(replace(self._record, outcome=outcome))
        with suppress(TimeoutError):
            await asyncio.wait_for(self._bus.outbox.flush(), FLUSH_TIMEOUT)


def regenerated(history: History, target: Target) -> Check:
    """Raises StartupError."""
    check, recorded = Check(stage="executor"), outputs(history.logs[TOKENS.name])

    async def work(source: Source) -> None:
        if not source.live:
            raise StartupError("--regenerate needs a running server, and this folder's has stopped.")
        buses = await source.buses()
        bus = next((one for one in buses if one.streams.model == history.model), None) or await source.bus()
        await _check_identity(check, history, bus)
        await _run(check, history, recorded, bus)

    if TOKENS.name in history.discarded or (history.prompts is None and recorded):
        check.skipped = "the logs have discarded this request's prompt or tokens"
    elif not any(recorded[rid].token_ids for rid in history.record.sample_ids()):
        check.notes.append("This request has no tokens to compare with.")
    else:
        run_on(target, work)
    return check


async def _check_identity(check: Check, history: History, bus: Bus) -> None:
    now, _ = await on_record(bus)
    for aspect in (*MUST_AGREE, *MAY_DIFFER):
        then = history.identity.get(aspect)
        if then is not None and now.get(aspect, then) != then:
            news = escaped(f"{bus.streams.model} differs in its {aspect} ({now[aspect]}, not {then})")
            if aspect in MUST_AGREE:
                raise StartupError(f"Cannot regenerate: {news} from the model that served this request.")
            check.notes.append(f"{news}.")


async def _run(check: Check, history: History, recorded: defaultdict[str, Output], bus: Bus) -> None:
    assert history.prompts is not None
    submission = await Submission.open(bus, history.record)
    originals = [job for job in history.prompts.jobs if isinstance(job, Job)]
    jobs = [again for job in originals for again in _jobs_again(job, recorded, submission)]
    if not all(_fits(job, submission.card) for job in jobs):
        raise StartupError(
            f"Cannot regenerate: this request does not fit {escaped(bus.streams.model)} as it is served now."
        )
    whole = _with_pixels(jobs, history.prompts.request.prompts, submission.card)
    new = await submission.run(replace(history.prompts, jobs=whole))
    check.notes.append(f"It ran again as {submission.response_id}.")
    for index, rid in enumerate(history.record.sample_ids()):
        old, again = recorded[rid].token_ids, new[sample_id(submission.rid, index)].token_ids
        check.tokens += len(old)
        if found := differing(index, "token_ids", [*enumerate(old)], [*enumerate(again)], whole=False):
            check.differences.append(found)
    then, now = (
        {one.finish.weight_version for one in run.values() if one.finish and one.token_ids}
        for run in (recorded, new)
    )
    if then and then != now:
        check.notes.append(
            escaped(f"It had the weights {', '.join(sorted(then))}, and now has {', '.join(sorted(now))}.")
        )
    if check.differences:
        check.notes.append(INEXACT)


def _jobs_again(job: Job, recorded: defaultdict[str, Output], new: Submission) -> Iterator[Job]:
    """Jobs for the samples that have tokens, and no longer than those. `end_thinking` acts where it did."""
    groups: defaultdict[int, list[Sample]] = defaultdict(list)
    for sample in job.samples:
        if (output := recorded[sample.rid]).token_ids:
            groups[output.close_thinking_at].append(sample)
    for close_at, samples in groups.items():
        length = max(len(recorded[sample.rid].token_ids) for sample in samples)
        renamed = [replace(one, rid=sample_id(new.rid, sample_index_of(one.rid))) for one in samples]
        yield replace(
            job,
            rid=renamed[0].rid,
            route=new.route,
            samples=renamed,
            stop=replace(job.stop, max_tokens=length, min_tokens=min(job.stop.min_tokens, length)),
            thinking=job.thinking and replace(job.thinking, close_at=min(job.thinking.close_at, close_at)),
            logprobs=None,
            priority=PRIORITY,
            cache_salt=new.route,  # No prefix cache: a cached prefix might be what was wrong.
            routing_key=None,
            subqueue=0,
            received_time=time.time(),
        )


def _fits(job: Job, card: ModelCard) -> bool:
    """Repeat the tokenizer's checks: an executor trusts its jobs, and a recording may come from anywhere."""
    biases, stop = job.sampling.logit_bias, job.stop
    ids = (*job.input_ids, *stop.token_ids, *stop.eos_token_ids, *(token for token, _ in biases))
    numbers = [value for value in asdict(job.sampling).values() if isinstance(value, float)]
    return (
        0 < len(job.input_ids) <= card.max_model_len - stop.max_tokens
        and all(0 <= token < card.vocab_size for token in ids)
        and all(math.isfinite(value) for value in (*numbers, *(bias for _, bias in biases)))
        and len(job.input_embeds) in (0, 4 * card.hidden_size * len(job.input_ids))
        and all(abs(value) <= MAX_EMBED_VALUE for (value,) in struct.iter_unpack("<f", job.input_embeds))
    )


def _with_pixels(jobs: list[Job], prompts: Sequence[object], card: ModelCard) -> list[Job]:
    """Cut the images into tiles again, since the prompts log keeps their files but not the tiles' pixels.

    Raises StartupError. A recording may come from anywhere, and an executor trusts its jobs.
    """
    if not any(job.tiles for job in jobs):
        return jobs
    if (vision := card.vision) is None:
        raise StartupError(TILES_CHANGED)
    processor = ImageProcessor(vision, MAX_PIXELS)
    try:
        pixels = dict(
            tile for one in prompts for file in images_of(one) for tile in processor.cut(file).tiles
        )
    except BadImage:
        raise StartupError(TILES_CHANGED) from None
    for job in jobs:
        bounds = [0, *(bound for tile in job.tiles for bound in (tile.start, tile.end)), len(job.input_ids)]
        known = all(one.digest in pixels and one.end - one.start == vision.tile_tokens for one in job.tiles)
        if not known or any(first > second for first, second in pairwise(bounds)):
            raise StartupError(TILES_CHANGED)
    return [
        replace(job, tiles=[replace(one, pixels=pixels[one.digest]) for one in job.tiles]) for job in jobs
    ]
