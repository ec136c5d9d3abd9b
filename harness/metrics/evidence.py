"""Works out what a count of slow requests proves about the share that are slow."""

import itertools
import math

import numpy as np
from msgspec import Struct

from harness.metrics.timing import Mask
from harness.results.metrics import CONFIDENCE, Excess

RISK = 1 - CONFIDENCE
BLOCKS = 20


class Tally(Struct, frozen=True):
    """How many samples were over a limit. Samples that were over together count as one."""

    over: float = 0.0
    count: float = 0.0

    @classmethod
    def of(cls, excess: Excess, count: int) -> "Tally":
        return cls(min(excess.over, count) / excess.clustering, count / excess.clustering)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.over + other.over, self.count + other.count)

    def __mul__(self, factor: float) -> "Tally":
        return Tally(self.over * factor, self.count * factor)

    @property
    def share(self) -> float:
        return self.over / self.count if self.count else 0.0

    def is_surely_under(self, share: float) -> bool:
        """Return whether the exact binomial bound puts the true share under this one."""
        return _chance_of_at_most(round(self.over), math.floor(self.count), share) <= RISK

    def is_surely_over(self, share: float, risk: float = RISK) -> bool:
        return 1 - _chance_of_at_most(round(self.over) - 1, math.ceil(self.count), share) <= risk


def excess_of(is_over: Mask) -> Excess:
    """Count the samples over a limit, and measure how they bunch. They must be in order of time.

    One stall makes hundreds of requests slow, and is still one event. So the clustering is the
    variance of the count over blocks of time, divided by that of independent samples.
    """
    over = int(is_over.sum())
    if not 0 < over < len(is_over) or len(is_over) < BLOCKS:
        return Excess(over=over)
    blocks = np.array_split(is_over, BLOCKS)
    share = over / len(is_over)
    squares = sum((block.sum() - share * len(block)) ** 2 / len(block) for block in blocks)
    clustering = float(squares) / (share * (1 - share)) / (BLOCKS - 1)
    return Excess(over=over, clustering=min(max(clustering, 1.0), over))


def samples_needed(share: float) -> int:
    """Return how many samples, with none over, show that under this share are: 299 for 1%."""
    return math.ceil(math.log(RISK) / math.log1p(-share))


def _chance_of_at_most(over: int, count: int, share: float) -> float:
    if over >= count or over < 0:
        return float(over >= count)
    log_odds = math.log(share) - math.log1p(-share)
    steps = (math.log((count - k) / (k + 1)) + log_odds for k in range(over))
    logs = itertools.accumulate(steps, initial=count * math.log1p(-share))
    return min(sum(map(math.exp, logs)), 1.0)
