"""SLOs, such as `ttft.p99=500ms,tpot.p99=50ms`: parsing them, and checking a cell against one."""

import re
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from harness.metrics.catalog import Metric, find_metric, spoiled_by
from harness.metrics.timing import Latencies, Mask
from harness.results.metrics import Metrics
from harness.results.run import Cell
from tokendyno_errors import UsageError
from workloads.time_units import SECONDS_PER_UNIT

# To show a growing queue, an open loop needs this many seconds, requests and mean request times.
QUEUE_S, QUEUE_REQUESTS, QUEUE_LATENCIES = 15.0, 24, 5

_LIMIT = re.compile(r"([\w.]+)\s*(?:<=|[=<:])\s*(\d+\.?\d*|\.\d+)\s*(\w*)")


class Limit(Struct, frozen=True):
    """The most that one latency may be."""

    name: str  # The metric's name in the catalog.
    limit_ms: float

    @property
    def metric(self) -> Metric:
        return find_metric(self.name)

    def __str__(self) -> str:
        return f"{self.metric.short_name}={self.limit_ms:g}ms"


class Slo(Struct, frozen=True):
    limits: tuple[Limit, ...]

    def __str__(self) -> str:
        return ",".join(map(str, self.limits))


class SloStatus(StrEnum):
    MET = "met"
    MISSED = "missed"
    UNKNOWN = "unknown"


class SloCheck(Struct, frozen=True):
    """Whether a cell met an SLO, and why."""

    status: SloStatus
    reason: str = "met"

    @property
    def met(self) -> bool:
        return self.status is SloStatus.MET

    @property
    def missed(self) -> bool:
        return self.status is SloStatus.MISSED


def check_slo(slo: Slo, cell: Metrics) -> SloCheck:
    """Decide whether a measured or simulated cell met an SLO.

    One missed limit is enough to miss it. It is met only if every limit is known to be met.
    """
    if isinstance(cell, Cell) and cell.faults:
        return SloCheck(SloStatus.UNKNOWN, cell.faults[0].message)
    if not cell.requests_ok:
        return SloCheck(SloStatus.MISSED, "no request succeeded")
    checks = [check_limit(limit, cell) for limit in slo.limits]
    misses = [check.reason for check in checks if check.missed]
    if isinstance(cell, Cell) and any(each.code == "queue_growing" for each in cell.findings):
        misses.append("the queue kept growing")  # A longer load would break any limit.
    if misses:
        return SloCheck(SloStatus.MISSED, "; ".join(misses))
    return next((check for check in checks if not check.met), SloCheck(SloStatus.MET))


def check_limit(limit: Limit, cell: Metrics) -> SloCheck:
    """Check one limit. A figure that the stream hid, or that was not measured, is unknown."""
    metric = limit.metric
    name, value_ms = metric.short_name, metric.read(cell)
    if isinstance(cell, Cell) and (spoiler := spoiled_by([cell], metric.name)):
        return SloCheck(SloStatus.UNKNOWN, f"{name} is not known. {spoiler.message}")
    if value_ms is None:
        if metric.between_tokens and cell.output_tokens == cell.requests_ok:
            return SloCheck(SloStatus.MET)  # Every reply had one token, so nobody waited.
        return SloCheck(SloStatus.UNKNOWN, f"{name} was not measured.")
    if value_ms > limit.limit_ms:
        reason = f"{name} was {value_ms:,.1f} ms, over {limit.limit_ms:,g} ms"
        return SloCheck(SloStatus.MISSED, reason)
    return SloCheck(SloStatus.MET)


def least_duration_s(rate: float, latency_s: float) -> float:
    """Return how long an open loop must last to show whether the engine keeps up with it."""
    return max(QUEUE_S, QUEUE_REQUESTS / rate, QUEUE_LATENCIES * latency_s)


def good_requests(
    slo: Slo, cell: Metrics, times: Latencies, hidden: Mapping[str, Mask]
) -> Mask | None:
    """Mark the requests that met every limit. Return None if a limit cannot be checked.

    `times` are as they arrived, and `hidden` marks the requests whose stream hid each figure.
    Buffering can only lengthen a wait for a token, so a wait that is within its limit counts.
    It shortens the time between tokens, so a request with such a figure hidden does not count.
    """
    good = times.ok.copy()
    for limit in slo.limits:
        metric = limit.metric
        unknown = cell.requests_ok and check_limit(limit, cell).status is SloStatus.UNKNOWN
        if unknown or metric.per_request is None:
            return None
        good &= ~(metric.per_request(times) > limit.limit_ms)
        if metric.between_tokens and (key := metric.name.partition(".")[0]) in hidden:
            good &= ~hidden[key]
    return good


def parse_slo(text: str) -> Slo:
    parts = [part.strip() for part in text.lower().split(",") if part.strip()]
    return Slo(tuple(_parse_limit(part) for part in parts or [text]))


def _parse_limit(text: str) -> Limit:
    match = _LIMIT.fullmatch(text)
    if not match:
        raise UsageError(
            f"{text!r} is not an SLO limit. Write limits as in ttft.p99=500ms,tpot.p99=50ms."
        )
    spelling, number, unit = match.groups()
    metric = find_metric(spelling)
    if not metric.is_latency:
        raise UsageError(f"An SLO limits latencies, such as ttft.p99, and {spelling} is not one.")
    if unit not in SECONDS_PER_UNIT:
        raise UsageError(f"The SLO limit {text!r} needs a unit: ms or s.")
    if not float(number):
        raise UsageError(f"The SLO limit {text!r} must be above zero.")
    return Limit(metric.name, float(number) * (SECONDS_PER_UNIT[unit] * 1e3))
