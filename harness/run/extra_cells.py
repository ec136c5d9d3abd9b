"""Picks what `bench` measures beyond its plan: retakes of stalled cells, and undecided loads."""

from collections.abc import Collection, Sequence
from statistics import fmean

from harness.metrics.standing import Standing, contest, counted_repeats, merit, overall
from harness.results.run import Addition, Cell, Point

# Extra repeats may take the longest of these: a share of the planned cells' time, a time that
# nobody minds, and a little more than they take at the quickest load, so that a run with few
# loads gets some.
TIME_SHARE = 0.2
FREE_S = 15.0
QUICKEST_LOAD_FACTOR = 1.25

Sides = dict[str, list[Cell]]  # The cells at one load, by engine.


def needs_retake(cells: Sequence[Cell]) -> bool:
    """Tell whether one engine's cells at one load hold a stall, and have had no retake yet."""
    retaken = any(cell.added_for is Addition.STALL for cell in cells)
    return not retaken and any(cell.stalled for cell in counted_repeats(cells).values())


def undecided_loads(
    cells: Sequence[Cell], extra_repeats: int, paired: bool, unranked: Collection[str] = ()
) -> dict[Point, list[str]]:
    """Pick the undecided loads that there is time to repeat, with the engines to repeat at each.

    The choice ignores extra repeats that are already there, so a resumed run makes it again.
    """
    loads: dict[Point, Sides] = {}
    for cell in cells:
        if cell.added_for is not Addition.UNDECIDED and cell.engine not in unranked:
            loads.setdefault(cell.point, {}).setdefault(cell.engine, []).append(cell)

    def cost_s(point: Point, engines: Collection[str]) -> float:
        sides = (loads[point][engine] for engine in engines)
        return extra_repeats * sum(fmean(cell.duration_s or 0 for cell in side) for side in sides)

    planned_s = sum(cell.duration_s or 0 for cell in cells if cell.added_for is None)
    retakes_s = sum(cell.duration_s or 0 for cell in cells if cell.added_for is Addition.STALL)
    quickest_s = min(
        (cost_s(at, sides) for at, sides in loads.items() if len(sides) > 1), default=0
    )
    left_s = max(TIME_SHARE * planned_s - retakes_s, FREE_S, QUICKEST_LOAD_FACTOR * quickest_s)
    begun = {cell.point for cell in cells if cell.added_for is Addition.UNDECIDED}
    chosen = {}
    for point in reversed(loads):  # A report quotes the last load, so that one comes first.
        engines = _contenders(loads[point], paired)
        if engines and (point in begun or cost_s(point, engines) <= left_s):
            chosen[point] = engines
            left_s -= cost_s(point, engines)
    return chosen


def _contenders(sides: Sides, paired: bool) -> list[str]:
    """List the engines that may be the best at a load, or none if the load is decided."""
    counted = {engine: counted_repeats(cells).values() for engine, cells in sides.items()}
    figure = merit([cell for cells in counted.values() for cell in cells])
    means = {
        engine: fmean(values)
        for engine, cells in counted.items()
        if (values := [value for cell in cells if (value := figure(cell)) is not None])
    }
    if len(means) < 2:
        return []
    best = max(means, key=means.__getitem__)
    standings = {
        rival: contest(sides[best], sides[rival], figure, paired=paired, looks_twice=True).standing
        for rival in means
        if rival != best
    }
    if overall(standings.values()) is not Standing.UNDECIDED:
        return []
    return [engine for engine in means if standings.get(engine) is not Standing.LEAD]
