"""The columns that a table can show for a cell.

Metrics take their heading, format and reader from the catalog. Other figures, such as a reading of
the device, are defined here if several tables show them or they need a reader of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from harness.metrics import catalog
from harness.metrics.catalog import Metric, find_metric
from harness.metrics.standing import Figure
from harness.results.run import Cell
from harness.results.telemetry import GpuUse
from reports.numbers import number, percent, size, whole
from reports.views.bench.grid import Point, token_rate

Writer = Callable[[float | None], str]


def tenths(value: float | None) -> str:
    return number(value) if value is None or value >= 100 else f"{value:.1f}"


def _two_decimals(value: float | None) -> str:
    return number(value) if value is None else f"{value:,.2f}"


WRITERS: dict[catalog.Format, Writer] = {
    "number": number,
    "two decimals": _two_decimals,
    "percent": percent,
}


@dataclass(frozen=True)
class Column:
    heading: str
    figure: Figure
    write: Writer = number
    meaning: str = ""  # A sentence for the caption, where the heading is not enough.
    name: str = ""  # The figure's path in results.json, by which findings mark it.
    hide_zeros: bool = False  # Whether to omit the column if it holds only zeros.
    unit: str = ""  # The unit, if the heading does not give it.

    @property
    def heading_with_unit(self) -> str:
        return f"{self.heading} {self.unit}".strip()


def of_metric(metric: Metric) -> Column:
    unit = "" if metric.unit in metric.heading else metric.unit
    write = WRITERS[metric.format]
    return Column(metric.heading, metric.read, write, metric.meaning, metric.name, unit=unit)


def metric(spelling: str) -> Column:
    return of_metric(find_metric(spelling))


def column(
    heading: str, path: str, write: Writer = number, meaning: str = "", hide_zeros: bool = False
) -> Column:
    """Make a column of the figure at a dotted path in a cell."""
    return Column(
        heading, lambda cell: catalog.read_path(cell, path), write, meaning, path, hide_zeros
    )


def counter_ratio(above: str, below: str, remainder: bool = False) -> Figure:
    """Make a reader of the ratio of two engine counters, or with `remainder`, of 1 minus it."""

    def read(cell: Cell) -> float | None:
        counters = cell.telemetry.server.counters if cell.telemetry else {}
        if above not in counters or not counters.get(below):
            return None
        ratio = counters[above] / counters[below]
        return 1 - ratio if remainder else ratio

    return read


def cpu_cores(cell: Cell) -> float | None:
    processes = cell.telemetry.processes if cell.telemetry else ()
    return sum(process.cpu_cores for process in processes) if processes else None


def resident_bytes(cell: Cell) -> float | None:
    """Return the engine's resident memory, or None on a GPU, where it omits weights and cache."""
    if cell.telemetry is None or cell.telemetry.gpu != GpuUse():
        return None
    return sum(process.memory_bytes for process in cell.telemetry.processes) or None


def session_cache_hits(cell: Cell) -> float | None:
    """Return the cache hit share from the server's usage, or else from its counters."""
    if cell.sessions is None:
        return None
    share = cell.sessions.cache_hit_share
    return CACHE_HITS.figure(cell) if share is None else share


def per_user_rate(cell: Cell) -> float | None:
    return 1000 / cell.tpot_ms.mean if cell.tpot_ms.mean else None


OUTPUT = metric(catalog.THROUGHPUT)
GOODPUT = metric(catalog.GOODPUT)
INPUT = metric("input_tokens_per_s")
TOTAL = metric("total_tokens_per_s")
TTFT_P50 = metric("ttft.p50")
TPOT_P50 = metric("tpot.p50")
ITL_P99 = metric("itl.p99")
E2E_P50 = metric("e2e.p50")
STALL = metric("stall.max")

CEILING = column(
    "% of ceiling",
    "ceiling.share",
    percent,
    "Ceiling: the device's top speed, estimated from its memory bandwidth and FLOP/s.",
)
COST = column("cost per 1M tokens", "cost_per_million_tokens")
CHUNK = column("tokens per chunk", "tokens_per_chunk", _two_decimals)

SESSION_HITS = Column("cache hits", session_cache_hits, percent)

BATCH = column("batch", "telemetry.server.batch", tenths, "Batch: mean requests running at once.")
CORES = Column("CPU cores", cpu_cores, tenths)
MEMORY = Column("memory", resident_bytes, size, "Memory: the engine's peak resident memory.")
GPU_BUSY = column(
    "GPU busy",
    "telemetry.gpu.utilisation",
    percent,
    "GPU busy: the share of time in which any kernel ran.",
)
SM_ACTIVE = column("SM active", "telemetry.gpu.sm_activity", percent)
DRAM_ACTIVE = column("DRAM active", "telemetry.gpu.dram_activity", percent)
GPU_MEMORY = column(
    "GPU memory",
    "telemetry.gpu.memory_bytes",
    size,
    "GPU memory is the total for all engines that were loaded.",
)

KV_WASTED = Column(
    "KV wasted",
    counter_ratio("kv_tokens_sum", "kv_mapped_sum", remainder=True),
    percent,
    "KV wasted: the share of reserved slots that hold no token.",
)
BLOCKS_SAVED = Column(
    "blocks saved",
    counter_ratio("kv_reserved_sum", "kv_mapped_sum", remainder=True),
    percent,
    "Blocks saved: the share of KV blocks saved by sharing them between sequences.",
    hide_zeros=True,
)
EXPERTS = Column(
    "experts touched",
    counter_ratio("experts_touched_sum", "moe_layers_sum"),
    tenths,
    "Experts touched: the number of different experts used per layer and step.",
)
PREEMPTIONS = column("preemptions", "telemetry.server.preemptions", whole, hide_zeros=True)
CACHE_HITS = column("cache hits", "telemetry.server.cache_hit_share", percent, hide_zeros=True)


def headline(points: Sequence[Point]) -> Column:
    """Return the throughput column: input tokens for embeddings, and otherwise output tokens."""
    return INPUT if any(point.embeds for point in points) else OUTPUT


def ranking(points: Sequence[Point]) -> Column:
    """Return the column to rank by: goodput if any request met an SLO, or else throughput."""
    met = any(point.mean(GOODPUT.figure) for point in points if point.usable)
    return GOODPUT if met else headline(points)


def any_measured(points: Sequence[Point]) -> bool:
    return any(point.mean(token_rate) or point.mean(TTFT_P50.figure) for point in points)
