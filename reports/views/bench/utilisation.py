"""Builds the tables of latency, sessions, and the use of the device and the KV cache."""

from collections.abc import Sequence

from reports.document import Block, Details, Note, Notes
from reports.numbers import listed
from reports.views.bench import columns
from reports.views.bench.grid import Grid
from reports.views.bench.tables import point_table, with_figures

LATENCY = (
    columns.TTFT_P50,
    columns.TTFT_P99,
    columns.TPOT_P50,
    columns.TPOT_P99,
    columns.ITL_P99,
    columns.E2E_P50,
    columns.CHUNK,
)
TAILS = [
    columns.column(f"{metric.upper()} {statistic}", f"{metric}_ms.{statistic}")
    for metric in ("ttft", "tpot", "itl", "e2e")
    for statistic in ("mean", "p90", "max")
]
SESSIONS = (
    columns.SESSIONS,
    columns.SESSION_P50,
    columns.SESSION_MAX,
    columns.FIRST_TTFT,
    columns.LATER_TTFT,
    columns.LATER_TTFT_P90,
    columns.SESSION_HITS,
    columns.IDEAL_HITS,
)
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
    columns.REQUESTS,
    columns.INPUT,
    columns.STEADY,
)


def requests(grid: Grid) -> list[Block]:
    return _folded("Requests, duration and the steady window", point_table(grid, REQUESTS))


def speculation(grid: Grid) -> list[Block]:
    return [*point_table(grid, (columns.ACCEPTED, columns.STEP))]


def latency(grid: Grid) -> list[Block]:
    tails = point_table(grid, [*TAILS, columns.STALL], "Times in ms.")
    # A reply that is not streamed has only an end, so its tail is shown there.
    streamed = all(point.samples(columns.TTFT_P50.figure) for point in grid.points if point.usable)
    shown = LATENCY if streamed else (*LATENCY[:-1], columns.E2E_P99, columns.CHUNK)
    return [*point_table(grid, shown, "Times in ms."), *_folded("Means, p90 and maxima", tails)]


def sessions(grid: Grid) -> list[Block]:
    return [*point_table(grid, SESSIONS, "Times in ms.")]


def utilisation(grid: Grid) -> list[Block]:
    """Build the device's tables. Fold the KV cache's table unless it shows something notable."""
    device, engine = point_table(grid, DEVICE), point_table(grid, ENGINE)
    more: list[Block] = [*point_table(grid, MORE_OF_DEVICE), *_unavailable(grid)]
    if not device:
        return [*engine, *more]
    waste = max(point.mean(columns.KV_WASTED.figure) or 0 for point in grid.points)
    if waste > NOTABLE_WASTE or with_figures(grid.points, EVENTS):
        return [*device, *engine, *_folded("More about the device", more)]
    return [*device, *_folded("More about the device and the KV cache", [*engine, *more])]


def _unavailable(grid: Grid) -> list[Notes]:
    missing: dict[str, dict[str, None]] = {}
    for point in grid.points:
        for cell in point.shown:
            for what, why in cell.telemetry.unavailable.items() if cell.telemetry else ():
                missing.setdefault(why, {})[what] = None
    notes = [Note(f"Not measured: {listed(list(what))}.", why) for why, what in missing.items()]
    return [Notes(notes)] if notes else []


def _folded(summary: str, blocks: Sequence[Block]) -> list[Block]:
    return [Details(summary, blocks)] if blocks else []
