"""Whether a run's repeats were enough, and how many would be."""

import math

from harness.metrics import statistics
from harness.results.metrics import Estimate
from reports.views.bench import columns
from reports.views.bench.grid import Grid

WIDE = 0.25  # Of a figure: an interval that reaches further says little.
NARROW = 0.1  # What more repeats should bring it down to.
USUAL_REPEATS = 3
MOST_REPEATS = 30  # Past this, a quieter machine or longer cells are the cheaper cure.


def repeats_for(estimate: Estimate, repeats: int) -> int:
    """To bring a mean within NARROW, if further repeats vary as these did."""
    reach = (estimate.high or estimate.value) / estimate.value - 1
    return statistics.samples_for(reach / NARROW, repeats, MOST_REPEATS)


def repeats_for_ratio(ratio: Estimate, repeats: int) -> int:
    reach = math.log((ratio.high or ratio.value) / ratio.value)
    return statistics.samples_for(reach / math.log1p(NARROW), repeats, MOST_REPEATS)


def in_words(repeats: int) -> str:
    return f"{repeats} repeats or more" if repeats >= MOST_REPEATS else f"about {repeats} repeats"


def repeats_wanted(grid: Grid) -> int | None:
    """None if those that ran are enough."""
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
