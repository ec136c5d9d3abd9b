"""Builds the tables of latency, sessions, and the use of the device and the KV cache."""

from dataclasses import replace

from harness.metrics import catalog
from reports.document import Block, Note, folded, note_list
from reports.grouping import collected
from reports.numbers import listed
from reports.views.bench import columns, tenants, throughput
from reports.views.bench.grid import Grid
from reports.views.bench.tables import point_table, with_figures

LATENCY = ("ttft.p50", "ttft.p99", "tpot.p50", "tpot.p99", "itl.p99", "e2e.p50")
SESSION_TIMES = ("time.p50", "time.max", "first_ttft.p50", "later_ttft.p50", "later_ttft.p90")
SESSIONS = (
    columns.SESSIONS,
    *(columns.metric(f"sessions.{name}") for name in SESSION_TIMES),
    columns.SESSION_HITS,
    columns.IDEAL_HITS,
)
SPECULATION = (columns.metric("acceptance_rate"), columns.metric("tokens_per_step"))
DEVICE = (
    columns.BATCH,
    columns.QUEUE,
    columns.CORES,
    columns.MEMORY,
    columns.GPU_BUSY,
    columns.SM_ACTIVE,
    columns.DRAM_ACTIVE,
    columns.POWER,
)
MORE_OF_DEVICE = (
    columns.TENSOR_ACTIVE,
    columns.BANDWIDTH_USE,
    columns.FLOP_USE,
    columns.GPU_MEMORY,
    columns.CLOCK,
    columns.ENERGY,
)
EVENTS = (columns.BLOCKS_SAVED, columns.CACHE_HITS, columns.PREEMPTIONS, columns.EXPERTS)
ENGINE = (columns.KV_POOL, columns.KV_WASTED, *EVENTS)
NOTABLE_WASTE = 0.25
REQUESTS = (
    columns.SUCCEEDED,
    columns.FAILED,
    columns.CANCELLED,
    columns.DURATION,
    columns.IN_FLIGHT,
    columns.metric("requests_per_s"),
    columns.INPUT,
    columns.metric("steady_output_tokens_per_s"),
)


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
    placed = {each.name for each in (*main, *SESSIONS, *SPECULATION, *REQUESTS, *tenants.FAIRNESS)}
    covered = {metric.median.name for metric in catalog.CATALOG if metric.name in placed}
    others = [
        columns.of_metric(each) for each in catalog.CATALOG if each.median.name not in covered
    ]
    return [*point_table(grid, [replace(each, heading=each.heading_with_unit) for each in others])]


def utilisation(grid: Grid) -> list[Block]:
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
