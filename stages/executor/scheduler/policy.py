"""Who runs next, and who makes way. It ranks sequences, and knows nothing of blocks.

Tenants take turns: every tenant's first sequence ranks above any tenant's second. So they have equal shares
of the slots, whatever their priorities, and what one leaves unused goes to the others. A tenant's own
sequences rank by priority, and then by arrival.

A job with many samples is owed only a share of the slots. Its other samples are *surplus*: they run while no
other job of their priority waits. When one of its share ends, a surplus sample takes a new turn in its place.

Batch work ranks below the live requests of every tenant. Within it, tenants take turns in the same way.
"""

from collections import Counter
from operator import attrgetter

from tokenbus.schemas.params import PROBE_PRIORITY
from tokenbus.stages.executor.scheduler.sequence import Place, Sequence

GROUP = 32
"""The most sequences that are served together for their `routing_key`."""
REACH = 64
"""A key's group can be joined until this many other groups have arrived."""
JOB_SHARE = 0.25
"""The share of the slots that one job is owed."""
_HEAD_START = 1 << 48
"""A job that has lost its executor goes before new ones. An interrupted stream gets this twice."""
_BEHIND_LIVE = 1 << 48

by_rank = attrgetter("rank")
_by_place = attrgetter("place")


def displaces(waiting: Sequence, running: Sequence) -> bool:
    """Whether to preempt the running sequence for the waiting one."""
    if waiting.is_batch_work != running.is_batch_work:
        return running.is_batch_work
    if waiting.job.priority == PROBE_PRIORITY:
        return False
    if waiting.job.tenant != running.job.tenant:
        return waiting.rank[0] < running.rank[0]
    if waiting.job.priority != running.job.priority:
        return waiting.job.priority > running.job.priority
    if waiting.place.surplus != running.place.surplus:
        return running.place.surplus
    # An interrupted stream displaces only later requests, or a crash would just pause other streams.
    is_earlier = waiting.job.received_time < running.job.received_time
    return waiting.interrupted and not running.interrupted and is_earlier


def has_priority_over(one: Sequence, other: Sequence) -> bool:
    """Priority counts only within a tenant, except over batch work."""
    if one.is_batch_work != other.is_batch_work:
        return other.is_batch_work
    return one.job.tenant == other.job.tenant and one.job.priority > other.job.priority


class ArrivalOrder:
    """Orders the sequences of one priority: as they came, but together by `routing_key`.

    Turns are numbered with gaps. A sequence takes the turn behind the last of its key, if that group is
    recent and has room, so nobody is overtaken more than a bounded number of times.
    """

    def __init__(self) -> None:
        self._groups = 0
        self._last: dict[str, int] = {}
        """The last turn of each recent key, oldest group first."""

    def turn(self, key: str | None) -> int:
        if key is not None and (last := self._last.get(key)) is not None:
            if (last + 1) % GROUP and self._groups - last // GROUP <= REACH:
                self._last[key] = last + 1
                return last + 1
            del self._last[key]
        turn = self._groups * GROUP
        self._groups += 1
        if key is not None:
            self._last[key] = turn
            if len(self._last) > REACH:
                del self._last[next(iter(self._last))]
        return turn


class Policy:
    """Gives each sequence its `rank`. With one tenant and no surplus, a rank never changes."""

    def __init__(self, slots: int) -> None:
        self._job_share = max(int(JOB_SHARE * slots), 1)
        self._arrivals = ArrivalOrder()
        self._tenants: Counter[str] = Counter()
        """Each tenant's sequences. The tenant that has gone longest without ending one is first."""
        self._owed: Counter[str] = Counter()
        """Each job's sequences that are not surplus."""
        self._surplus = 0
        self.batch_work = 0
        """How many sequences are batch work."""
        self._stale = False

    def add(self, sequence: Sequence) -> None:
        self._tenants[sequence.job.tenant] += 1
        self.batch_work += sequence.is_batch_work
        self._take_turn(sequence)
        sequence.rank = (0, 0, sequence.place)
        self._stale |= len(self._tenants) > 1

    def remove(self, sequence: Sequence) -> None:
        job = sequence.job
        self._stale |= len(self._tenants) > 1 or self._surplus > 0
        _count_down(self._tenants, job.tenant)
        self.batch_work -= sequence.is_batch_work
        if sequence.place.surplus:
            self._surplus -= 1
        else:
            _count_down(self._owed, job.rid)

    def sort(self, running: list[Sequence], waiting: list[Sequence]) -> None:
        """Bring the ranks up to date, and both lists into their order."""
        if not self._stale:
            return
        self._stale = False
        sequences = sorted(running + waiting, key=_by_place)
        if self._surplus:
            self._promote(sequences)
        if len(self._tenants) == 1:
            for sequence in sequences:
                sequence.rank = (0, 0, sequence.place)
        else:
            self._interleave(sequences)
        running.sort(key=by_rank)
        waiting.sort(key=by_rank)

    def _take_turn(self, sequence: Sequence) -> None:
        job = sequence.job
        if surplus := self._owed[job.rid] >= self._job_share:
            self._surplus += 1
        else:
            self._owed[job.rid] += 1
        head_start = _HEAD_START * (sequence.taken_over + sequence.interrupted)
        sequence.place = Place(-job.priority, surplus, self._arrivals.turn(job.routing_key) - head_start)

    def _promote(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if sequence.place.surplus and self._owed[sequence.job.rid] < self._job_share:
                self._surplus -= 1
                self._take_turn(sequence)
        sequences.sort(key=_by_place)

    def _interleave(self, sequences: list[Sequence]) -> None:
        turns = {tenant: turn for turn, tenant in enumerate(self._tenants)}
        live, batch = dict.fromkeys(turns, 0), dict.fromkeys(turns, _BEHIND_LIVE)
        for sequence in sequences:
            tenant, ahead = sequence.job.tenant, batch if sequence.is_batch_work else live
            sequence.rank = (ahead[tenant], turns[tenant], sequence.place)
            ahead[tenant] += 1


def _count_down(counts: Counter[str], key: str) -> None:
    """The key moves to the end, or goes."""
    if left := counts.pop(key) - 1:
        counts[key] = left
