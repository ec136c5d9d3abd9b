"""Works out what a Prometheus histogram shows for sure, and estimates the rest."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from harness.results.metrics import Distribution


class Bin(NamedTuple):
    low: float
    high: float
    samples: float


class Histogram(NamedTuple):
    buckets: tuple[Bin, ...] = ()  # Each holds what is over `low`, up to and including `high`.
    total: float = 0.0

    @classmethod
    def of(cls, series: Mapping[str, float], name: str, scale: float = 1.0) -> "Histogram":
        """Read the histogram of this name. `scale` changes its unit."""
        prefix, up_to = f"{name}_bucket{{", {}
        for key, count in series.items():
            if key.startswith(prefix):
                with suppress(ValueError):
                    if (bound := float(key[len(prefix) : -1]) * scale) >= 0:
                        up_to[round(bound, 9)] = count
        buckets, low, below = [], 0.0, 0.0
        for high, count in sorted(up_to.items()):
            if count > below:
                buckets.append(Bin(low, high, count - below))
            low, below = high, max(count, below)
        return cls(tuple(buckets), series.get(f"{name}_sum", 0.0) * scale)

    @property
    def samples(self) -> float:
        return sum(bucket.samples for bucket in self.buckets)

    @property
    def mean(self) -> float | None:
        return self.total / self.samples if self.buckets else None

    def over(self, limit: float) -> tuple[float, float]:
        """Return the fewest and the most samples that can be over a limit."""
        limit = round(limit, 9)
        fewest = sum(bucket.samples for bucket in self.buckets if bucket.low >= limit)
        most = sum(bucket.samples for bucket in self.buckets if bucket.high > limit)
        return fewest, most

    def fitted(self, step: float = 0.0, top: float = math.inf) -> list[Bin]:
        """Narrow every bucket towards the same end, so that even draws have the exact mean.

        Values are at least `step` above a bucket's lower edge, and none is over `top`.
        """
        bins = []
        for low, high, samples in self.buckets:
            low = min(low + step, high)
            if high == math.inf:  # It ends at twice its start, or where the sum needs it to.
                others = sum(each.high * each.samples for each in self.buckets if each.high < high)
                high = max(2 * low, 2 * (self.total - others) / samples - low)
            bins.append(Bin(low, max(min(high, top), low), samples))
        least = sum(each.low * each.samples for each in bins)
        room = sum((each.high - each.low) * each.samples for each in bins)
        place = min(max((self.total - least) / room, 0.0), 1.0) if room else 0.5
        start, end = max(2 * place - 1, 0.0), min(2 * place, 1.0)
        return [
            Bin(low + start * (high - low), low + end * (high - low), n) for low, high, n in bins
        ]

    def distribution(self, step: float = 0.0) -> Distribution:
        bins = self.fitted(step)

        def percentile(share: float) -> float | None:
            left = share * self.samples
            for low, high, samples in bins:
                if left <= samples:
                    return low + (high - low) * left / samples
                left -= samples
            return None

        return Distribution(
            count=round(self.samples),
            mean=self.mean,
            p50=percentile(0.5),
            p90=percentile(0.9),
            p99=percentile(0.99),
        )
