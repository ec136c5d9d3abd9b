"""Simulates one replica: either independent slots, or continuous batching with a KV cache."""

import heapq
import math
from array import array
from bisect import bisect_left
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from harness.metrics.timing import Floats
from harness.results.sizing import BatchingModel, SlotModel

Blocks = Sequence[tuple[int, float]]  # As `prefix_blocks` gives them.
LEAST_STEP_MS = 1e-3
LEAST_CHUNK = 16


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


class SlotReplica:
    """A replica that does not batch: a queue in front of independent slots."""

    def __init__(self, server: SlotModel, shares_prefixes: bool) -> None:
        self._server = server
        self._slots = server.batch_limit or math.inf
        self._cache = BlockCache(math.inf) if shares_prefixes and server.caches_prefixes else None
        self._waiting: deque[Job] = deque()
        self._running: list[tuple[float, int, Job]] = []  # A heap, by their ends.
        self.wake_ms = math.inf
        self.waited_for: Counter[str] = Counter()

    def queued_ms(self, job: Job) -> float:
        """Return when a request that has just been sent reaches the queue."""
        return job.sent_ms + self._server.latency_ms

    def add(self, job: Job, now_ms: float) -> None:
        self._waiting.append(job)
        self.waited_for["a slot"] += len(self._running) >= self._slots
        self._fill(now_ms)

    def wake(self) -> list[Job]:
        """Finish and return the request that ends at `wake_ms`."""
        now_ms, _, job = heapq.heappop(self._running)
        self._fill(now_ms)
        return [job]

    def _fill(self, now_ms: float) -> None:
        server = self._server
        while self._waiting and len(self._running) < self._slots:
            job = self._waiting.popleft()
            if self._cache:
                job.cached_tokens = self._cache.match(job)
                self._cache.add(job)
            prompt_ms = server.prompt_token_ms * (job.input_tokens - job.cached_tokens)
            held_ms = server.held_token_ms * job.output_tokens
            job.first_ms = now_ms + server.first_ms + prompt_ms + held_ms
            job.end_ms = job.first_ms + server.span_ms + server.token_ms * (job.output_tokens - 1)
            job.last_ms = job.end_ms if job.output_tokens > 1 else job.first_ms
            job.end_ms += server.closing_ms
            heapq.heappush(self._running, (job.end_ms, job.index, job))
        self.wake_ms = self._running[0][0] if self._running else math.inf

    def token_times_ms(self, jobs: Sequence[Job]) -> Floats:
        """Return the time of every token, job after job."""
        first, last, counts = np.array([(j.first_ms, j.last_ms, j.output_tokens) for j in jobs]).T
        gaps, counts = (last - first) / (counts - 1).clip(min=1), counts.astype(int)
        places = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        times: Floats = np.repeat(first, counts) + places * np.repeat(gaps, counts)
        return times


def decode_step_ms(server: BatchingModel, streams: int) -> float:
    """Interpolate a decoding step's time, and extrapolate past the largest probed batch."""
    knots = server.decode_ms
    if streams <= knots[0][0] or len(knots) == 1:
        return knots[0][1] * max(streams / knots[0][0], 1)
    above = min(bisect_left(knots, (streams,)), len(knots) - 1)
    (low, low_ms), (high, high_ms) = knots[above - 1 : above + 1]
    on_line_ms = low_ms + (high_ms - low_ms) * (streams - low) / (high - low)
    return on_line_ms if streams <= high else max(on_line_ms, high_ms)


class BatchingReplica:
    """A replica with continuous batching, chunked prefill and a limited KV cache.

    Consecutive steps that only decode the same batch form a *run*, in which each step is longer
    than the last by the same amount. A run is computed at once, so the work does not grow with the
    tokens.
    """

    def __init__(self, server: BatchingModel, shares_prefixes: bool) -> None:
        self._server = server
        self._slots = server.batch_limit or math.inf
        self._kv_free = server.kv_tokens or math.inf
        caching = shares_prefixes and server.caches_prefixes
        self._cache = BlockCache(self._kv_free) if caching else None
        self._held = CopiedBlocks() if server.copies_prefixes else SharedBlocks()
        self._front_end_free_ms = 0.0
        self._waiting: deque[Job] = deque()
        self._prefilling: Job | None = None  # The request whose prompt is partly computed.
        self._prefilled: list[Job] = []  # The step under way gives each of these a token.
        self._streams: list[tuple[int, int, Job]] = []  # A heap, by their last steps.
        self._context = 0  # The total context of the streams, in tokens.
        # The run under way: its first step, its start, that step's length, and the growth.
        self._step, self._start_ms, self._step_ms, self._growth_ms = 0, 0.0, 0.0, 0.0
        self._run_steps = 0
        self._runs = array("d")  # Those four values for every run so far.
        self.wake_ms = math.inf
        self.waited_for: Counter[str] = Counter()

    def queued_ms(self, job: Job) -> float:
        """Return when a request that has just been sent reaches the queue."""
        server = self._server
        start_ms = max(job.sent_ms + server.latency_ms, self._front_end_free_ms)
        busy_until_ms = start_ms + server.intake_ms + server.intake_token_ms * job.input_tokens
        self._front_end_free_ms = busy_until_ms
        return busy_until_ms

    def add(self, job: Job, now_ms: float) -> None:
        self._waiting.append(job)
        if not self._run_steps:
            self._plan(now_ms)
            return
        begun = min(self._steps_begun(now_ms), self._run_steps) + self._server.lookahead_steps
        job.ready_step = self._step + begun
        if len(self._waiting) == 1 and begun < self._run_steps:
            self._end_run_after(begun)

    def wake(self) -> list[Job]:
        """Finish the run that ends at `wake_ms`, and return the requests that end with it."""
        now_ms, streams = self.wake_ms, self._streams
        self._step += self._run_steps
        self._context += len(streams) * self._run_steps
        self._kv_free -= len(streams) * self._run_steps
        for job in self._prefilled:
            job.first_ms = job.first_ms or now_ms
            job.first_step = self._step - 1
            last_step = job.first_step + job.output_tokens - job.generated - 1
            heapq.heappush(streams, (last_step, job.index, job))
            self._context += job.computed
        self._prefilled.clear()
        ended = []
        while streams and streams[0][0] < self._step:
            job = heapq.heappop(streams)[2]
            job.last_ms = job.end_ms = now_ms
            self._release(job)
            ended.append(job)
        self._plan(now_ms)
        return ended

    def _plan(self, now_ms: float) -> None:
        server, streams = self._server, self._streams
        while self._kv_free < len(streams) > 1:
            self._preempt()
        count = len(streams)
        tokens, pairs = self._take_prompts() if self._waiting or self._prefilling else (0, 0.0)
        if not count and not tokens:
            self._run_steps, self.wake_ms = 0, math.inf
            return
        step_ms = decode_step_ms(server, count)
        if tokens:
            steps, power = 1, server.overlap
            prompts_ms = tokens * server.prompt_token_ms
            step_ms = ((step_ms + server.prompt_step_ms) ** power + prompts_ms**power) ** (
                1 / power
            )
        else:
            steps = int(min(streams[0][0] + 1 - self._step, max(self._kv_free / count, 1)))
            if self._waiting and self._waiting[0].ready_step > self._step:
                steps = min(steps, self._waiting[0].ready_step - self._step)
        read = max(self._context - server.shared_saving * self._held.repeated_tokens, 0)
        reading_ms = read * server.context_token_ms + pairs * server.prompt_pair_ms
        self._start_ms, self._step_ms = now_ms, max(step_ms + reading_ms, LEAST_STEP_MS)
        self._growth_ms = count * server.context_token_ms
        self._runs.extend((self._step, now_ms, self._step_ms, self._growth_ms))
        self._end_run_after(steps)

    def _take_prompts(self) -> tuple[int, float]:
        """Fill the step with prompt tokens. Return their count, and their attention pairs."""
        server, streams = self._server, len(self._streams)
        room = max((server.token_budget or math.inf) - streams, LEAST_CHUNK)
        left_ms = math.inf
        if server.stall_ms and streams:
            prompts = len(self._waiting) + bool(self._prefilling)
            left_ms = server.stall_ms * max(1, server.streams_per_prompt * prompts / streams)
        tokens, pairs = 0, 0.0
        while tokens < room and left_ms > 0 and (job := self._prefilling or self._admit()):
            behind = job.input_tokens + job.generated - job.computed
            token_ms = server.prompt_token_ms + job.computed * server.prompt_pair_ms
            affordable = max(left_ms / token_ms + 1, LEAST_CHUNK) if token_ms else behind
            chunk = int(min(behind, room - tokens, affordable))
            tokens += chunk
            pairs += chunk * (job.computed + chunk / 2)
            left_ms -= chunk * token_ms
            job.computed += chunk
            self._prefilling = job if chunk < behind else None
            if chunk == behind:
                self._prefilled.append(job)
        return tokens, pairs

    def _admit(self) -> Job | None:
        running = len(self._streams) + len(self._prefilled)
        if not self._waiting or (running and self._waiting[0].ready_step > self._step):
            return None
        if running >= self._slots:
            self.waited_for["a slot"] += 1
            return None
        job = self._waiting[0]
        needed = job.input_tokens + job.generated - self._held.overlap(job)
        if running and needed + running > self._kv_free:
            self.waited_for["the KV cache"] += 1
            return None
        if self._cache:
            job.cached_tokens = int(min(self._cache.match(job), self._held.usable(job)))
            self._cache.add(job)
            self._held.add(job)
        job.computed = job.cached_tokens
        self._kv_free -= needed
        return self._waiting.popleft()

    def _preempt(self) -> None:
        """Send the newest stream back to the queue. It will recompute its KV cache."""
        newest = max(self._streams, key=lambda stream: stream[2].sent_ms)
        self._streams.remove(newest)
        heapq.heapify(self._streams)
        job = newest[2]
        self._release(job)
        job.stretches += ((job.first_step, self._step - job.first_step),)
        job.generated += self._step - job.first_step
        self._waiting.appendleft(job)

    def _release(self, job: Job) -> None:
        context = job.computed + self._step - job.first_step - 1
        self._context -= context
        self._held.remove(job)
        self._kv_free += context - self._held.overlap(job)

    def _end_run_after(self, steps: int) -> None:
        self._run_steps = steps
        self.wake_ms = self._start_ms + steps * (self._step_ms + self._growth_ms * (steps - 1) / 2)

    def _steps_begun(self, now_ms: float) -> int:
        """Count the run's steps that have begun, by inverting `_end_run_after`."""
        elapsed_ms, linear_ms = now_ms - self._start_ms, self._step_ms - self._growth_ms / 2
        root_ms = math.sqrt(linear_ms**2 + 2 * self._growth_ms * elapsed_ms)
        return int(2 * elapsed_ms / (linear_ms + root_ms)) + 1 if elapsed_ms else 1

    def token_times_ms(self, jobs: Sequence[Job]) -> Floats:
        """Return the time of every token, job after job."""
        stretches = [
            stretch
            for job in jobs
            for stretch in (*job.stretches, (job.first_step, job.output_tokens - job.generated))
        ]
        firsts, counts = np.array(stretches).T
        steps = np.arange(counts.sum()) + np.repeat(firsts - np.cumsum(counts) + counts, counts)
        runs = np.frombuffer(self._runs).reshape(-1, 4)
        first_step, start_ms, step_ms, growth_ms = runs[
            np.searchsorted(runs[:, 0], steps, side="right") - 1
        ].T
        taken = steps - first_step + 1
        times: Floats = start_ms + taken * (step_ms + growth_ms * (taken - 1) / 2)
        return times
