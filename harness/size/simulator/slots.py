"""Simulates a replica that does not batch: a queue in front of independent slots."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from harness.metrics.timing import Floats
from harness.results.sizing import SlotModel
from harness.size.simulator.jobs import BlockCache, Job


class SlotReplica:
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
