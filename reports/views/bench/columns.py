"""Every figure that a table can show for a cell: its heading, its source and its spelling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from harness.results.run import Cell
from harness.results.telemetry import GpuUse
from reports.numbers import number, percent, size, whole
from reports.views.bench.grid import Figure, Point, token_rate


@dataclass(frozen=True)
class Column:
    heading: str
    figure: Figure
    write: Callable[[float | None], str] = number
    name: str = ""  # What a finding calls this figure.
    hide_zeros: bool = False  # A column of nothing but zeros is left out.


def field(path: str) -> Figure:
    """Reads a dotted path, which may pass through something that was not measured."""
    steps = [attrgetter(step) for step in path.split(".")]

    def read(cell: Cell) -> float | None:
        found: Any = cell
        for step in steps:
            if (found := step(found)) is None:
                return None
        return float(found)

    return read


def column(
    heading: str,
    path: str,
    write: Callable[[float | None], str] = number,
    hide_zeros: bool = False,
) -> Column:
    return Column(heading, field(path), write, path, hide_zeros)


def counter_ratio(above: str, below: str) -> Figure:
    """Two of the reference engine's counters are sums over steps, so their ratio is a mean."""

    def read(cell: Cell) -> float | None:
        counters = cell.telemetry.server.counters if cell.telemetry else {}
        if above not in counters or not counters.get(below):
            return None
        return counters[above] / counters[below]

    return read


def rest_of(share: Figure) -> Figure:
    return lambda cell: None if (found := share(cell)) is None else 1 - found


def cpu_cores(cell: Cell) -> float | None:
    processes = cell.telemetry.processes if cell.telemetry else ()
    return sum(process.cpu_cores for process in processes) if processes else None


def resident_bytes(cell: Cell) -> float | None:
    """Only on a CPU: otherwise the weights and the cache are not among them."""
    if cell.telemetry is None or cell.telemetry.gpu != GpuUse():
        return None
    return sum(process.memory_bytes for process in cell.telemetry.processes) or None


def session_cache_hits(cell: Cell) -> float | None:
    """By the server's usage, or else by its counters."""
    if cell.sessions is None:
        return None
    share = cell.sessions.cache_hit_share
    return CACHE_HITS.figure(cell) if share is None else share


def per_user_rate(cell: Cell) -> float | None:
    return 1000 / cell.tpot_ms.mean if cell.tpot_ms.mean else None


def _tenths(value: float | None) -> str:
    return number(value) if value is None or value >= 100 else f"{value:.1f}"


def _hundredths(value: float | None) -> str:
    return number(value) if value is None else f"{value:,.2f}"


OUTPUT = column("output tok/s", "output_tokens_per_s")
TOTAL = column("total tok/s", "total_tokens_per_s")
STEADY = column("steady output tok/s", "steady_output_tokens_per_s")
INPUT = column("input tok/s", "input_tokens_per_s")
EMBEDDED = column("inputs/s", "inputs_per_s")
REQUESTS = column("req/s done", "requests_per_s")
GOODPUT = column("goodput req/s", "goodput_per_s")
CEILING = column("% of ceiling", "ceiling.share", percent)
COST = column("cost per M tokens", "cost_per_million_tokens")
VALID = column("valid replies", "valid_reply_share", percent)
ACCEPTED = column("drafts accepted", "acceptance_rate", percent)
STEP = column("tokens a step", "tokens_per_step", _hundredths)

SUCCEEDED = column("ok", "requests_ok", whole)
FAILED = column("failed", "requests_failed", whole, hide_zeros=True)
CANCELLED = column("cancelled", "requests_cancelled", whole, hide_zeros=True)
DURATION = column("seconds", "duration_s")
IN_FLIGHT = column("in flight", "achieved_concurrency", _tenths)

TTFT_P50 = column("TTFT p50", "ttft_ms.p50")
TTFT_P99 = column("TTFT p99", "ttft_ms.p99")
TPOT_P50 = column("TPOT p50", "tpot_ms.p50")
TPOT_P99 = column("TPOT p99", "tpot_ms.p99")
ITL_P99 = column("ITL p99", "itl_ms.p99")
E2E_P50 = column("E2E p50", "e2e_ms.p50")
E2E_P99 = column("E2E p99", "e2e_ms.p99")
CHUNK = column("tokens a chunk", "tokens_per_chunk", _hundredths)
FAIRNESS = column("fairness", "fairness", _hundredths)
WORST_WAIT = column("worst wait ms", "worst_wait_ms")
STALL = column("longest stall ms", "stall_ms.max")

SESSIONS = column("completed", "sessions.completed", whole)
SESSION_P50 = column("session p50", "sessions.time_ms.p50")
SESSION_MAX = column("session max", "sessions.time_ms.max")
FIRST_TTFT = column("first TTFT p50", "sessions.first_ttft_ms.p50")
LATER_TTFT = column("later TTFT p50", "sessions.later_ttft_ms.p50")
LATER_TTFT_P90 = column("later TTFT p90", "sessions.later_ttft_ms.p90")
SESSION_HITS = Column("cache hits", session_cache_hits, percent)
IDEAL_HITS = column("ideal hits", "sessions.ideal_cache_hit_share", percent)

BATCH = column("batch", "telemetry.server.batch", _tenths)
QUEUE = column("queue", "telemetry.server.queue", _tenths, hide_zeros=True)
CORES = Column("CPU cores", cpu_cores, _tenths)
MEMORY = Column("memory", resident_bytes, size)
GPU_BUSY = column("GPU busy", "telemetry.gpu.utilisation", percent)
SM_ACTIVE = column("SM active", "telemetry.gpu.sm_activity", percent)
TENSOR_ACTIVE = column("tensor active", "telemetry.gpu.tensor_activity", percent)
DRAM_ACTIVE = column("DRAM active", "telemetry.gpu.dram_activity", percent)
GPU_MEMORY = column("GPU memory", "telemetry.gpu.memory_bytes", size)
POWER = column("watts", "telemetry.gpu.power_w", whole)
CLOCK = column("SM MHz", "telemetry.gpu.sm_clock_mhz", whole)
ENERGY = column("J/token", "telemetry.gpu.energy_j_per_token")
BANDWIDTH_USE = column("bandwidth used", "ceiling.bandwidth_utilisation", percent)
FLOP_USE = column("FLOPs used", "ceiling.flop_utilisation", percent)

KV_POOL = column("KV pool in use", "telemetry.server.kv_usage", percent)
KV_WASTED = Column("KV wasted", rest_of(counter_ratio("kv_tokens_sum", "kv_mapped_sum")), percent)
BLOCKS_SAVED = Column(
    "blocks saved",
    rest_of(counter_ratio("kv_reserved_sum", "kv_mapped_sum")),
    percent,
    hide_zeros=True,
)
EXPERTS = Column("experts touched", counter_ratio("experts_touched_sum", "moe_layers_sum"), _tenths)
PREEMPTIONS = column("preemptions", "telemetry.server.preemptions", whole, hide_zeros=True)
CACHE_HITS = column("cache hits", "telemetry.server.cache_hit_share", percent, hide_zeros=True)

# What a caption says about a column, where its heading is not enough.
MEANINGS = {
    OUTPUT: "Output tok/s: tokens delivered by successful requests ÷ wall time.",
    TOTAL: "Total tok/s counts input too.",
    INPUT: "Input tok/s: prompt tokens of successful requests ÷ wall time.",
    EMBEDDED: "Inputs/s: texts embedded by successful requests ÷ wall time.",
    VALID: "Valid replies: tool calls and JSON that fit the request's schema.",
    STEP: "Tokens a step: from llama.cpp over all steps, and from others over those with a draft.",
    STEADY: "Steady: without the ramps at either end.",
    GOODPUT: "Goodput: requests that met every limit of the SLO.",
    CEILING: "The ceiling is an estimate, from the device's bandwidth and matrix rate.",
    TTFT_P50: "TTFT: from a request's start to its first token.",
    TPOT_P50: "TPOT: mean time per token after the first.",
    ITL_P99: "ITL: gaps between chunks.",
    E2E_P50: "E2E: start to end.",
    SESSION_P50: "Session: its time less its thinking.",
    FIRST_TTFT: "First: the turn that opens an agent's context.",
    IDEAL_HITS: "Ideal hits: the share of prompt tokens that an unlimited cache would hold.",
    FAIRNESS: "Fairness: Jain's index over tenants, where 1 is even.",
    BATCH: "Batch: the engine's own mean running count.",
    MEMORY: "Memory: the resident memory of the engine's processes, at its peak.",
    GPU_MEMORY: "GPU memory: the whole device's, with every engine that was loaded.",
    GPU_BUSY: "GPU busy: the share of time in which any kernel ran.",
    KV_WASTED: "KV wasted: slots reserved for a request that hold no token.",
    BLOCKS_SAVED: "Blocks saved: by sharing them between sequences.",
    EXPERTS: "Experts touched: distinct ones, per layer and step.",
}


def headline(points: Sequence[Point]) -> Column:
    """Their throughput."""
    return INPUT if any(point.embeds for point in points) else OUTPUT


def ranking(points: Sequence[Point]) -> Column:
    """The figure by which these points are ranked: goodput, if any request met an SLO."""
    met = any(point.mean(GOODPUT.figure) for point in points if point.usable)
    return GOODPUT if met else headline(points)


def any_measured(points: Sequence[Point]) -> bool:
    return any(point.mean(token_rate) or point.mean(TTFT_P50.figure) for point in points)
