"""Exact tests on counts. Each gives the chance of evidence this strong if nothing is wrong."""

import math
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np

from harness.results.verification import Count

POWER = 0.95
STEPS = 100_000


def at_least(count: int, trials: int, chance: float) -> float:
    """Return the chance of `count` or more events in these independent trials."""
    log_yes, log_no = math.log(chance), math.log1p(-chance)
    fewer = (_log_ways(trials, k) + k * log_yes + (trials - k) * log_no for k in range(count))
    return max(1 - sum(map(math.exp, fewer)), 0.0) if count <= trials else 0.0


def as_few_right(strata: Iterable[tuple[Count, Count]]) -> float:
    """Return the chance that the first of two like groups has so few right, over all strata.

    This is Fisher's exact test, with each stratum's misses shared out among its own replies.
    """
    chances, seen = np.ones(1), 0
    for ours, theirs in strata:
        total = ours.total + theirs.total
        misses = total - ours.right - theirs.right
        ways = (
            _log_ways(ours.total, k) + _log_ways(theirs.total, misses - k)
            for k in range(min(misses, ours.total) + 1)
        )
        chances = np.convolve(chances, np.exp(np.fromiter(ways, float) - _log_ways(total, misses)))
        seen += ours.total - ours.right
    return float(chances[seen:].sum())


def rarest(events: int, trials: int) -> float | None:
    """Return the lowest rate that gives this many events in these trials, 95% of the time."""
    rates = range(1, STEPS)
    step = bisect_left(rates, POWER, key=lambda each: at_least(events, trials, each / STEPS))
    return rates[step] / STEPS if step < len(rates) else None


def _log_ways(total: int, chosen: int) -> float:
    if chosen > total:
        return -math.inf
    return math.lgamma(total + 1) - math.lgamma(chosen + 1) - math.lgamma(total - chosen + 1)
