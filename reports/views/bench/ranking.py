"""Builds the summary's table: the engines in order, with their fidelity, memory and latency."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from harness.results.run import Results
from reports.document import Entry, Table, Text, Tone, words_of
from reports.grouping import grouped
from reports.numbers import MISSING, size
from reports.views.bench import answer, columns, fidelity
from reports.views.bench.grid import Grid, Point
from reports.views.bench.tables import (
    estimate_entry,
    figure_entry,
    ratio_between,
    row_names,
    with_figures,
)

Entries = dict[str, Callable[[Point], Entry]]  # By heading.

MOST_IN_ORDER = 3
LATENCIES = (columns.TTFT_P50, columns.TPOT_P50)
SAME_TOKEN = "same token"
SPARE = frozenset(
    [SAME_TOKEN, "memory", *(each.heading_with_unit for each in (*LATENCIES, columns.E2E_P50))]
)


def tables(results: Results, grid: Grid, unranked: Collection[str] = ()) -> list[Table]:
    """Build the table for every load, then ever shorter ones, each with every workload."""
    if not columns.any_measured(grid.points):
        return []
    sweeps = [_loads(grid, workload, unranked) for workload in grid.workloads]
    quoted = [_quoted_load(sweep) for sweep in sweeps]
    ends = [
        [load for load in sweep if load is sweep[0] or load is main]
        for sweep, main in zip(sweeps, quoted, strict=True)
    ]
    # A screen cuts the last table's rows from the end, which must not cost a whole workload.
    tops = [[load[:count] for load in quoted] for count in (2, 1) if quoted[1:]]
    found: list[Table] = []
    for loads in (list(chain(*sweeps)), list(chain(*ends)), quoted, *tops):
        if not found or sum(map(len, loads)) < len(found[-1].rows):
            found.append(_table(results, grid, loads, unranked))
    return found


def fewest_rows(grid: Grid) -> int:
    """Return the rows that a summary keeps: one per workload, unless there are very many."""
    return min(len(grid.workloads), answer.MOST_SENTENCES)


def _best_first(grid: Grid) -> bool:
    """Tell whether to sort rows by speed. Only a comparison of a few runs keeps its order."""
    return grid.noun == "engine" or len(grid.engines) > MOST_IN_ORDER


def _loads(grid: Grid, workload: str, unranked: Collection[str]) -> list[tuple[Point, ...]]:
    figure = columns.ranking(grid.on(workload)).figure

    def rank(point: Point) -> tuple[bool, float]:
        return not point.usable or point.engine in unranked, -(point.mean(figure) or 0)

    loads = grouped(grid.on(workload), lambda point: point.level).values()
    return [tuple(sorted(load, key=rank) if _best_first(grid) else load) for load in loads]


def _quoted_load(sweep: Sequence[tuple[Point, ...]]) -> tuple[Point, ...]:
    """Pick the load with the most goodput, or else the heaviest that several engines ran."""
    points = [point for load in sweep for point in load]
    by_goodput = columns.ranking(points) is columns.GOODPUT

    def weight(load: tuple[Point, ...]) -> tuple[float, bool, bool]:
        usable = [point for point in load if point.usable]
        goodput = max((point.mean(columns.GOODPUT.figure) or 0 for point in usable), default=0)
        return goodput if by_goodput else 0, len(usable) > 1, load[0].level.unit == "stream"

    return max(reversed(sweep), key=weight)


def _table(
    results: Results, grid: Grid, loads: Sequence[Sequence[Point]], unranked: Collection[str]
) -> Table:
    points = [point for load in loads for point in load]
    streamed = with_figures(points, LATENCIES)
    entries: Entries = {
        **_speeds(grid, loads, unranked),
        **_fidelity(results),
        **_memory(results, grid),
        **{
            each.heading_with_unit: partial(figure_entry, column=each)
            for each in streamed or [columns.E2E_P50]
        },
    }
    filled = {name: [entry(point) for point in points] for name, entry in entries.items()}
    filled = {
        name: found for name, found in filled.items() if set(map(words_of, found)) - {MISSING, ""}
    }
    keys, names = row_names(replace(grid, points=tuple(points)), points)
    rows = [[*name, *figures] for name, *figures in zip(names, *filled.values(), strict=True)]
    shared = columns.GPU_MEMORY.heading in filled and len(grid.engines) > 1
    caption = columns.GPU_MEMORY.meaning if shared else ""
    return Table([*keys, *filled], rows, keys=len(keys), caption=caption)


def _speeds(grid: Grid, loads: Sequence[Sequence[Point]], unranked: Collection[str]) -> Entries:
    ranking = {name: columns.ranking(grid.on(name)) for name in grid.workloads}
    firsts = {(load[0].workload, load[0].level): load[0] for load in loads}

    def ratio(point: Point) -> Entry:
        first = firsts[point.workload, point.level]
        if point.engine in unranked:
            return Text("not ranked", Tone.BAD)
        if point is first or not (_best_first(grid) or first.engine == grid.engines[0]):
            return ""
        return ratio_between(grid, point, first, ranking[point.workload].figure)

    def speed(point: Point, column: columns.Column) -> Entry:
        own = (ranking[point.workload], columns.headline(grid.on(point.workload)))
        return estimate_entry(point, column) if column in own else MISSING

    first = "best" if _best_first(grid) else grid.engines[0]
    ranked = {column.heading: partial(speed, column=column) for column in ranking.values()}
    others = {
        column.heading: partial(speed, column=column) for column in (columns.OUTPUT, columns.INPUT)
    }
    return {**ranked, f"÷ {first}": ratio, **others}


def _fidelity(results: Results) -> Entries:
    kls = {each.engine: fidelity.nats(each.kl.value) for each in results.fidelity if each.kl}
    same = {each.engine: fidelity.share(each.top1_share.value) for each in results.fidelity}
    if not fidelity.comes_first(results):
        return {}
    return {
        f"KL from {results.fidelity[0].reference}": lambda point: kls.get(point.engine, MISSING),
        SAME_TOKEN: lambda point: same.get(point.engine, MISSING),
    }


def _memory(results: Results, grid: Grid) -> Entries:
    """Choose the memory column. GPU memory covers all loaded engines, so prefer their weights."""
    if with_figures(grid.points, [columns.MEMORY]):
        return {"memory": partial(figure_entry, column=columns.MEMORY)}
    weights = {each.label: each.weight_bytes for each in results.environment.engines}
    if len(grid.engines) > 1 and any(weights.values()):
        return {"weight memory": lambda point: size(weights.get(point.engine))}
    return {columns.GPU_MEMORY.heading: partial(figure_entry, column=columns.GPU_MEMORY)}
