import pytest

from tests.support.messages import job, tokenize_request
from tokenbus.infra.bus import JOBS
from tokenbus.infra.bus.unfinished import READERS, aborts_of_all
from tokenbus.schemas.ids import request_id_of

pytestmark = pytest.mark.anyio


async def test_every_queued_job_is_found_once_whatever_gaps_the_finished_have_left(bus):
    assert await aborts_of_all(bus) == []
    jobs = [job(n=2) for _ in range(5 * READERS + 3)]
    positions = [await bus.send(one) for one in jobs]
    finished = {0, 7, *range(12, 30)}
    for index in finished:
        await bus.link.js.delete_msg(bus.streams.stream(JOBS), positions[index])
    urgent = job(priority=1)
    for message in (jobs[1], urgent, tokenize_request("It has no samples.")):
        await bus.send(message)
    left = [*(one for index, one in enumerate(jobs) if index not in finished), urgent]
    assert [(abort.rid, abort.rids) for abort in await aborts_of_all(bus)] == [
        (request_id_of(one.rid), [sample.rid for sample in one.samples]) for one in reversed(left)
    ]
