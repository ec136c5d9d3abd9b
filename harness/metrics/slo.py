"""SLOs, such as `ttft.p99=500ms,tpot.p99=50ms`: parsing them, and the rule of evidence for them.

A search picks what to try with `screen_slo`, which only reads the figures. Only `check_slo` may
say yes to a user.
"""

import math
import re
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from harness import thresholds
from harness.metrics import student_t
from harness.metrics.catalog import Metric, find_metric, read_path, spoiled_by
from harness.metrics.evidence import RISK, Tally, excess_of, samples_needed
from harness.metrics.timing import Latencies, Mask
from harness.protocols.outcome import Outcome
from harness.results.findings import Finding, Severity
from harness.results.metrics import Excess, Metrics
from harness.results.run import Cell
from tokendyno_errors import UsageError
from workloads.time_units import SECONDS_PER_UNIT

# To show a growing queue, an open loop needs this many seconds, requests and mean request times.
QUEUE_S, QUEUE_REQUESTS, QUEUE_LATENCIES = 15.0, 24, 5
WINDOW_S = 60.0  # A load must outlast a server's rate limits, which are usually per minute.
TAIL_SHARE = 0.01  # A mean or a maximum needs as many requests as a p99, or it may miss the tail.
# These findings describe the server under this load. Any other casts doubt on the measurement.
SERVERS_OWN = ("queue_growing", "server_paused", "failed_requests")

_LIMIT = re.compile(r"([\w.]+)\s*(?:<=|[=<:])\s*(\d+\.?\d*|\.\d+)\s*(\w*)")


class Limit(Struct, frozen=True):
    """The most that one latency may be."""

    name: str  # The metric's name in the catalog.
    limit_ms: float

    @property
    def metric(self) -> Metric:
        return find_metric(self.name)

    @property
    def statistic(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def allowed_share(self) -> float:
        """The share of samples that may be over the limit."""
        is_percentile = self.statistic.startswith("p")
        return (100 - float(self.statistic[1:])) / 100 if is_percentile else TAIL_SHARE

    def read(self, cell: Metrics, statistic: str) -> float:
        """Return another statistic of the limited distribution, or 0 if it has none."""
        return read_path(cell, f"{self.name.rpartition('.')[0]}.{statistic}") or 0.0

    def tally(self, cell: Metrics) -> Tally:
        """Count a cell's samples over the limit. If nobody counted, assume the worst."""
        count = int(self.read(cell, "count"))
        worst = Excess(over=count if self.read(cell, "max") > self.limit_ms else 0)
        return Tally.of(cell.over_limit.get(str(self), worst), count)

    def __str__(self) -> str:
        return f"{self.metric.short_name}={self.limit_ms:g}ms"


class Slo(Struct, frozen=True):
    limits: tuple[Limit, ...]

    @property
    def least_requests(self) -> int:
        """The fewest requests that can confirm every limit."""
        return max(samples_needed(limit.allowed_share) for limit in self.limits)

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


def check_slo(slo: Slo, cell: Cell) -> SloCheck:
    """Decide whether a measured cell shows that an SLO is met.

    Its figures must be within the limits, on enough requests, over long enough, and the cell must
    not be suspect. The caller must draw the requests from the whole workload.
    """
    screened = screen_slo(slo, cell)
    if screened.status is SloStatus.UNKNOWN:
        return screened
    if doubt := doubt_about(cell, missed=screened.missed):
        return SloCheck(SloStatus.UNKNOWN, f"The cell is suspect. {doubt.message}")
    if screened.missed:
        return screened
    lacks = [lack for limit in slo.limits if (lack := _lack_of_samples(limit, cell))]
    loaded_s = (cell.duration_s or 0) - (cell.e2e_ms.mean or 0) / 1e3
    if loaded_s <= WINDOW_S:
        lacks.append(f"The load lasted {max(loaded_s, 0):.0f} s, and needs over {WINDOW_S:g} s.")
    return SloCheck(SloStatus.UNKNOWN, " ".join(dict.fromkeys(lacks))) if lacks else screened


def screen_slo(slo: Slo, cell: Metrics) -> SloCheck:
    """Compare a measured or simulated cell's figures with an SLO, however few its requests.

    One missed limit is enough to miss it. It is met only if every limit is known to be met.
    """
    findings = cell.findings if isinstance(cell, Cell) else ()
    faults = cell.faults if isinstance(cell, Cell) else []
    if fault := next((each for each in faults if each.code not in SERVERS_OWN), None):
        return SloCheck(SloStatus.UNKNOWN, fault.message)
    if any(each.cause == Outcome.TOO_MANY_OPEN_FILES.cause(0) for each in cell.failures):
        return SloCheck(SloStatus.UNKNOWN, "The client had too many open files.")
    if not cell.requests_ok:
        return SloCheck(SloStatus.MISSED, "no request succeeded")
    checks = [check_limit(limit, cell) for limit in slo.limits]
    misses = [check.reason for check in checks if check.missed]
    if (failed := failure_tally(cell)).share > thresholds.MAX_FAILED_SHARE:
        misses.append(f"{failed.share:.1%} of requests failed ({cell.failures[0].cause})")
    if any(each.code == "queue_growing" for each in findings):
        misses.append("the queue kept growing")  # A longer load would break any limit.
    if misses:
        return SloCheck(SloStatus.MISSED, "; ".join(misses))
    return next((check for check in checks if not check.met), SloCheck(SloStatus.MET))


def doubt_about(cell: Cell, missed: bool) -> Finding | None:
    """Return what makes a cell suspect. The server's own faults cast no doubt on a miss."""
    grave = (each for each in cell.findings if each.severity is not Severity.NOTE)
    return next((each for each in grave if not (missed and each.code in SERVERS_OWN)), None)


def is_hidden(limit: Limit, cell: Cell) -> bool:
    return check_limit(limit, cell).status is SloStatus.UNKNOWN


def failure_tally(cell: Metrics) -> Tally:
    return Tally(cell.requests_failed, cell.requests_ok + cell.requests_failed)


def _lack_of_samples(limit: Limit, cell: Metrics) -> str | None:
    """Say why a figure that is within its limit may be there by chance."""
    if limit.metric.read(cell) is None:
        return None  # Every reply had one token.
    name, needed = limit.metric.short_name, samples_needed(limit.allowed_share)
    count = min(int(limit.read(cell, "count")), cell.requests_ok)
    if count < needed:
        return f"A {limit.statistic} needs {needed:,} requests, and there were {count:,}."
    if not would_confirm(limit, cell):
        return f"{name} is too close to its limit to confirm on {count:,} requests."
    return None


def would_confirm(limit: Limit, cell: Metrics, times: float = 1.0) -> bool:
    """Return whether a cell like this one, but `times` as long, would confirm a limit."""
    if limit.statistic == "mean":
        margin_ms = mean_margin_ms(limit, cell) / math.sqrt(times)
        return limit.read(cell, "mean") + margin_ms <= limit.limit_ms
    tally = limit.tally(cell) * times
    if limit.statistic == "max" and tally.over:
        return False
    return tally.is_surely_under(limit.allowed_share)


def mean_margin_ms(limit: Limit, cell: Metrics) -> float:
    """Return how far the true mean may lie to one side of a cell's."""
    count = min(limit.tally(cell).count, cell.requests_ok)
    if count < 2:
        return math.inf
    return student_t.critical_value(RISK, count - 1) * limit.read(cell, "std") / math.sqrt(count)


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
        unknown = cell.requests_ok and check_limit(limit, cell).status is SloStatus.UNKNOWN
        if unknown or (is_over := _requests_over(limit, times, hidden)) is None:
            return None
        good &= ~is_over
    return good


def excesses(slo: Slo, times: Latencies, hidden: Mapping[str, Mask]) -> dict[str, Excess]:
    """Count the samples over each limit. The arguments are those of `good_requests`."""
    found = {}
    for limit in slo.limits:
        if limit.name.startswith("itl_ms."):
            found[str(limit)] = excess_of(times.gaps > limit.limit_ms)
        elif (is_over := _requests_over(limit, times, hidden)) is not None:
            found[str(limit)] = excess_of(is_over[times.ok])
    return found


def _requests_over(limit: Limit, times: Latencies, hidden: Mapping[str, Mask]) -> Mask | None:
    metric = limit.metric
    if metric.per_request is None:
        return None
    is_over = metric.per_request(times) > limit.limit_ms
    if metric.between_tokens and (key := metric.name.partition(".")[0]) in hidden:
        is_over |= hidden[key]
    return is_over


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
