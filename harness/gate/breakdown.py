"""Explains where a slower candidate's time went, from both sides' cells and profiles."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from harness.gate.decision import Breakdown, Figure, Side
from harness.results.run import Cell, Point
from harness.results.telemetry import Telemetry

TOP_KERNELS = 5
NOTABLE_CHANGE = 0.10
MOSTLY = 0.75  # A phase is blamed if it holds this share of a request's extra time.

TTFT, TPOT, E2E, BATCH = "mean TTFT, ms", "mean TPOT, ms", "mean E2E, ms", "batch"
GPU, CPU, QUEUE = "GPU utilisation, %", "engine CPU, cores", "requests queued"

Reading = Callable[[Cell], float | None]


def _from_telemetry(read: Callable[[Telemetry], float | None], scale: float = 1) -> Reading:
    def reading(cell: Cell) -> float | None:
        value = read(cell.telemetry) if cell.telemetry else None
        return None if value is None else value * scale

    return reading


READINGS: dict[str, Reading] = {
    TTFT: lambda cell: cell.ttft_ms.mean,
    TPOT: lambda cell: cell.tpot_ms.mean,
    E2E: lambda cell: cell.e2e_ms.mean,
    BATCH: _from_telemetry(lambda each: each.server.batch),
    QUEUE: _from_telemetry(lambda each: each.server.queue),
    "preemptions": _from_telemetry(lambda each: each.server.preemptions),
    "prefix cache hits, %": _from_telemetry(lambda each: each.server.cache_hit_share, 100),
    GPU: _from_telemetry(lambda each: each.gpu.utilisation, 100),
    "SM activity, %": _from_telemetry(lambda each: each.gpu.sm_activity, 100),
    CPU: _from_telemetry(lambda each: sum(process.cpu_cores for process in each.processes) or None),
}
# The sentence to show for a notable fall, and for a notable rise.
SIGNS = {
    BATCH: ("The batch is smaller", "The batch is larger"),
    GPU: ("The GPU waits more, which points at the host", "The GPU is busier"),
    CPU: ("The engine uses less CPU, so it may be waiting", "The engine uses more CPU"),
}


def break_down(baseline: Side, candidate: Side, point: Point) -> Breakdown | None:
    old, new = baseline.cells()[point], candidate.cells()[point]
    figures = {}
    for name, read in READINGS.items():
        before, after = _mean(old, read), _mean(new, read)
        if before is not None and after is not None and (before or after):
            figures[name] = Figure(name, before, after)
    kernels = _grown_kernels(_kernel_us(baseline, point), _kernel_us(candidate, point))
    sentences = [*_phases(figures), *_signs(figures)]
    for top in kernels[:1]:
        more_us = top.candidate - top.baseline
        sentences.append(
            f"The kernel that grew most is {top.name}, by {more_us:,.1f} µs per token."
        )
    if not figures and not kernels:
        return None
    return Breakdown(summary=" ".join(sentences), figures=tuple(figures.values()), kernels=kernels)


def _mean(cells: Sequence[Cell], read: Reading) -> float | None:
    values = [value for cell in cells if (value := read(cell)) is not None]
    return fmean(values) if values else None


def _phases(figures: dict[str, Figure]) -> Iterator[str]:
    if TTFT not in figures or E2E not in figures:
        return
    wait_ms, whole_ms = (figures[name].candidate - figures[name].baseline for name in (TTFT, E2E))
    if whole_ms <= 0:
        yield "A request takes no longer on average."
        return
    if wait_ms >= MOSTLY * whole_ms:
        where = "mostly before its first token (TTFT), in queueing or prefill"
    elif wait_ms <= (1 - MOSTLY) * whole_ms:
        where = "mostly after its first token (TPOT), in decoding"
    else:
        where = f"{wait_ms / whole_ms:.0%} of it before its first token (TTFT) and the rest after"
    yield f"A request takes {whole_ms:,.1f} ms longer, {where}."


def _signs(figures: dict[str, Figure]) -> Iterator[str]:
    for name, (fell, rose) in SIGNS.items():
        if figure := figures.get(name):
            change = figure.candidate - figure.baseline
            if abs(change) > NOTABLE_CHANGE * max(figure.baseline, 1):
                yield f"{rose if change > 0 else fell}."


def _kernel_us(side: Side, point: Point) -> dict[str, float] | None:
    """Return each kernel's time per output token, since profiles hold unequal amounts of work."""
    for profile in side.results.profiles:
        at = Point(profile.workload, profile.concurrency, profile.rate)
        if (profile.engine, at) == (side.engine, point) and (tokens := profile.output_tokens):
            return {each.name: each.time_us / tokens for each in profile.summary.kernels}
    return None


def _grown_kernels(
    before: dict[str, float] | None, after: dict[str, float] | None
) -> tuple[Figure, ...]:
    if not before or not after:
        return ()
    kernels = [Figure(name, before.get(name, 0.0), time_us) for name, time_us in after.items()]
    grown = [kernel for kernel in kernels if kernel.candidate > kernel.baseline]
    return tuple(sorted(grown, key=lambda each: each.baseline - each.candidate)[:TOP_KERNELS])
