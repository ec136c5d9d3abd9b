"""The search for the highest rate that meets an SLO: double or halve to a bracket, then bisect."""

import math
from collections.abc import Sequence

from harness.results.run import Probe

PRECISION = 0.05  # The search ends when the bracket is this narrow.
MAX_PROBES = 20
MAX_RATE = 20_000.0
# A load lasts long enough for a queue to show: in seconds, in requests, and in requests' lives.
QUEUE_S = 15.0
QUEUE_REQUESTS = 24
QUEUE_LIVES = 5


def queue_shows_s(rate: float, life_s: float) -> float:
    """How long an open loop must last to show whether the engine keeps up with it."""
    return max(QUEUE_S, QUEUE_REQUESTS / rate, QUEUE_LIVES * life_s)


def bracket(probes: Sequence[Probe]) -> tuple[float | None, float | None]:
    """The highest rate that passed, and the lowest that failed."""
    passed = max((probe.rate for probe in probes if probe.passed), default=None)
    failed = min((probe.rate for probe in probes if not probe.passed), default=None)
    return passed, failed


def next_rate(probes: Sequence[Probe], start: float, lowest: float) -> float | None:
    """None when the search is over. It does not look below `lowest`."""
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
