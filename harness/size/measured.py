"""Holds a prediction to what its own run measured, so that the two never contradict each other."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from harness import thresholds
from harness.load.spec import Load
from harness.metrics.catalog import STATISTICS, find_metric
from harness.metrics.evidence import samples_needed
from harness.metrics.slo import SERVERS_OWN, TAIL_SHARE, failure_tally
from harness.results.metrics import Distribution
from harness.results.run import Cell, Results
from harness.results.sizing import Figures

SAME_LOAD = 0.02  # Loads that differ by less than this share are the same.
NOTABLE = 1.25  # A figure that a measurement moves by this factor gets a caveat.
LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")


class Measurement(NamedTuple):
    cell: Cell
    rate: float | None  # For one replica. None for a closed loop.
    replicas: int  # The fleet whose share it was. A router smooths each share's arrivals.


def measurements_of(results: Results, engine: str, workload: str) -> list[Measurement]:
    """Find the usable cells in which one replica served this workload at a steady load."""
    shares = {
        (trial.comparison.workload, trial.comparison.rate): (sizing.rate, trial.replicas)
        for sizing in results.sizing
        if (sizing.engine, sizing.workload) == (engine, workload) and not sizing.peak_s
        for trial in sizing.trials
        if trial.replicas
    }
    found = []
    for cell in results.cells:
        spoiled = any(fault.code not in SERVERS_OWN for fault in cell.faults)
        if cell.engine != engine or spoiled or not cell.requests_ok:
            continue
        if share := shares.get((cell.workload, cell.rate)):
            found.append(Measurement(cell, share[0] / share[1], share[1]))
        elif cell.workload == workload or cell.workload.startswith(f"{workload}, idle at "):
            found.append(Measurement(cell, cell.rate, 1))
    return found


def held_to(
    measured: Sequence[Measurement], figures: Figures, load: Load, replicas: int
) -> tuple[Figures, tuple[str, ...]]:
    """Return the figures that agree with the measurements, and a caveat for each large change.

    At a load that was measured, the latencies are the measured ones. At a heavier load, they are
    no lower than that.
    """
    usable = [each for each in measured if _ratio(each, load, replicas) >= 1 - SAME_LOAD]
    if not usable:
        return figures, ()
    nearest = min(usable, key=lambda e: (round(_ratio(e, load, replicas), 1), -e.cell.requests_ok))
    cell, ratio = nearest.cell, _ratio(nearest, load, replicas)
    is_same = ratio <= 1 + SAME_LOAD and (nearest.replicas == replicas or not load.rate)
    latencies = {
        name: _held(getattr(figures, name), getattr(cell, name), is_same) for name in LATENCIES
    }
    held, where = (
        replace(figures, **latencies),
        "this load" if is_same else "no more than this load",
    )
    notes: list[str] = []
    for name in (f"{key}.{statistic}" for key in LATENCIES for statistic in ("p50", "p99")):
        metric = find_metric(name)
        before, after = metric.read(figures), metric.read(held)
        if not notes and before and after and max(after / before, before / after) > NOTABLE:
            notes.append(
                f"This run measured {where} on {cell.requests_ok:,} requests, and that overrules "
                f"the simulator: {metric.heading} is {after:,.1f} ms, not {before:,.1f} ms."
            )
    if (failed := failure_tally(cell).share) > thresholds.MAX_FAILED_SHARE:
        notes.append(
            f"{failed:.0%} of requests failed ({cell.failures[0].cause}) when this run measured "
            f"{where}. The rates leave that share out."
        )
        held = replace(
            held,
            requests_per_s=held.requests_per_s and held.requests_per_s * (1 - failed),
            output_tokens_per_s=held.output_tokens_per_s
            and held.output_tokens_per_s * (1 - failed),
        )
    if held.goodput_per_s and cell.goodput_per_s is not None and cell.requests_per_s:
        most = (held.requests_per_s or 0) * cell.goodput_per_s / cell.requests_per_s
        held = replace(held, goodput_per_s=min(held.goodput_per_s, most))
    return held, tuple(notes)


def _ratio(measurement: Measurement, load: Load, replicas: int) -> float:
    """Return a load per replica ÷ the measured one, or 0 if they cannot be compared."""
    streams = measurement.cell.concurrency
    if load.rate and measurement.rate:
        return load.rate / replicas / measurement.rate
    if load.concurrency and streams:
        return load.concurrency / replicas / streams
    return math.inf if streams == 1 else 0.0  # No load is lighter than one request at a time.


def _held(predicted: Distribution, measured: Distribution, is_same: bool) -> Distribution:
    """Take the measured figures. Too few requests may have missed a tail, so they only raise it."""
    replaces = is_same and measured.count >= samples_needed(TAIL_SHARE)
    changes = {}
    for statistic in STATISTICS:
        ours, real = getattr(predicted, statistic), getattr(measured, statistic)
        if ours is not None and real is not None:
            is_typical = is_same and statistic == "p50"
            changes[statistic] = real if replaces or is_typical else max(ours, real)
    return replace(predicted, **changes)
