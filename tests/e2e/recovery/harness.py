"""Load that goes on while something is done to a server, and is compared with its undisturbed run."""

import asyncio
from itertools import cycle, takewhile

from benchmarks.chaos.client import Client, difference
from benchmarks.chaos.workload import mixed

CONCURRENCY = 8
REQUESTS = mixed(16, seed=1, lifetimes=("plain", "plain", "plain", "whole"))
"""None is resumable, so the clients cannot help."""


async def check_undisturbed_by(disturb, url):
    """`disturb(client)` starts with streams in flight, and the load lasts until it returns."""

    async def disturbance():
        await midstream(client)
        await disturb(client)
        await served_again(client)

    async with Client(url) as client:
        calm = await client.fetch_all(REQUESTS, CONCURRENCY)
        async with asyncio.TaskGroup() as tasks:
            task = tasks.create_task(disturbance())
            replies = await client.fetch_all(
                takewhile(lambda _: not task.done(), cycle(REQUESTS)), CONCURRENCY
            )
    for reply, wanted in zip(calm + replies, cycle(calm)):
        problem = reply.error or reply.cuts or difference(reply.content, wanted.content)
        assert not problem, problem
    return client.counts


async def midstream(client):
    while not client.midstream:  # noqa: ASYNC110
        await asyncio.sleep(0.005)


async def served_again(client):
    """Until all that is open now has ended, and a later request is streaming."""
    struck = set(client.open)
    while struck & client.open:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    await midstream(client)
