"""Searches for the highest rate that meets an SLO: doubles or halves it, then bisects."""

import math
from collections.abc import Sequence

from harness.results.run import Probe

PRECISION = 0.05  # The search ends when the bracket is this narrow.
MAX_PROBES = 20
MAX_RATE = 20_000.0


def bracket(probes: Sequence[Probe]) -> tuple[float | None, float | None]:
    """Return the highest rate that passed, and the lowest that failed."""
    passed = max((probe.rate for probe in probes if probe.passed), default=None)
    failed = min((probe.rate for probe in probes if not probe.passed), default=None)
    return passed, failed


def next_rate(probes: Sequence[Probe], start: float, lowest: float) -> float | None:
    """Pick the next rate to probe, no lower than `lowest`, or None when the search is over."""
    passed, failed = bracket(probes)
    if passed and failed:
        rate = math.sqrt(passed * failed) if failed > passed * (1 + PRECISION) else None
    elif passed:
        rate = min(passed * 2, MAX_RATE) if passed < MAX_RATE else None
    elif failed:
        rate = failed / 2 if failed / 2 >= lowest else None
    else:
        rate = min(start, MAX_RATE)
    return float(f"{rate:.3g}") if rate and len(probes) < MAX_PROBES else None
