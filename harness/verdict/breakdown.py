"""Explains where a slower engine's time went, from both engines' cells and profiles."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from msgspec import Struct

from harness.results.profile import Profile
from harness.results.run import Cell, Point
from harness.results.telemetry import Telemetry

TOP_KERNELS = 5
NOTABLE_CHANGE = 0.10
MOSTLY = 0.75  # A phase is blamed if it holds this share of a request's extra time.

TTFT, TPOT, E2E, BATCH = "mean TTFT, ms", "mean TPOT, ms", "mean E2E, ms", "batch"
GPU, CPU, QUEUE = "GPU utilisation, %", "engine CPU, cores", "requests queued"

PREEMPTIONS, CACHE_HITS = "preemptions", "prefix cache hits, %"
SMALLER_BATCH = 0.8  # Of the faster engine's. Less than that explains a slowdown.
FEWER_HITS = 20  # Percentage points.

Reading = Callable[[Cell], float | None]


class Figure(Struct, frozen=True):
    name: str
    baseline: float
    candidate: float


class Breakdown(Struct, frozen=True, kw_only=True):
    """A breakdown shows where a slower candidate's time went, at one load."""

    summary: str
    figures: tuple[Figure, ...]
    kernels: tuple[Figure, ...] = ()  # The kernels that grew most, in µs per output token.


class Observed(Struct, frozen=True):
    """What is known of one engine at one load."""

    cells: Sequence[Cell] = ()
    profile: Profile | None = None

    @classmethod
    def of(cls, cells: Sequence[Cell], profiles: Sequence[Profile]) -> "Observed":
        """Pair the repeats of one engine at one load with their profile, if there is one."""
        wanted = cells[0].key[:2]
        own = (
            p for p in profiles if (p.engine, Point(p.workload, p.concurrency, p.rate)) == wanted
        )
        return cls(cells, next(own, None))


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
    PREEMPTIONS: _from_telemetry(lambda each: each.server.preemptions),
    CACHE_HITS: _from_telemetry(lambda each: each.server.cache_hit_share, 100),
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


def break_down(baseline: Observed, candidate: Observed) -> Breakdown | None:
    figures = _figures(baseline, candidate)
    kernels = _grown_kernels(_kernel_us(baseline.profile), _kernel_us(candidate.profile))
    sentences = [*_phases(figures), *_signs(figures)]
    for top in kernels[:1]:
        more_us = top.candidate - top.baseline
        sentences.append(
            f"The kernel that grew most is {top.name}, by {more_us:,.1f} µs per token."
        )
    if not figures and not kernels:
        return None
    return Breakdown(summary=" ".join(sentences), figures=tuple(figures.values()), kernels=kernels)


def scheduling_cause(fast: Observed, slow: Observed) -> str | None:
    """Name what the slower engine does differently with its requests, as a clause about it."""
    figures = _figures(fast, slow)
    batches = _batches(fast, slow)
    smaller = None
    if batches and batches.candidate < SMALLER_BATCH * batches.baseline:
        smaller = (
            f"runs {batches.candidate:,.1f} requests at once on average, "
            f"against {batches.baseline:,.1f}"
        )
    preempted = figures.get(PREEMPTIONS)
    if preempted and preempted.candidate > 2 * preempted.baseline:
        full = f"it runs out of KV memory ({preempted.candidate:,.0f} preemptions per cell)"
        return f"{full} and {smaller}" if smaller else full
    hits = figures.get(CACHE_HITS)
    if hits and hits.baseline - hits.candidate > FEWER_HITS:
        return (
            f"its prefix cache serves {hits.candidate:.0f}% of the prompt tokens, "
            f"against {hits.baseline:.0f}%"
        )
    return smaller and f"it {smaller}"


def why_slower(fast: Observed, slow: Observed) -> str | None:
    """Finish a sentence that calls one engine slower: give the cause, and where the time goes."""
    figures = _figures(fast, slow)
    cause = scheduling_cause(fast, slow)
    gpu = figures.get(GPU)
    if cause is None and gpu and gpu.candidate < (1 - NOTABLE_CHANGE) * gpu.baseline:
        cause = (
            f"its GPU waits for the host (busy {gpu.candidate:.0f}% of the time, "
            f"against {gpu.baseline:.0f}%)"
        )
    for top in _grown_kernels(_kernel_us(fast.profile), _kernel_us(slow.profile))[:1]:
        more_us = top.candidate - top.baseline
        cause = cause or f"{top.name} takes {more_us:,.1f} µs more per token"
    longer = _longer(figures)
    if cause is None:
        return longer and f": {longer}."
    return f" because {cause}, and {longer}." if longer else f" because {cause}."


def _figures(baseline: Observed, candidate: Observed) -> dict[str, Figure]:
    figures = {}
    for name, read in READINGS.items():
        before, after = _mean(baseline.cells, read), _mean(candidate.cells, read)
        if before is not None and after is not None and (before or after):
            figures[name] = Figure(name, before, after)
    return figures


def _batches(fast: Observed, slow: Observed) -> Figure | None:
    """Compare the batches by one measure: the engines' own, or else what the client saw."""
    pairs = [
        *(
            [_mean(side.cells, read) for side in (fast, slow)]
            for read in (READINGS[BATCH], _running)
        ),
        [side.profile.batch if side.profile else None for side in (fast, slow)],
    ]
    return next((Figure(BATCH, ours, theirs) for ours, theirs in pairs if ours and theirs), None)


def _running(cell: Cell) -> float | None:
    """Return the mean requests in flight, less those that had to wait for a place."""
    in_flight = cell.achieved_concurrency
    return in_flight and min(in_flight, cell.running_limit or in_flight)


def _mean(cells: Sequence[Cell], read: Reading) -> float | None:
    values = [value for cell in cells if (value := read(cell)) is not None]
    return fmean(values) if values else None


def _phases(figures: dict[str, Figure]) -> Iterator[str]:
    if longer := _longer(figures):
        yield f"A{longer.removeprefix('a')}."
    elif TTFT in figures and E2E in figures:
        yield "A request takes no longer on average."


def _longer(figures: dict[str, Figure]) -> str | None:
    """Say how much longer a request takes and in which phase, or None if it takes no longer."""
    if TTFT not in figures or E2E not in figures:
        return None
    wait_ms, whole_ms = (figures[name].candidate - figures[name].baseline for name in (TTFT, E2E))
    if whole_ms <= 0:
        return None
    if wait_ms >= MOSTLY * whole_ms:
        where = "mostly before its first token (TTFT), in queueing or prefill"
    elif wait_ms <= (1 - MOSTLY) * whole_ms:
        where = "mostly after its first token (TPOT), in decoding"
    else:
        where = f"{wait_ms / whole_ms:.0%} of it before its first token (TTFT) and the rest after"
    return f"a request takes {whole_ms:,.1f} ms longer, {where}"


def _signs(figures: dict[str, Figure]) -> Iterator[str]:
    for name, (fell, rose) in SIGNS.items():
        if figure := figures.get(name):
            change = figure.candidate - figure.baseline
            if abs(change) > NOTABLE_CHANGE * max(figure.baseline, 1):
                yield f"{rose if change > 0 else fell}."


def _kernel_us(profile: Profile | None) -> dict[str, float] | None:
    """Return each kernel's time per output token, since profiles hold unequal amounts of work."""
    if profile is None or not (tokens := profile.output_tokens):
        return None
    return {each.name: each.time_us / tokens for each in profile.summary.kernels}


def _grown_kernels(
    before: dict[str, float] | None, after: dict[str, float] | None
) -> tuple[Figure, ...]:
    if not before or not after:
        return ()
    kernels = [Figure(name, before.get(name, 0.0), time_us) for name, time_us in after.items()]
    grown = [kernel for kernel in kernels if kernel.candidate > kernel.baseline]
    return tuple(sorted(grown, key=lambda each: each.baseline - each.candidate)[:TOP_KERNELS])
