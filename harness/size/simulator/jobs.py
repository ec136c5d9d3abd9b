"""A request inside the simulator, and the prefixes that a replica keeps of them."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from msgspec import Struct

Blocks = Sequence[tuple[int, float]]  # As `prefix_blocks` gives them.


class Job(Struct, gc=False):
    """Times are in milliseconds from the start of the load."""

    index: int
    input_tokens: int
    output_tokens: int
    blocks: Blocks = ()
    opens: bool = False  # It is the first of its conversation.
    replica: int = 0
    sent_ms: float = 0.0
    first_ms: float = 0.0
    last_ms: float = 0.0
    end_ms: float = 0.0
    cached_tokens: int = 0
    # The rest is for a replica that works in steps.
    ready_step: int = 0  # The first that it can join.
    computed: int = 0  # Of its prompt, and after a preemption of its answer so far.
    generated: int = 0  # Before its present stretch of steps,
    first_step: int = 0  # which began with this one.
    stretches: tuple[tuple[int, int], ...] = ()  # Those that were cut short: first step, tokens.


class BlockCache:
    """It forgets the least recently used block first, and of one prompt the last."""

    def __init__(self, capacity_tokens: float) -> None:
        self._room = capacity_tokens
        self._blocks: OrderedDict[int, float] = OrderedDict()

    def match(self, job: Job) -> int:
        """The prompt's last token is always computed, for its logits."""
        found = 0.0
        for node, tokens in job.blocks:
            if node not in self._blocks:
                break
            found += min(self._blocks[node], tokens)
        return min(int(found), job.input_tokens - 1)

    def add(self, job: Job) -> None:
        """What it shares with nobody takes room too."""
        blocks = self._blocks
        own = job.input_tokens + job.output_tokens - sum(tokens for _, tokens in job.blocks)
        for node, tokens in ((job.index, own), *reversed(job.blocks)):
            known = blocks.pop(node, 0.0)
            blocks[node] = max(known, tokens)
            self._room -= blocks[node] - known
        while self._room < 0 and blocks:
            self._room += blocks.popitem(last=False)[1]


class SharedBlocks:
    """The blocks of the running requests, each held once however many of them have it."""

    def __init__(self) -> None:
        self._tokens: dict[int, float] = {}
        self._holders: Counter[int] = Counter()
        self.repeated_tokens = 0.0  # What holding them once saves.

    def usable(self, job: Job) -> float:
        """How much of its prompt it may take from the cache."""
        return job.input_tokens

    def overlap(self, job: Job) -> float:
        return sum(self._tokens.get(node, 0.0) for node, _ in job.blocks)

    def add(self, job: Job) -> None:
        self.repeated_tokens += self.overlap(job)
        for node, tokens in job.blocks:
            self._holders[node] += 1
            self._tokens.setdefault(node, tokens)

    def remove(self, job: Job) -> None:
        for node, _ in job.blocks:
            self._holders[node] -= 1
            if not self._holders[node]:
                del self._holders[node], self._tokens[node]
        self.repeated_tokens -= self.overlap(job)


class CopiedBlocks:
    """Each running request has a copy, and leaves it for a later one, as in llama-server."""

    repeated_tokens = 0.0

    def __init__(self) -> None:
        self._spare_copies: Counter[int] = Counter()

    def usable(self, job: Job) -> float:
        return sum(tokens for node, tokens in job.blocks if self._spare_copies[node])

    def overlap(self, job: Job) -> float:
        return 0.0

    def add(self, job: Job) -> None:
        for node, _ in job.blocks:
            self._spare_copies[node] = max(self._spare_copies[node] - 1, 0)

    def remove(self, job: Job) -> None:
        self._spare_copies.update(node for node, _ in job.blocks)
