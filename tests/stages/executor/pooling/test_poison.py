"""A pooling job that kills its executors, on a real broker."""

import asyncio
import multiprocessing

import pytest

from tests.stages.executor.fleet import fleet_of
from tests.stages.executor.harness import save_model
from tests.stages.executor.pooling.fragile import FATAL, serve
from tests.support.messages import ROUTE, new_rid
from tests.support.servers import eventually
from tokenbus.infra.bus import TEXT
from tokenbus.infra.bus.reads import keyed
from tokenbus.infra.settings import Settings
from tokenbus.schemas.pooling import TokenizedEmbeddingReqInput

pytestmark = pytest.mark.anyio


async def test_a_job_that_kills_executors_fails_alone(broker, tmp_path):
    save_model(tmp_path)  # for the output stages' vocabulary
    jobs = [
        TokenizedEmbeddingReqInput(rid=new_rid(), route=ROUTE, inputs=[[1, 2], [token]])
        for token in (3, FATAL, 4, 5)
    ]
    async with fleet_of(broker, tmp_path) as fleet:
        settings, replies = Settings(nats_url=broker, model=fleet.bus.streams.model), fleet.of(*jobs)
        for job in jobs:
            await fleet.bus.send(job)
        while not all(reply.finish for reply in replies):
            process = multiprocessing.get_context("forkserver").Process(target=serve, args=(settings,))
            await asyncio.to_thread(process.start)
            fleet.processes.append(process)
            await eventually(lambda: fleet.processes[-1].exitcode or all(one.finish for one in replies), 120)
        batches = [batch async for _, batch in keyed(fleet.bus, TEXT, ROUTE)]

    codes = [reply.finish.failure and reply.finish.failure.code for reply in replies]
    assert codes == [None, "quarantined", None, None]
    vectors = {rid: vector for one in batches for rid, vector in zip(one.rids, one.vectors, strict=True)}
    assert [vectors.get(job.rid) for job in jobs] == [b"\1\2\3", None, b"\1\2\4", b"\1\2\5"]
