"""Decides from a server's histograms whether each interval of a watch met an SLO.

The histograms count every request, so this describes the past and needs no sample size. A bucket
that a limit cuts through can be read either way, and only what holds both ways is decided.
"""

from collections import defaultdict

from harness import thresholds
from harness.engines.prometheus_names import Dialect
from harness.metrics.slo import Limit, Slo, SloCheck, SloStatus
from harness.results.watch import SloTime
from harness.watch.span import Span

WATCHABLE = ("ttft", "tpot", "itl", "e2e")
SHORTEST_INTERVAL_S = 10.0
LONGEST_INTERVAL_S = 60.0  # An interval waits this long for a request to judge.
NO_SAMPLE = "Requests were in flight, but the server timed none."
UNSEEN = "The server's counters could not be read."


class SloClock:
    """Cuts a watch into intervals, and adds up the time that had each outcome."""

    def __init__(self, slo: Slo, dialect: Dialect) -> None:
        self._slo = slo
        self._open = Span(dialect)
        self._idle_s = 0.0
        self._seconds: dict[SloCheck, float] = defaultdict(float)

    def add(self, span: Span) -> None:
        if not span.seen_s:
            self.close()
            self._seconds[SloCheck(SloStatus.UNKNOWN, UNSEEN)] += span.duration_s
        elif span.is_idle and not self._open.duration_s:
            self._idle_s += span.duration_s
        elif (length_s := self._open.add(span).duration_s) >= SHORTEST_INTERVAL_S:
            check = check_span(self._slo, self._open)
            if check.reason != NO_SAMPLE or length_s >= LONGEST_INTERVAL_S:
                self.close()

    def close(self) -> None:
        span, self._open = self._open, Span(self._open.dialect)
        if span.duration_s:
            self._seconds[check_span(self._slo, span)] += span.duration_s

    def result(self) -> SloTime:
        busy_s = sum(self._seconds.values())

        def causes(status: SloStatus) -> dict[str, float]:
            longest_first = sorted(self._seconds.items(), key=lambda each: -each[1])
            return {check.reason: time for check, time in longest_first if check.status is status}

        def share(status: SloStatus) -> float | None:
            return sum(causes(status).values()) / busy_s if busy_s else None

        return SloTime(
            slo=str(self._slo),
            met_share=share(SloStatus.MET),
            missed_share=share(SloStatus.MISSED),
            unknown_share=share(SloStatus.UNKNOWN),
            idle_s=self._idle_s,
            missed=causes(SloStatus.MISSED),
            unknown=causes(SloStatus.UNKNOWN),
        )


def histogram_name(limit: Limit) -> str:
    return limit.metric.short_name.rpartition(".")[0]


def check_span(slo: Slo, span: Span) -> SloCheck:
    """Check one interval. One missed limit misses it, and it is met only if every limit is."""
    checks = [_check_limit(limit, span) for limit in slo.limits]
    failed = [check for check in checks if check.missed] or [c for c in checks if not c.met]
    if failed:
        return failed[0]
    if span.unfinished > thresholds.MAX_FAILED_SHARE * (span.requests or 0):
        return SloCheck(SloStatus.UNKNOWN, "Requests failed, were refused or were given up.")
    # A request that still waits is in no histogram yet, but the queue shows its wait.
    if span.areas.get("queue", 0.0) > 2 * span.times_ms("ttft").total / 1e3 + span.seen_s / 2:
        return SloCheck(SloStatus.UNKNOWN, "Requests were still waiting in the queue.")
    return SloCheck(SloStatus.MET)


def _check_limit(limit: Limit, span: Span) -> SloCheck:
    which, name = histogram_name(limit), limit.metric.short_name
    by_gaps = which == "tpot" and not _reports(span, "tpot")
    if not _reports(span, "itl" if by_gaps else which):
        return SloCheck(SloStatus.UNKNOWN, f"The server has no histogram of {which.upper()}.")
    histogram = span.times_ms("itl" if by_gaps else which)
    if histogram.mean is None:
        return SloCheck(SloStatus.UNKNOWN, NO_SAMPLE)
    fewest, most = histogram.over(limit.limit_ms)
    doubt = f"The limit {limit} lies inside one of the server's buckets."
    if by_gaps:  # A request's TPOT lies between its shortest gap and its longest.
        met, missed = not most, fewest == histogram.samples
        doubt = "The server times the gaps between tokens, not TPOT. Limit itl in its place."
    elif limit.statistic == "mean":
        met = histogram.mean <= limit.limit_ms
        missed = not met
    else:
        allowed = 0.0 if limit.statistic == "max" else limit.allowed_share * histogram.samples
        met, missed = most <= allowed, fewest > allowed
        for low, high, _ in histogram.buckets:
            if low < limit.limit_ms < high:
                doubt = (
                    f"The limit {limit} lies inside the server's bucket from {low:g} to {high:g} "
                    "ms. A limit at a bucket's edge can be decided."
                )
    if missed:
        return SloCheck(SloStatus.MISSED, f"{name} was over {limit.limit_ms:g} ms.")
    return SloCheck(SloStatus.MET) if met else SloCheck(SloStatus.UNKNOWN, doubt)


def _reports(span: Span, which: str) -> bool:
    name = getattr(span.dialect.traffic, which)
    return bool(name) and span.count(f"{name}_sum") is not None
