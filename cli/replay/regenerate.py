"""Runs a request's jobs on the model again, as a new request, and compares the tokens.

The jobs are the recorded ones, so neither a changed default nor the date in a chat template comes into it.
"""

import math
import struct
import time
from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import asdict, replace

from tokenbus.cli.debug.connect import Source, run_on
from tokenbus.cli.debug.escape import escaped
from tokenbus.cli.debug.options import Target
from tokenbus.cli.replay.compare import differing
from tokenbus.cli.replay.report import Check
from tokenbus.cli.replay.submit import PRIORITY, Submission
from tokenbus.cli.replay.tiles import with_pixels
from tokenbus.infra.bus import TOKENS, Bus
from tokenbus.infra.bus.identity import WEIGHTS, on_record
from tokenbus.infra.diagnostics.history import History, Output, outputs
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.ids import sample_id, sample_index_of
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.requests import MAX_EMBED_VALUE, Sample, TokenizedGenerateReqInput

Job = TokenizedGenerateReqInput

MUST_AGREE = ("tokenizer", "thinking markers")
MAY_DIFFER = (WEIGHTS, "model configuration")
INEXACT = (
    "Only a GPU promises equal tokens. On a CPU, rounding depends on the batch and can tip a close draw."
)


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
    whole = with_pixels(jobs, history.prompts.request.prompts, submission.card)
    new = await submission.run(replace(history.prompts, jobs=whole))
    check.notes.append(f"It ran again as {submission.response_id}.")
    for index, rid in enumerate(history.record.sample_ids()):
        old, again = recorded[rid].token_ids, new[sample_id(submission.rid, index)].token_ids
        check.tokens += len(old)
        if found := differing(index, "token_ids", [*enumerate(old)], [*enumerate(again)], whole=False):
            check.differences.append(found)
    if check.differences:
        check.notes.append(INEXACT)


def _jobs_again(job: Job, recorded: defaultdict[str, Output], new: Submission) -> Iterator[Job]:
    """For the samples that have tokens, and no further than those go. `end_thinking` acts where it did."""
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
            cache_salt=new.route,  # A cached prefix might be what was wrong.
            routing_key=None,
            received_time=time.time(),
        )


def _fits(job: Job, card: ModelCard) -> bool:
    """An executor trusts the tokenizer to have seen to this, and a recording may come from anywhere."""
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
