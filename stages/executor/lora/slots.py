"""Which adapter has which of the device's LoRA slots, and who may go next when all are taken.

A sequence whose adapter has no slot waits, and those behind it pass. One slot is then drained: nobody
behind joins it, so it falls free once its sequences end. Nothing waits for ever, and the rest keep running.
"""

from tokenbus.stages.executor.scheduler.policy import has_priority_over
from tokenbus.stages.executor.scheduler.sequence import Sequence


class LoraSlots:
    def __init__(self, count: int) -> None:
        self._holders: list[set[Sequence]] = [set() for _ in range(count)]
        self._digests: list[str | None] = [None] * count
        self._idle = list(range(count))  # the next to be taken comes first
        self._draining: int | None = None

    def next_in_line(self, waiting: list[Sequence]) -> int | None:
        """The index of the first waiting sequence that may be admitted."""
        closed = None
        for index, sequence in enumerate(waiting):
            if self._lacks_slot(sequence):
                if self._draining is None:
                    self._draining = min(range(len(self._holders)), key=self._tokens_owed)
                closed = self._digests[self._draining]
            elif sequence.job.adapter is None or sequence.job.adapter.digest != closed:
                return index
        return None

    def in_the_way(self, sequence: Sequence) -> list[Sequence]:
        """To preempt for it: the fewest sequences that share a LoRA slot and all have a lower priority."""
        if not self._lacks_slot(sequence):
            return []
        lower = (some for some in self._holders if all(has_priority_over(sequence, one) for one in some))
        fewest: set[Sequence] = min(lower, key=len, default=set())
        return list(fewest)

    def hold(self, sequence: Sequence) -> None:
        if (adapter := sequence.job.adapter) is None:
            return
        if adapter.digest not in self._digests:
            self._digests[self._idle[0]], self._draining = adapter.digest, None
        sequence.lora_slot = self._digests.index(adapter.digest)
        if not self._holders[sequence.lora_slot]:
            self._idle.remove(sequence.lora_slot)
        self._holders[sequence.lora_slot].add(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence.job.adapter is not None:
            self._holders[sequence.lora_slot].remove(sequence)
            if not self._holders[sequence.lora_slot]:
                self._idle.append(sequence.lora_slot)

    def _lacks_slot(self, sequence: Sequence) -> bool:
        adapter = sequence.job.adapter
        return adapter is not None and not self._idle and adapter.digest not in self._digests

    def _tokens_owed(self, slot: int) -> int:
        return max(one.max_len - one.length for one in self._holders[slot])
