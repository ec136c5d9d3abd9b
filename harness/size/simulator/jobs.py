"""Defines a simulated request, and the ways in which a replica keeps prompt prefixes."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from msgspec import Struct

Blocks = Sequence[tuple[int, float]]  # As `prefix_blocks` gives them.


class Job(Struct, gc=False):
    """A job is one simulated request. Times are in milliseconds from the start of the load."""

    index: int
    input_tokens: int
    output_tokens: int
    blocks: Blocks = ()
    opens: bool = False  # It is the first turn of its conversation.
    replica: int = 0
    sent_ms: float = 0.0
    first_ms: float = 0.0
    last_ms: float = 0.0
    end_ms: float = 0.0
    cached_tokens: int = 0
    # The rest is for a replica that works in steps.
    ready_step: int = 0  # The first step that it can join.
    computed: int = 0  # Tokens prefilled: its prompt and, after a preemption, its answer so far.
    generated: int = 0  # Tokens generated before its latest preemption.
    first_step: int = 0  # The step at which it began or resumed decoding.
    stretches: tuple[tuple[int, int], ...] = ()  # (first step, tokens) before each preemption.


class BlockCache:
    """A prefix cache that evicts the least recently used prompt, from its last block back."""

    def __init__(self, capacity_tokens: float) -> None:
        self._room = capacity_tokens
        self._blocks: OrderedDict[int, float] = OrderedDict()

    def match(self, job: Job) -> int:
        """Count the cached prompt tokens. The last token is always computed, for its logits."""
        found = 0.0
        for node, tokens in job.blocks:
            if node not in self._blocks:
                break
            found += min(self._blocks[node], tokens)
        return min(int(found), job.input_tokens - 1)

    def add(self, job: Job) -> None:
        """Cache a job's blocks. Its unshared tokens take up room too."""
        blocks = self._blocks
        own = job.input_tokens + job.output_tokens - sum(tokens for _, tokens in job.blocks)
        for node, tokens in ((job.index, own), *reversed(job.blocks)):
            known = blocks.pop(node, 0.0)
            blocks[node] = max(known, tokens)
            self._room -= blocks[node] - known
        while self._room < 0 and blocks:
            self._room += blocks.popitem(last=False)[1]


class SharedBlocks:
    """Tracks the running requests' blocks on a server that stores a shared block once."""

    def __init__(self) -> None:
        self._tokens: dict[int, float] = {}
        self._holders: Counter[int] = Counter()
        self.repeated_tokens = 0.0  # The tokens that sharing saves.

    def usable(self, job: Job) -> float:
        """Return how many prompt tokens the job may take from the cache."""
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
    """Tracks blocks as llama-server does: each request has a copy, which a later one reuses."""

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
