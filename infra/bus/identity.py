"""Keeps workers of different models off one bus, and a new model away from an old one's work.

The bus records what its workers agree on. A worker that differs is refused while another worker is
alive or work is unfinished. Otherwise the bus is free, and takes the newcomer's identity. An aspect that
matters to one stage alone is held only by that stage's workers and work.
"""

import asyncio
import json
import logging
from contextlib import suppress
from functools import partial

import msgspec
from nats.aio.msg import Msg
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError

from tokenbus.infra.bus import partitions
from tokenbus.infra.bus.client import Bus
from tokenbus.infra.bus.files import count_unfinished_batches
from tokenbus.infra.bus.streams import JOBS, PARTITIONS, PRIORITY_JOBS, SAMPLED, SNAPSHOTS, TOKENS, Stream
from tokenbus.infra.bus.subqueues import consumers_of
from tokenbus.infra.errors import StartupError
from tokenbus.schemas.base import FORMAT_VERSION
from tokenbus.schemas.codec import UNREADABLE

logger = logging.getLogger(__name__)

Identity = dict[str, str]
"""By aspect, such as "tokenizer". A worker gives the aspects that it knows, and only those are compared."""

VERSION = {"message version": str(FORMAT_VERSION)}
KEY = partitions.IDENTITY_KEY
WEIGHTS, LORA, WEIGHT_VERSION = "weights", "adapters", "--weight-version"
TENSORS = "tensors"
"""Every byte of the weights. WEIGHTS only samples them, and is all that release 0.1.0's records have."""
PROMPTING = (
    "chat template",
    "--thinking-token-budget",
    "--min-answer-tokens",
    "--reasoning-effort-budgets",
    "--reasoning-force",
    "--default-chat-template-kwargs",
    "sampling defaults",
    "--logprobs-mode",
)
STAGE_OF = dict.fromkeys((WEIGHTS, TENSORS, LORA, WEIGHT_VERSION), "executor") | dict.fromkeys(
    PROMPTING, "tokenizer"
)
"""The aspects that matter to one stage alone."""
LOGS_OUTLAST = {*STAGE_OF, "--max-model-len"}
"""The output stages read their logs and snapshots alike, whatever these aspects are."""
THINKING_LAYOUT = "thinking layout"
REDETECTED = ("tokenizer", "thinking markers", "tool call format")
"""Release 0.1.0, whose records lack THINKING_LAYOUT, found less of these in the same model's folder."""
LISTEN_TIME = 1.5
RUNNING = "the running workers"


class _AnyStatus(msgspec.Struct):
    """A heartbeat of any message version."""

    stage: str = ""
    discovered: bool = msgspec.field(default=False, name="guest")


async def join(bus: Bus, mine: Identity) -> bool:
    """Raises StartupError if the worker does not belong here. True if it is the bus's first worker."""
    mine = VERSION | mine
    while True:
        recorded, revision = await on_record(bus)
        agreed, known = recorded | mine, _with_defaults(recorded)
        if differing := _differing(known, mine):
            stage = STAGE_OF.get(differing[0]) if STAGE_OF.keys() >= set(differing) else None
            obstacle = await obstacle_for(bus, stage)
            ends = {log: await bus.end_of(log) for log in (SAMPLED, TOKENS, SNAPSHOTS)}
            if (await on_record(bus))[1] != revision:
                continue  # a worker like this one was quicker
            if obstacle is not None:
                aspect = differing[0]
                raise StartupError(
                    f"This worker differs in its {aspect} ({mine[aspect]}, not {known[aspect]}) from "
                    f"{obstacle} of {bus.streams.model} on this broker. "
                    "Give it the same version, model and flags, or another --served-model-name."
                )
            if stage is None:
                agreed = mine
            if misread := [aspect for aspect in differing if aspect not in LOGS_OUTLAST]:
                await _discard_logs(bus, ends, misread[0])
        if agreed == recorded or await bus.link.retry(partial(_record, bus, agreed, revision)):
            return not recorded


async def _discard_logs(bus: Bus, ends: dict[Stream, int], aspect: str) -> None:
    if ends[SAMPLED]:
        logger.warning("the %s has changed, so earlier requests can no longer be replayed", aspect)
    for log, end in ends.items():
        if end:
            await bus.link.retry(partial(bus.link.js.purge_stream, bus.streams.stream(log), end + 1))


async def amend(bus: Bus, aspects: Identity) -> None:
    """Record what an update of the weights has changed, whoever is running."""
    while True:
        recorded, revision = await on_record(bus)
        if await bus.link.retry(partial(_record, bus, recorded | aspects, revision)):
            return


async def differences(bus: Bus, mine: Identity) -> list[str]:
    """In words, how a model differs from the one that the bus was last used for."""
    recorded, mine = _with_defaults((await on_record(bus))[0]), VERSION | mine
    return [f"{aspect} ({mine[aspect]}, not {recorded[aspect]})" for aspect in _differing(recorded, mine)]


async def in_force(bus: Bus, aspect: str) -> str | None:
    """The value that running workers or unfinished requests hold every newcomer to, if any."""
    value = (await on_record(bus))[0].get(aspect)
    return value if value and await obstacle_for(bus, None) else None


async def has_unfinished_work(bus: Bus) -> bool:
    return bool(
        await bus.link.retry(bus.unfinished) or await bus.link.retry(partial(count_unfinished_batches, bus))
    )


def _differing(recorded: Identity, mine: Identity) -> list[str]:
    if THINKING_LAYOUT in mine and THINKING_LAYOUT not in recorded:
        recorded = {aspect: value for aspect, value in recorded.items() if aspect not in REDETECTED}
    return [aspect for aspect, value in mine.items() if recorded.get(aspect, value) != value]


def _with_defaults(recorded: Identity) -> Identity:
    """Workers that did not name a number of partitions have used the default."""
    return {partitions.ASPECT: str(PARTITIONS)} | recorded if recorded.keys() - VERSION.keys() else recorded


async def obstacle_for(bus: Bus, stage: str | None) -> str | None:
    """What forbids a change of identity that matters to `stage`, or to all stages if that is None."""
    alive = await _stages_alive(bus)
    if stage in alive if stage else alive:
        return RUNNING
    if stage == "tokenizer":  # a request is tokenized whole or not at all
        return None
    if stage == "executor":  # a job that no executor has begun suits any weights
        queues = [await bus.link.retry(partial(consumers_of, bus.link, q)) for q in (JOBS, PRIORITY_JOBS)]
        unfinished = any(one.num_ack_pending for consumers in queues for one in consumers)
    else:
        unfinished = await has_unfinished_work(bus)
    return "the unfinished requests" if unfinished else None


async def _stages_alive(bus: Bus) -> set[str]:
    stages = set()

    async def hear(msg: Msg) -> None:
        with suppress(*UNREADABLE):
            if not (status := msgspec.msgpack.decode(msg.data, type=_AnyStatus)).discovered:
                stages.add(status.stage)

    subscription = await bus.link.nc.subscribe(bus.streams.status, cb=hear)
    await asyncio.sleep(LISTEN_TIME)
    await subscription.unsubscribe()
    return stages


async def on_record(bus: Bus) -> tuple[Identity, int]:
    """The identity that the workers have agreed on, and its revision in the bucket."""

    async def get() -> tuple[Identity, int]:
        try:
            entry = await (await bus.link.js.key_value(bus.streams.state)).get(KEY)
        except KeyNotFoundError as absent:
            return {}, absent.entry.revision if absent.entry else 0
        try:
            return msgspec.json.decode(entry.value or b"", type=Identity), entry.revision or 0
        except UNREADABLE as error:
            bus.link.count_garbage(error)
            return {}, entry.revision or 0

    return await bus.link.retry(get)


async def _record(bus: Bus, identity: Identity, revision: int) -> bool:
    """False if someone else has written since that revision."""
    bucket = await bus.link.js.key_value(bus.streams.state)
    try:
        await bucket.update(KEY, json.dumps(identity).encode(), revision)
    except KeyWrongLastSequenceError:
        return False
    return True
