"""Says in one sentence why the slowest engine is slower than the fastest."""

from collections.abc import Collection, Sequence

from harness.metrics.standing import Standing
from harness.results.profile import Profile
from harness.verdict.breakdown import Observed, scheduling_cause, why_slower
from reports.grouping import grouped
from reports.views.bench import columns
from reports.views.bench.grid import Grid, Point, token_rate

NOTABLY_SLOWER = 1.15  # Where the repeats decide nothing, a smaller difference is not explained.


def sentences(
    grid: Grid, profiles: Sequence[Profile] = (), unranked: Collection[str] = ()
) -> list[str]:
    """Explain the first workload's heaviest load that several engines ran."""
    usable = [point for point in grid.points if point.usable and point.engine not in unranked]
    loads = grouped(usable, lambda point: (point.workload, point.level)).values()
    shared = [rivals for rivals in loads if len(rivals) > 1]
    of_first = [rivals for rivals in shared if rivals[0].workload == shared[0][0].workload]
    sentence = _sentence(grid, of_first[-1], profiles) if of_first else None
    return [sentence] if sentence else []


def _sentence(grid: Grid, rivals: Sequence[Point], profiles: Sequence[Profile]) -> str | None:
    # At a set rate all engines have the same throughput, so latency tells them apart.
    closed = rivals[0].level.unit == "stream"
    figure = token_rate if closed else columns.E2E_P50.figure
    ordered = sorted((p for p in rivals if p.mean(figure)), key=lambda p: p.mean(figure) or 0)
    if len(ordered) < 2:
        return None
    ratio, standing = grid.contest(ordered[-1], ordered[0], figure)
    fast, slow = (ordered[-1], ordered[0]) if closed else (ordered[0], ordered[-1])
    sides = [Observed.of(point.usable, profiles) for point in (fast, slow)]
    if standing is Standing.LEAD:
        verb = "is"
    elif ratio and ratio.value >= NOTABLY_SLOWER and scheduling_cause(*sides):
        verb = "was"  # Noise would not change how it schedules its requests.
    else:
        return None
    reason = why_slower(*sides)
    where = grid.place([slow])
    return reason and f"{slow.engine} {verb} slower than {fast.engine} {where}{reason}"
