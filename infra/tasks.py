"""Ending a task for certain, although a cancellation can be swallowed.

nats-py does that, and Python 3.11's `wait_for`. So does any loop that outlives errors, when a cleanup or a
task group raises an error in the cancellation's place.
"""

import asyncio
from collections.abc import Awaitable, Collection
from typing import Any, TypeVar

T = TypeVar("T")

AGAIN_AFTER = 0.25


def cancel(task: asyncio.Task[None]) -> None:
    """Cancel a task again and again, until it has ended."""
    if task.cancel():
        task.get_loop().call_later(AGAIN_AFTER, cancel, task)


class TaskGroup(asyncio.TaskGroup):
    """asyncio's own cancels its tasks only once. It then waits for ever, deaf to further cancellations."""

    _tasks: set[asyncio.Task[Any]]

    def _abort(self) -> None:
        super()._abort()  # type: ignore[misc]
        for task in self._tasks:
            task.get_loop().call_later(AGAIN_AFTER, cancel, task)


async def cancellable(call: Awaitable[T]) -> T:
    """Raises a cancellation that the call has swallowed. `asyncio.timeout` cancels only once."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        return await call
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


async def end(tasks: Collection[asyncio.Task[None]]) -> None:
    """Cancel the tasks, and wait until they have ended."""
    for task in tasks:
        cancel(task)
    if tasks:
        await asyncio.wait(tasks)
