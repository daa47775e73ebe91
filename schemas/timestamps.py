"""How a sample's stamps follow from its rows, and a request's timeline from the logs. It reads no clock."""

from collections.abc import Iterable

from msgspec.structs import replace

from tokenbus.schemas.base import Message
from tokenbus.schemas.control import Claim
from tokenbus.schemas.outputs import BatchOutput, BatchSampledOutput, BatchStrOutput, Extras
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.timeline import Stamps, Timeline, build_timeline, slowest


def claimed(stamps: Stamps, stored: float) -> Stamps:
    """An attempt that gave no token was only more waiting, so the next one starts the stamps again."""
    return stamps if stamps.first_sampled else Stamps(claimed=stored)


def sampled(stamps: Stamps, tokens: list[int], extras: Extras | None, stored: float) -> Stamps:
    """After an executor's row."""
    if stamps.first_sampled:
        return stamps
    if extras is not None and (stats := extras.stats) is not None and stamps.claimed:
        waited = max(stats.scheduled_time - stats.queued_time, 0)
        stamps = replace(stamps, scheduled=min(stamps.claimed + waited, stored))
        if stats.transfer:
            prefilling = max(stats.transfer.prefilled_time - stats.scheduled_time, 0)
            stamps = replace(stamps, prefilled=min(stamps.scheduled + prefilling, stored))
    return replace(stamps, first_sampled=stored) if tokens else stamps


def timeline_from_stamps(
    record: RequestRecord, samples: list[Stamps], now: float, *, ended: bool = False
) -> Timeline:
    """For a request whose gateway has stored no timeline. `now` is on the broker's clock."""
    finished = bool(samples) and all(stamps.decoded for stamps in samples)
    if finished:
        now = max(stamps.decoded for stamps in samples)
    elif record.outcome is not None:
        finished, now = True, record.outcome.finished_time
    return build_timeline(
        record.received_time + record.clock_offset,
        record.tokenized_time,
        slowest(samples),
        until=now,
        finished=finished or ended,
        first_token=min((stamps.first_sampled for stamps in samples if stamps.first_sampled), default=0.0),
    )


def timeline_from_logs(record: RequestRecord, logs: Iterable[tuple[float, Message]], now: float) -> Timeline:
    """The record's own timeline, or else what the logs show of a request that runs or has lost its gateway.

    `logs` has messages with their stored times: those of the sampled log, then tokens, then text.
    """
    if record.outcome is not None and record.outcome.timeline is not None:
        return record.outcome.timeline
    samples = dict.fromkeys(record.sample_ids(), Stamps())
    for stored, message in logs:
        if isinstance(message, Claim):
            samples |= {rid: claimed(samples[rid], stored) for rid in message.rids if rid in samples}
        elif isinstance(message, BatchOutput):
            for rid, tokens, extras in zip(message.rids, message.token_ids, message.extras, strict=True):
                if rid in samples:
                    samples[rid] = _after_row(samples[rid], message, tokens, extras, stored)
    return timeline_from_stamps(record, list(samples.values()), now)


def _after_row(
    stamps: Stamps, batch: BatchOutput, tokens: list[int], extras: Extras | None, stored: float
) -> Stamps:
    if isinstance(batch, BatchSampledOutput):
        return sampled(stamps, tokens, extras, stored)
    if extras is None or extras.finish is None or stamps.decoded:
        return stamps
    if isinstance(batch, BatchStrOutput):
        return replace(extras.stamps or stamps, decoded=stored)
    return stamps if stamps.judged else replace(extras.stamps or stamps, judged=stored)
