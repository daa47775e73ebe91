"""Executor processes on a real broker, with the output stages' logic in the test's own process."""

import asyncio
import gc
import multiprocessing
import os
import time
from collections import defaultdict
from contextlib import asynccontextmanager

from msgspec.structs import replace

from tests.stages.decoding.harness import Reply, Stages
from tests.stages.executor.harness import VOCAB, make_engine
from tests.support.servers import eventually, running, wait_until
from tokenbus.infra.bus import JOBS, PARTITIONS, SAMPLED, Bus
from tokenbus.infra.bus.subqueues import CONSUMER_CONFIG
from tokenbus.infra.runtime import heartbeat
from tokenbus.infra.settings import Settings
from tokenbus.schemas.control import Claim, HolderNote
from tokenbus.schemas.model import Markers, ModelCard
from tokenbus.schemas.outputs import BatchTokenIDOutput
from tokenbus.stages.detokenizer.stage import Detokenizer
from tokenbus.stages.executor.io import bus_thread, decode_pool
from tokenbus.stages.executor.io.engine_thread import ExecutorService
from tokenbus.stages.executor.kv_cache import transfer
from tokenbus.stages.model.vocab import Vocab
from tokenbus.stages.output_processor.stage import OutputProcessor

LAZY_IMPORTS = (
    "transformers.models.auto.configuration_auto",
    "transformers.models.qwen3.configuration_qwen3",
)
LEASE = 0.6
EOS = 200
MARKERS = Markers(start=(201, 202), end=(203, 204), force=(1, 2, 3, 203, 204), tool=())
CARD = ModelCard(
    name="tiny",
    source="tiny",
    vocab_size=VOCAB,
    max_model_len=256,
    eos_token_ids=(EOS,),
    markers=MARKERS,
    tool_format="hermes",
)


def new_engine(folder, **settings):
    return make_engine(folder, MARKERS, eos=(EOS,), device="cpu", dtype="float64", **settings)


class Gate:
    """Holds an executor at one point. It is made of files, since a process may be killed while it waits."""

    def __init__(self, folder):
        self._reached, self._opened = folder / "reached", folder / "opened"

    def wait(self):
        self._reached.touch()
        wait_until(self._opened.exists, 600)

    def is_reached(self):
        return self._reached.exists()

    def open(self):
        self._opened.touch()


def hold_transfers(gate):
    """After their first bytes."""

    def pieces(buffers, pieces=transfer._pieces):
        for piece in pieces(buffers):
            yield piece
            gate.wait()

    transfer.PIECE_BYTES, transfer._pieces = 4096, pieces


def serve(
    settings,
    folder,
    *,
    slots=16,
    blocks=256,
    pace=0.0,
    exit_on=None,
    hang_on=None,
    stalled_after=120.0,
    step_gate=None,
    transfer_gate=None,
    silence=60.0,
    **flags,
):
    """An executor that dies or hangs in the step that yields the token at a given (rid, offset).

    `silence` is how long it waits for an executor of the other pool.
    """
    gc.freeze()  # as a real executor does, or a collection would walk and copy all that was imported
    bus_thread.RENEW_INTERVAL, heartbeat.STALLED_AFTER = LEASE / 6, stalled_after
    decode_pool.SILENCE = decode_pool.ADMISSION_WAIT = transfer.SOCKET_TIMEOUT = silence
    if transfer_gate:
        hold_transfers(transfer_gate)
    engine = new_engine(folder, max_num_seqs=slots, num_gpu_blocks_override=blocks, **flags)
    step = engine.step

    def faulty_step():
        if step_gate:
            step_gate.wait()
        time.sleep(pace)
        rows = step()
        for rid, offset, tokens in zip(rows.rids, rows.offsets, rows.token_ids, strict=True):
            if tokens and (rid, offset) == exit_on:
                os._exit(9)
            if tokens and (rid, offset) == hang_on:
                time.sleep(600)
        return rows

    engine.step = faulty_step
    ExecutorService(replace(settings, **flags), CARD).run(engine, lambda: None)


class Fleet:
    def __init__(self, bus, settings, folder, membership):
        self.bus, self.membership, self.processes = bus, membership, []
        self.replies, self.claims, self.notes = defaultdict(Reply), [], []
        self._arguments = settings, folder
        self._vocab = Vocab.load(folder)
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload([__name__, *LAZY_IMPORTS])  # Only the first start is slow.

    def spawn(self, **faults):
        process = self._context.Process(target=serve, args=self._arguments, kwargs=faults, daemon=True)
        process.start()
        self.processes.append(process)
        return process

    async def join(self, **faults):
        """Start an executor, and return its process and name once it is ready."""
        known = {status.worker for status in self.membership.workers()}
        process = await asyncio.to_thread(self.spawn, **faults)

        async def newcomers():
            await self.membership.refresh(0.02)
            return {status.worker for status in self.membership.workers() if status.ready} - known

        [name] = await eventually(newcomers, 120)
        return process, name

    def status(self, name):
        return next((status for status in self.membership.workers() if status.worker == name), None)

    def of(self, *jobs):
        return [self.replies[sample.rid] for job in jobs for sample in job.samples]

    async def finish(self, *jobs):
        """Their replies, once they have ended and the queue is empty."""

        async def queue_is_empty():
            return not (await self.bus.link.js.stream_info(self.bus.streams.stream(JOBS))).state.messages

        await eventually(lambda: all(reply.finish for reply in self.of(*jobs)), 90)
        await eventually(queue_is_empty)
        return self.of(*jobs)

    async def run_output_stages(self):
        await asyncio.gather(*map(self._follow, range(PARTITIONS)))

    async def _follow(self, partition):
        processor, detokenizer = OutputProcessor(self._vocab, CARD), Detokenizer(self._vocab, CARD)
        async for position, message in await self.bus.follow(SAMPLED, partition, after=0):
            if isinstance(message, Claim):
                self.claims.append(message)
            elif isinstance(message, HolderNote):
                self.notes.append(message)
            for output in processor.handle(message, position):
                if isinstance(output, BatchTokenIDOutput):
                    join(self.replies, detokenizer.handle(output, position))
                else:
                    self.bus.post(output)


def join(replies, batches):
    for batch in batches:
        for row, rid in enumerate(batch.rids):
            Stages._join(replies[rid], batch, row)


def outcome(reply):
    """All that a client sees of a reply, with logprobs rounded."""

    def rounded(positions):
        entries = [entry for at in positions for entry in (at.token, *at.top)]
        return [replace(entry, logprob=round(entry.logprob or 0, 4)) for entry in entries]

    return vars(reply) | {
        "logprobs": rounded(reply.logprobs),
        "prompt_logprobs": rounded(reply.prompt_logprobs),
    }


@asynccontextmanager
async def fleet_of(broker, folder):
    settings = Settings(nats_url=broker, model=os.urandom(4).hex())
    bus = await Bus.connect(settings, "test")
    await bus.link.js.add_consumer(bus.streams.stream(JOBS), CONSUMER_CONFIG.evolve(ack_wait=LEASE))
    fleet = Fleet(bus, settings, folder, await bus.membership())
    try:
        async with running(fleet.run_output_stages()):
            yield fleet
    finally:
        for process in fleet.processes:
            process.kill()
            process.join()
        await bus.close()
