"""Builds the sections of measured figures, from throughput to the use of the device."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from harness.metrics import catalog
from harness.metrics.catalog import THROUGHPUT, find_metric
from harness.results.metrics import Group
from harness.results.run import Cell
from reports.document import Block, Entry, Note, Table, folded, note_list, section
from reports.grouping import collected
from reports.numbers import listed, number, percent, whole
from reports.views.bench import charts, columns, throughput
from reports.views.bench.columns import column, tenths
from reports.views.bench.grid import Grid, Point
from reports.views.bench.tables import marked, point_table, row_names, with_figures

LATENCY = ("ttft.p50", "ttft.p99", "tpot.p50", "tpot.p99", "itl.p99", "e2e.p50")
SESSION_TIMES = ("time.p50", "time.max", "first_ttft.p50", "later_ttft.p50", "later_ttft.p90")
SESSIONS = (
    column("completed", "sessions.completed", whole),
    *(columns.metric(f"sessions.{name}") for name in SESSION_TIMES),
    columns.SESSION_HITS,
    column(
        "ideal hits",
        "sessions.ideal_cache_hit_share",
        percent,
        "Ideal hits: the share of prompt tokens that an unlimited cache would hold.",
    ),
)
SPECULATION = (columns.metric("acceptance_rate"), columns.metric("tokens_per_step"))
DEVICE = (
    columns.BATCH,
    column("queue", "telemetry.server.queue", tenths, hide_zeros=True),
    columns.CORES,
    columns.MEMORY,
    columns.GPU_BUSY,
    columns.SM_ACTIVE,
    columns.DRAM_ACTIVE,
    column("watts", "telemetry.gpu.power_w", whole),
)
MORE_OF_DEVICE = (
    column("tensor active", "telemetry.gpu.tensor_activity", percent),
    column("bandwidth used", "ceiling.bandwidth_utilisation", percent),
    column("FLOPs used", "ceiling.flop_utilisation", percent),
    columns.GPU_MEMORY,
    column("SM MHz", "telemetry.gpu.sm_clock_mhz", whole),
    column("J/token", "telemetry.gpu.energy_j_per_token"),
)
EVENTS = (columns.BLOCKS_SAVED, columns.CACHE_HITS, columns.PREEMPTIONS, columns.EXPERTS)
ENGINE = (
    column("KV pool in use", "telemetry.server.kv_usage", percent),
    columns.KV_WASTED,
    *EVENTS,
)
NOTABLE_WASTE = 0.25
REQUESTS = (
    column("succeeded", "requests_ok", whole),
    column("failed", "requests_failed", whole, hide_zeros=True),
    column("cancelled", "requests_cancelled", whole, hide_zeros=True),
    column("seconds", "duration_s"),
    column("in flight", "achieved_concurrency", tenths),
    columns.metric("requests_per_s"),
    columns.INPUT,
    columns.metric("steady_output_tokens_per_s"),
)

GroupsOf = Callable[[Cell], Sequence[Group]]

MOST_GROUPS = 6
GROUP_METRICS = [
    find_metric(name) for name in (THROUGHPUT, "ttft.p50", "ttft.max", "tpot.p50", "e2e.p50")
]
FAIRNESS = (columns.metric("fairness"), column("longest wait", "worst_wait_ms"), columns.STALL)


def blocks(grid: Grid) -> list[Block]:
    """Build the charts and tables of figures, which `compare` shows too."""
    if not columns.any_measured(grid.points):
        return []
    requests = point_table(grid, REQUESTS)
    counts = folded("Request counts, duration and steady throughput", requests)
    speed = [*charts.throughput(grid), *throughput.tables_by_kind(grid), *counts]
    return [
        *section("Throughput", speed),
        *section("Speculation", point_table(grid, SPECULATION)),
        *section("Latency", [*charts.latency(grid), *latency(grid)]),
        *section("Sessions", point_table(grid, SESSIONS, "Times in ms.")),
        *section("Latency per tenant and class", _per_group(grid)),
        *section("Other metrics", other_metrics(grid)),
        *section("Utilisation", [*charts.timelines(grid), *_utilisation(grid)]),
    ]


def latency(grid: Grid) -> list[Block]:
    """Build the main latencies' table, and fold away a table of every statistic of each one."""
    # A reply that is not streamed has no TTFT or TPOT, so show its E2E tail as well.
    streamed = all(point.samples(columns.TTFT_P50.figure) for point in grid.points if point.usable)
    names = LATENCY if streamed else (*LATENCY, "e2e.p99")
    main = point_table(grid, [*map(columns.metric, names), columns.CHUNK], "Times in ms.")
    latencies = (metric for metric in catalog.CATALOG if metric.is_latency)
    distributions = collected((each.median.name, columns.of_metric(each)) for each in latencies)
    tables = [
        table
        for each in distributions.values()
        for table in point_table(grid, each, "Times in ms.")
    ]
    return [*main, *folded("Every latency statistic", tables)]


def other_metrics(grid: Grid) -> list[Block]:
    """Show the catalog's metrics that no other table has, so that a new one needs no edit here."""
    main = (columns.OUTPUT, *throughput.BESIDE_SPEED, *map(columns.metric, LATENCY))
    placed = {each.name for each in (*main, *SESSIONS, *SPECULATION, *REQUESTS, *FAIRNESS)}
    covered = {metric.median.name for metric in catalog.CATALOG if metric.name in placed}
    others = [
        columns.of_metric(each) for each in catalog.CATALOG if each.median.name not in covered
    ]
    return [*point_table(grid, [replace(each, heading=each.heading_with_unit) for each in others])]


def _utilisation(grid: Grid) -> list[Block]:
    """Build the device's tables. Fold the KV cache's table unless it shows something notable."""
    device, engine = point_table(grid, DEVICE), point_table(grid, ENGINE)
    more: list[Block] = [*point_table(grid, MORE_OF_DEVICE), *_unavailable(grid)]
    if not device:
        return [*engine, *more]
    waste = max(point.mean(columns.KV_WASTED.figure) or 0 for point in grid.points)
    if waste > NOTABLE_WASTE or with_figures(grid.points, EVENTS):
        return [*device, *engine, *folded("More about the device", more)]
    return [*device, *folded("More about the device and the KV cache", [*engine, *more])]


def _unavailable(grid: Grid) -> list[Block]:
    missing: dict[str, dict[str, None]] = {}
    for point in grid.points:
        for cell in point.shown:
            for what, why in cell.telemetry.unavailable.items() if cell.telemetry else ():
                missing.setdefault(why, {})[what] = None
    notes = [Note(f"Not measured: {listed(list(what))}.", why) for why, what in missing.items()]
    return note_list(notes)


def _per_group(grid: Grid) -> list[Block]:
    """Show figures per tenant and per class of request, since a good p99 can hide starvation."""
    tenants = _group_table(grid, "tenant", lambda cell: cell.tenants)
    classes = _group_table(grid, "class", lambda cell: cell.classes)
    if not tenants:
        return [*classes]
    fairness = point_table(grid, FAIRNESS, "Times in ms.")
    return [*tenants, *fairness, *folded("By class of request", classes)]


def _mean_of(groups: Sequence[Group], figure: Callable[[Group], float | None]) -> float | None:
    samples = [value for group in groups if (value := figure(group)) is not None]
    return fmean(samples) if samples else None


def _repeats_by_name(point: Point, groups_of: GroupsOf) -> dict[str, list[Group]]:
    return collected((group.name, group) for cell in point.shown for group in groups_of(cell))


def _group_table(grid: Grid, noun: str, groups_of: GroupsOf) -> list[Table]:
    points = [point for point in grid.points if len(_repeats_by_name(point, groups_of)) > 1]
    if not points:
        return []
    headings, names = row_names(grid, points)
    every = [group for point in points for cell in point.shown for group in groups_of(cell)]
    known = {
        each.heading: each.read for each in GROUP_METRICS if _mean_of(every, each.read) is not None
    }
    rows: list[list[Entry]] = []
    caption = "Times in ms."
    for name, point in zip(names, points, strict=True):
        groups = _repeats_by_name(point, groups_of)
        shown = sorted(groups)
        if len(shown) > MOST_GROUPS:
            longest_wait = find_metric("ttft.max").read
            shown.sort(key=lambda key: _mean_of(groups[key], longest_wait) or math.inf)
            shown = shown[: -MOST_GROUPS - 1 : -1]
            caption = (
                f"Times in ms. Only the {MOST_GROUPS} that waited longest are shown. "
                "results.json has them all."
            )
        name[-1] = marked(str(name[-1]), point)
        for key in shown:
            figures = [number(_mean_of(groups[key], figure)) for figure in known.values()]
            rows.append([*(name if key == shown[0] else [""] * len(name)), key, *figures])
    return [Table([*headings, noun, *known], rows, keys=len(headings) + 1, caption=caption)]
