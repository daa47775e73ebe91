"""What a gateway sets aside for each of several API keys: a subqueue, and a share of its open requests.

One key may fill the gateway's limits, but cannot close it to the others: a key that holds less than an equal
share is still admitted. So the total stays under twice the limits.
"""

from collections import Counter
from collections.abc import Sequence

from tokenbus.gateway.limits import MAX_OPEN_SAMPLES
from tokenbus.infra.settings import Settings
from tokenbus.schemas.requests import BATCH_SUBQUEUE, MAX_SUBQUEUES


class KeyShares:
    def __init__(self, settings: Settings) -> None:
        keys = len(settings.api_keys)
        self.subqueues = min(keys + bool(settings.admin_key), MAX_SUBQUEUES) if keys > 1 else 1
        self._max_requests = settings.max_concurrent_requests
        self._requests: Counter[int] = Counter()
        self._samples: Counter[int] = Counter()

    def subqueue_of(self, tenant: str, tenants: Sequence[str]) -> int:
        """`tenants` has the names of the API keys, in order. The admin key comes after them."""
        return (tenants.index(tenant) if tenant in tenants else len(tenants)) % self.subqueues

    def is_owed(self, subqueue: int, samples: int) -> bool:
        """Whether one more request, with that many samples, is within the subqueue's share."""
        return (
            self.subqueues > 1
            and self._requests[subqueue] * self.subqueues < self._max_requests
            and (self._samples[subqueue] + samples) * self.subqueues <= MAX_OPEN_SAMPLES
        )

    def open_beside(self, subqueue: int) -> tuple[int, int]:
        """The open requests and samples that count against one more. Batch work is counted apart."""
        requests, samples = self._requests[BATCH_SUBQUEUE], self._samples[BATCH_SUBQUEUE]
        if subqueue == BATCH_SUBQUEUE:
            return requests, samples
        return self._requests.total() - requests, self._samples.total() - samples

    def add(self, subqueue: int, samples: int) -> None:
        self._requests[subqueue] += 1
        self._samples[subqueue] += samples

    def remove(self, subqueue: int, samples: int) -> None:
        self._requests[subqueue] -= 1
        self._samples[subqueue] -= samples
