"""Works out whether a run had enough repeats, and how many it needs."""

import math

from harness.metrics import statistics
from harness.results.metrics import Estimate
from reports.views.bench import columns
from reports.views.bench.grid import Grid

WIDE = 0.25  # An interval wider than this share of its figure says little.
NARROW = 0.1  # The width that the recommended repeats aim for.
USUAL_REPEATS = 3
MOST_REPEATS = 30  # Beyond this, a quieter machine or longer cells cost less.


def repeats_for(estimate: Estimate, repeats: int) -> int:
    """Return the repeats that would narrow a mean's interval to NARROW, at the same variance."""
    reach = (estimate.high or estimate.value) / estimate.value - 1
    return statistics.samples_for(reach / NARROW, repeats, MOST_REPEATS)


def repeats_for_ratio(ratio: Estimate, repeats: int) -> int:
    reach = math.log((ratio.high or ratio.value) / ratio.value)
    return statistics.samples_for(reach / math.log1p(NARROW), repeats, MOST_REPEATS)


def advice(repeats: int) -> str:
    return f"Run with --repeats {repeats}{' or more' if repeats >= MOST_REPEATS else ''}."


def repeats_wanted(grid: Grid) -> int | None:
    """Return the number of repeats to recommend, or None if the run had enough."""
    if all(len(point.usable) < 2 for point in grid.points):
        return USUAL_REPEATS
    wanted = [
        repeats_for(estimate, len(point.usable))
        for workload in grid.workloads
        for figure in [columns.ranking(grid.on(workload)).figure]
        for point in grid.on(workload)
        if point.usable and (estimate := point.estimate(figure))
        if estimate.high and estimate.high > (1 + WIDE) * estimate.value
    ]
    return max(wanted, default=None)
