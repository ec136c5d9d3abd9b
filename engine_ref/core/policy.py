"""Decides who is admitted next, who is preempted first, and what a tenant is charged."""

from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter

from engine_ref.core.sequence import Sequence

Clock = Callable[[], float]  # Seconds.
by_rank = attrgetter("rank")


class Queue(list[Sequence]):
    """Holds the waiting sequences, with the lowest rank first."""

    def push(self, seq: Sequence) -> None:
        insort(self, seq, key=by_rank)

    def discard(self, seq: Sequence) -> None:
        index = bisect_left(self, seq.rank, key=by_rank)
        if index < len(self) and self[index] is seq:
            del self[index]


class Policy:
    """Serves requests in order of arrival. The highest rank in the batch is preempted first."""

    def __init__(self, clock: Clock, aging: float = 0.0) -> None:
        self.clock = clock
        self._aging = aging
        self._serial = count()
        self._queue = Queue()

    def rank(self, seq: Sequence, parent: Sequence | None = None) -> None:
        key = parent.rank[0] if parent else self._key(seq)
        seq.rank = (key, next(self._serial))

    def push(self, seq: Sequence) -> None:
        self._queue.push(seq)

    def queued(self) -> int:
        return len(self._queue)

    def peek(self) -> Sequence | None:
        return self._queue[0] if self._queue else None

    def withdraw(self, seq: Sequence) -> None:
        """Take a sequence out of the queue, if it is there."""
        self._queue.discard(seq)

    def tenant_heads(self) -> list[Sequence]:
        """List each tenant's next sequence in order. A policy without shares lists none."""
        return []

    def turn(self, seq: Sequence) -> tuple[float, ...]:
        """Give a prompt's place in line for this step's tokens. The lowest goes first."""
        return seq.rank

    def prefilled(self, seq: Sequence, count: int) -> None:
        """Record that a sequence was served a chunk of `count` tokens."""

    def generated(self, seq: Sequence) -> None:
        """Record that a sequence was served one more token."""

    def _key(self, seq: Sequence) -> float:
        return self.clock()


class ShortestFirst(Policy):
    """Serves first the request with the fewest tokens, counting its prompt and `max_tokens`."""

    def _key(self, seq: Sequence) -> float:
        # Charging later arrivals more gives the same order as crediting each second of waiting.
        return seq.max_length + self._aging * self.clock()


class ByPriority(Policy):
    def _key(self, seq: Sequence) -> float:
        return seq.request.priority + self._aging * self.clock()


class FairShare(Policy):
    """Serves the least served tenant first, by virtual token counters (arXiv 2401.00588)."""

    PROMPT_COST, OUTPUT_COST = 1, 2
    MAX_IDLE_TENANTS = 10_000

    def __init__(self, clock: Clock, aging: float = 0.0) -> None:
        super().__init__(clock, aging)
        self._queues: dict[str, Queue] = {}
        self._served: dict[str, int] = {}
        self._last_prefilled = ""

    def push(self, seq: Sequence) -> None:
        tenant = seq.request.tenant
        if tenant not in self._queues:
            # A tenant earns no credit while it is away: it rejoins level with the least served.
            backlogged = self._queues or [self._last_prefilled]
            floor = min(self._served.get(name, 0) for name in backlogged)
            if len(self._served) > len(self._queues) + self.MAX_IDLE_TENANTS:
                self._served = {name: self._served[name] for name in self._queues}
            self._served[tenant] = max(self._served.get(tenant, 0), floor)
            self._queues[tenant] = Queue()
        self._queues[tenant].push(seq)

    def queued(self) -> int:
        return sum(map(len, self._queues.values()))

    def peek(self) -> Sequence | None:
        if not self._queues:
            return None
        return self._queues[min(self._queues, key=self._served.__getitem__)][0]

    def withdraw(self, seq: Sequence) -> None:
        if queue := self._queues.get(seq.request.tenant):
            queue.discard(seq)
            if not queue:
                del self._queues[seq.request.tenant]

    def tenant_heads(self) -> list[Sequence]:
        tenants = sorted(self._queues, key=self._served.__getitem__)
        return [self._queues[tenant][0] for tenant in tenants]

    def turn(self, seq: Sequence) -> tuple[float, ...]:
        return self._served.get(seq.request.tenant, 0), *seq.rank

    def prefilled(self, seq: Sequence, count: int) -> None:
        # Each chunk is charged, even if recomputed, so a long prompt can lose its turn part way.
        self._last_prefilled = seq.request.tenant
        self._charge(seq.request.tenant, self.PROMPT_COST * count)

    def generated(self, seq: Sequence) -> None:
        self._charge(seq.request.tenant, self.OUTPUT_COST)

    def _charge(self, tenant: str, cost: int) -> None:
        self._served[tenant] = self._served.get(tenant, 0) + cost


POLICIES: dict[str, type[Policy]] = {
    "fcfs": Policy,
    "sjf": ShortestFirst,
    "priority": ByPriority,
    "fair": FairShare,
}
