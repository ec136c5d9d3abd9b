"""Shows figures per tenant and per class of request, since a good p99 can hide starvation."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from harness.metrics.catalog import THROUGHPUT, find_metric
from harness.results.metrics import Group
from harness.results.run import Cell
from reports.document import Block, Entry, Table, folded
from reports.grouping import collected
from reports.numbers import number
from reports.views.bench import columns
from reports.views.bench.grid import Grid, Point
from reports.views.bench.tables import marked, point_table, row_names

GroupsOf = Callable[[Cell], Sequence[Group]]

MOST_GROUPS = 6
METRICS = [
    find_metric(name) for name in (THROUGHPUT, "ttft.p50", "ttft.max", "tpot.p50", "e2e.p50")
]
FAIRNESS = (columns.metric("fairness"), columns.WORST_WAIT, columns.STALL)


def blocks(grid: Grid) -> list[Block]:
    tenants = table(grid, "tenant", lambda cell: cell.tenants)
    classes = table(grid, "class", lambda cell: cell.classes)
    if not tenants:
        return [*classes]
    fairness = point_table(grid, FAIRNESS, "Times in ms.")
    return [*tenants, *fairness, *folded("By class of request", classes)]


def mean_of(groups: Sequence[Group], figure: Callable[[Group], float | None]) -> float | None:
    samples = [value for group in groups if (value := figure(group)) is not None]
    return fmean(samples) if samples else None


def repeats_by_name(point: Point, groups_of: GroupsOf) -> dict[str, list[Group]]:
    return collected((group.name, group) for cell in point.shown for group in groups_of(cell))


def table(grid: Grid, noun: str, groups_of: GroupsOf) -> list[Table]:
    points = [point for point in grid.points if len(repeats_by_name(point, groups_of)) > 1]
    if not points:
        return []
    headings, names = row_names(grid, points)
    every = [group for point in points for cell in point.shown for group in groups_of(cell)]
    known = {each.heading: each.read for each in METRICS if mean_of(every, each.read) is not None}
    rows: list[list[Entry]] = []
    caption = "Times in ms."
    for name, point in zip(names, points, strict=True):
        groups = repeats_by_name(point, groups_of)
        shown = sorted(groups)
        if len(shown) > MOST_GROUPS:
            longest_wait = find_metric("ttft.max").read
            shown.sort(key=lambda key: mean_of(groups[key], longest_wait) or math.inf)
            shown = shown[: -MOST_GROUPS - 1 : -1]
            caption = (
                f"Times in ms. Only the {MOST_GROUPS} that waited longest are shown. "
                "results.json has them all."
            )
        name[-1] = marked(str(name[-1]), point)
        for key in shown:
            figures = [number(mean_of(groups[key], figure)) for figure in known.values()]
            rows.append([*(name if key == shown[0] else [""] * len(name)), key, *figures])
    return [Table([*headings, noun, *known], rows, keys=len(headings) + 1, caption=caption)]
