"""Answers that all open pages share, so that the gateway's work does not grow with their number."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

from tokenbus.gateway.errors import refusal

T = TypeVar("T")


class Shared(Generic[T]):
    """An answer is made once for all who ask meanwhile, and kept for `seconds`. So is a failure."""

    def __init__(self, seconds: float, capacity: int) -> None:
        self._seconds, self._capacity = seconds, capacity
        self._answers: dict[str, asyncio.Task[T]] = {}

    async def get(self, key: str, make: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if key not in self._answers:
            if len(self._answers) >= self._capacity:
                raise refusal("The inspector is busy with other pages. It will try again.", status=503)
            task = self._answers[key] = asyncio.create_task(make())
            task.add_done_callback(
                lambda _: task.get_loop().call_later(self._seconds, self._answers.pop, key)
            )
        return await asyncio.shield(self._answers[key])
