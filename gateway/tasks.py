"""Ending a task for certain. nats-py, and Python 3.11's `wait_for`, can swallow a cancellation."""

import asyncio

AGAIN_AFTER = 0.25


def cancel(task: asyncio.Task[None]) -> None:
    if task.cancel():
        task.get_loop().call_later(AGAIN_AFTER, cancel, task)
