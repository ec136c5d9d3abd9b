"""Decides when each request is due and which worker sends it. The seed is the only randomness."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from harness.load.spec import MAX_REQUESTS, MAX_SECONDS, Load, LoadError
from workloads.sessions import sessions_of
from workloads.workload import Workload

# Streams that start together queue inside their worker, and that wait would pass for TTFT. The
# step is about what it costs to open a connection and send a request.
RAMP_STEP_NS = 700_000
MAX_RAMP_NS = 1_000_000_000

# One worker easily handles the first rate on a slow core. One fast stream delivers the second.
WORKER_CHUNKS_PER_S = 4_000
STREAM_CHUNKS_PER_S = 500


class Schedule:
    def __init__(self, workload: Workload, load: Load) -> None:
        self.workload = workload
        self._load = load
        self._offsets_ns = None if load.concurrency else _offsets_ns(workload, load)
        self.endless = bool(load.concurrency and load.duration_s)
        # The number of requests; in an endless load, the number in one lap.
        if self._offsets_ns is None:
            self.count = load.requests or len(workload.requests)
        else:
            self.count = len(self._offsets_ns)
        self.conversations = sessions_of(map(workload.at, range(self.count)))

    @property
    def most_workers(self) -> int:
        """Give the most workers that would each have something to send."""
        streams = self._load.concurrency or self.count
        return streams if self.endless else min(streams, len(self.conversations))

    @property
    def wanted_workers(self) -> int:
        """Estimate the workers that the fastest server would need, as too few spoil a cell."""
        if self._offsets_ns is None:
            chunks_per_s = self.most_workers * STREAM_CHUNKS_PER_S * self._busy_share()
        else:
            mean_tokens = self.workload.output_tokens / len(self.workload.requests)
            chunks_per_s = self.count * mean_tokens / max(self._offsets_ns[-1] / 1e9, 1.0)
        return math.ceil(chunks_per_s / WORKER_CHUNKS_PER_S)

    def _busy_share(self) -> float:
        """Estimate the share of its time in which a fast stream is answered, and not thinking."""
        think_s = sum(request.think_ms for request in self.workload.requests) / 1e3
        if not think_s:
            return 1.0
        busy_s = max(self.workload.output_tokens, 1) / STREAM_CHUNKS_PER_S
        return min(self.workload.side_by_side * busy_s / (busy_s + think_s), 1.0)

    def offset_ns(self, index: int) -> int:
        return 0 if self._offsets_ns is None else int(self._offsets_ns[index])

    def cancel_after(self, index: int) -> int | None:
        """Give the tokens after which this request hangs up, or None if it runs to its end."""
        if not self._load.cancel_share:
            return None
        chance = random.Random(f"{self._load.seed}/{index}")
        tokens = self.workload.at(index).output_tokens
        if tokens < 2 or chance.random() >= self._load.cancel_share:
            return None
        return chance.randint(max(tokens // 4, 1), 3 * tokens // 4)

    def stream_offsets_ns(self, worker: int, workers: int) -> list[int]:
        """List when each of this worker's streams of a closed loop starts."""
        if not self._load.concurrency:
            return []
        streams = self.most_workers
        step_ns = min(RAMP_STEP_NS / workers, MAX_RAMP_NS / streams)
        return [int(stream * step_ns) for stream in range(worker, streams, workers)]

    def split(self, workers: int) -> list[Iterator[list[int]]]:
        """Share out the conversations among the workers, each as a list of request indexes."""
        if self.endless:
            return [self._laps(worker, workers) for worker in range(workers)]
        if not self._load.concurrency:
            return [iter(self.conversations[worker::workers]) for worker in range(workers)]
        # Each goes to the stream that should be free first, so that the workers end together.
        shares: list[list[list[int]]] = [[] for _ in range(workers)]
        streams = [(0, stream) for stream in range(self.most_workers)]
        for conversation in self.conversations:
            tokens, stream = streams[0]
            shares[stream % workers].append(conversation)
            tokens += sum(self.workload.at(index).output_tokens for index in conversation)
            heapq.heapreplace(streams, (tokens, stream))
        return [iter(share) for share in shares]

    def _laps(self, worker: int, workers: int) -> Iterator[list[int]]:
        for serial in itertools.count():
            if serial % self.most_workers % workers == worker:
                lap, place = divmod(serial, len(self.conversations))
                yield [index + lap * self.count for index in self.conversations[place]]


def _offsets_ns(workload: Workload, load: Load) -> NDArray[np.int64]:
    if load.rate is None:
        return np.array([round(at_s * 1e9) for at_s in _replayed_s(workload, load)], np.int64)
    count = load.requests or len(workload.requests)
    if load.duration_s:
        count = max(round(load.rate * load.duration_s), 1)
    if count / load.rate > MAX_SECONDS:
        raise LoadError(f"At a rate of {load.rate:g}, the load would last over {MAX_SECONDS:,} s.")
    gaps = np.ones(count)
    if load.arrival != "constant":
        shape = load.burstiness if load.arrival == "gamma" else 1.0
        gaps = np.random.default_rng(abs(load.seed)).gamma(shape, size=count) + 1e-12
    # Scaled to the rate asked for: by chance alone, 100 arrivals would miss it by 10%.
    gaps *= count / load.rate / gaps.sum()
    offsets_ns: NDArray[np.int64] = np.rint((np.cumsum(gaps) - gaps) * 1e9).astype(np.int64)
    return offsets_ns


def _replayed_s(workload: Workload, load: Load) -> list[float]:
    if not workload.can_replay(load.duration_s):
        raise LoadError(
            f"The workload {workload.name!r} has no timestamps to replay. "
            "Give a concurrency or a rate."
        )
    arrivals_s = (workload.at(index).arrival_s or 0.0 for index in itertools.count())
    if (duration_s := load.duration_s) is None:
        return list(itertools.islice(arrivals_s, load.requests or len(workload.requests)))
    if len(workload.requests) * duration_s / (workload.duration_s or 1.0) > MAX_REQUESTS:
        raise LoadError(f"A replay of {duration_s:g} s would pass {MAX_REQUESTS:,} requests.")
    return list(itertools.takewhile(lambda arrival_s: arrival_s < duration_s, arrivals_s))
