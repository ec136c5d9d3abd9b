"""Reports what limited each engine's speed."""

from collections.abc import Iterator

from harness.results.findings import Diagnosis
from harness.verdict.diagnosis import UNCLEAR, bound_by_setting, up_to_date
from reports.document import Block, Note, Notes, advising_once, folded, note_list
from reports.grouping import collected, grouped
from reports.numbers import listed
from reports.views.bench.grid import Grid, Point

MOST_NAMED = 3


def met_at(point: Point) -> tuple[Diagnosis, ...]:
    """Return the bottlenecks of a point's last usable repeat, most likely first."""
    return up_to_date(point.usable[-1]) if point.usable else ()


def setting_at(point: Point) -> Diagnosis | None:
    """Return a limit that a setting would lift, if any usable repeat of the point met one."""
    return next(filter(None, map(bound_by_setting, reversed(point.usable))), None)


def blocks(grid: Grid) -> list[Block]:
    """List each bottleneck at the heaviest load that showed it. Other loads are folded away."""
    latest = {(point.engine, limit.bound): (point, limit) for point, limit in _bottlenecks(grid)}
    shown = advising_once(_merged(grid, list(latest.values())))
    every = [_note(grid, point, limit) for point, limit in _bottlenecks(grid)]
    more = [Notes(every)] if len(every) > len(shown) else []
    return [*note_list(shown), *folded("At every load", more)]


def in_brief(grid: Grid) -> list[Note]:
    """List each engine's likeliest bottleneck, at the heaviest load of one workload."""
    main: dict[str, tuple[Point, Diagnosis]] = {}
    for point, limit in _bottlenecks(grid):
        earlier, _ = main.get(point.engine, (None, None))
        if earlier is None or (earlier is not point and earlier.workload == point.workload):
            main[point.engine] = point, limit
    known_first = sorted(main.values(), key=lambda met: met[1].bound == UNCLEAR)
    return _merged(grid, known_first, alike=True)


def _bottlenecks(grid: Grid) -> Iterator[tuple[Point, Diagnosis]]:
    """Yield each engine's bottlenecks. Yield "unclear" only if the engine showed no other."""
    by_engine = grouped(grid.points, lambda point: point.engine)
    for engine in grid.engines:
        met = [(point, limit) for point in by_engine.get(engine, ()) for limit in met_at(point)]
        yield from [each for each in met if each[1].bound != UNCLEAR] or met[-1:]


def _merged(grid: Grid, met: list[tuple[Point, Diagnosis]], alike: bool = False) -> list[Note]:
    """Merge the notes of engines with no clear bottleneck, and with `alike`, the same one."""
    groups = collected(
        ((limit.bound, "" if alike or limit.bound == UNCLEAR else point.engine), (point, limit))
        for point, limit in met
    )
    return [
        _note(grid, *first, [point.engine for point, _ in others])
        for first, *others in groups.values()
    ]


def _note(grid: Grid, point: Point, limit: Diagnosis, others: list[str] | None = None) -> Note:
    also = f" This also applies to {listed(others, MOST_NAMED)}." if others else ""
    return Note(f"{point.engine} {grid.place([point])}: {limit.message}{also}", limit.advice)
