"""Chooses the inputs of each forward pass, across jobs. No torch.

Tenants take turns. A pass starts from the longest input of the tenant's job that is first in line, so every
pass brings that job nearer its end. Inputs of any job fill it up, the nearest in length first, for as long as
their padding costs less than another pass would.

Batch work has short passes of its own, which run only while no live input waits.
"""

import itertools
from bisect import bisect_left
from typing import NamedTuple

from tokenbus.schemas.params import BATCH_PRIORITY
from tokenbus.schemas.pooling import TokenizedEmbeddingReqInput as Job


class Item(NamedTuple):
    """One input. Live ones sort first, then the longest, and then by their job's `order`."""

    is_batch_work: bool
    minus_length: int
    order: tuple[int, int]
    """The job's priority, negated, and its number of arrival."""
    row: int
    """The input's index in its job."""
    job: Job

    @property
    def ids(self) -> list[int]:
        return self.job.inputs[self.row]


class Batcher:
    def __init__(self, step_tokens: int, max_padding: int, batch_tokens: int = 1) -> None:
        self.step_tokens = step_tokens
        self.tokens = 0
        """How many tokens are waiting."""
        self._max_padding, self._batch_tokens = max_padding, batch_tokens
        self._arrivals = itertools.count()
        self._items: list[Item] = []
        self._sorted = True
        self._left: dict[str, list[Item]] = {}
        """Each job's waiting inputs, with the longest last."""
        self._passes = itertools.count(1)
        self._last_pass: dict[str, int] = {}
        """For each tenant, the latest pass that started from one of its jobs."""

    def add(self, job: Job) -> None:
        order = (-job.priority, next(self._arrivals))
        is_batch_work = job.priority == BATCH_PRIORITY
        items = [Item(is_batch_work, -len(ids), order, row, job) for row, ids in enumerate(job.inputs)]
        self._left[job.rid] = sorted(items, reverse=True)
        self._items += items
        self._sorted = False
        self.tokens += job.num_tokens

    def remove(self, rid: str) -> None:
        if left := self._left.pop(rid, None):
            self._items = [item for item in self._items if item.job.rid != rid]
            self.tokens += sum(item.minus_length for item in left)

    def take(self) -> list[Item]:
        """The longest comes first. An input that is longer than a step runs alone."""
        if not self._sorted:
            self._items.sort()
            self._sorted = True
        first = min((left[-1] for left in self._left.values()), key=self._turn)
        self._last_pass[first.job.tenant] = next(self._passes)
        width = -first.minus_length
        start = end = bisect_left(self._items, first)
        padding, tokens = 0, self._batch_tokens if first.is_batch_work else self.step_tokens
        for item in self._items[start : start + max(tokens // width, 1)]:
            padding += width + item.minus_length
            if padding > self._max_padding or item.is_batch_work != first.is_batch_work:
                break
            end += 1
        taken, self._items[start:end] = self._items[start:end], []
        for item in taken:
            left = self._left[item.job.rid]
            left.remove(item)
            if not left:
                del self._left[item.job.rid]
            self.tokens += item.minus_length
        return taken

    def _turn(self, item: Item) -> tuple[bool, int, tuple[int, int]]:
        return item.is_batch_work, self._last_pass.get(item.job.tenant, 0), item.order
