"""Turns one server's scrapes into sums over time. Its memory does not grow with the watch."""

from collections import deque
from copy import deepcopy
from dataclasses import dataclass

from msgspec.structs import replace

from harness.engines.prometheus_names import Dialect
from harness.metrics.slo import Slo
from harness.results.watch import Moment
from harness.telemetry.rows import Samples, ServerSample
from harness.telemetry.screening import mixed_servers
from harness.watch.slo import SloClock
from harness.watch.span import COUNTER_ENDS, Span

HELD_STEPS = 30  # A load balancer that shows within this many scrapes spoils all of them.
LONGEST_GAP_S = 60.0  # Across a longer run of missed scrapes, a restart could go unnoticed.
UNCOUNTED_REQUESTS = 500  # More than a server holds beyond what its gauges say.
LIVE_S = 10.0
FIRST_POINT_S = 2.0
MOST_POINTS = 180


@dataclass
class Step:
    """The time between two scrapes."""

    span: Span
    change: float = 0.0  # Of the sum of all counters.
    broken: bool = False  # Another process answered the second scrape.
    abrupt: bool = False  # It did so with no missed scrape in between.
    balanced: bool = False


class Tracker:
    def __init__(self, dialect: Dialect, first: ServerSample, slo: Slo | None) -> None:
        self.dialect = dialect
        self.whole = Span(dialect)
        self.points: list[Span] = []  # Its parts, in order.
        self.slo = SloClock(slo, dialect) if slo else None
        self.restarts = self.missed_scrapes = 0
        self.balanced_s = 0.0
        self.failure: str | None = None  # Why the latest missed scrape failed.
        self._point_s = FIRST_POINT_S
        self._held: deque[Step] = deque()
        self._last = first
        self._began_ns = self._now_ns = first.time_ns

    @property
    def is_answering(self) -> bool:
        return self._now_ns == self._last.time_ns

    @property
    def is_balanced(self) -> bool:
        return bool(self._held) and self._held[-1].balanced

    def miss(self, time_ns: int, why: str) -> None:
        self.missed_scrapes += 1
        self._now_ns, self.failure = time_ns, why

    def take(self, sample: ServerSample) -> None:
        last = self._last
        if self.dialect.lazy_counters:  # After a restart they are absent, which means 0.
            zeros = {name: 0.0 for name in last.series if name.endswith(COUNTER_ENDS)}
            sample = replace(sample, series=zeros | sample.series)
        seconds = (sample.time_ns - last.time_ns) / 1e9
        broken = mixed_servers(Samples((last, sample), last.time_ns, sample.time_ns)) is not None
        span = Span.between(self.dialect, last, sample)
        broken = broken or _leapt(span)
        if broken or (not self.is_answering and seconds > LONGEST_GAP_S):
            span = Span(self.dialect, seconds)
        change = _counted(sample) - _counted(last)
        self._held.append(Step(span, change, broken, abrupt=broken and self.is_answering))
        self._last, self._now_ns = sample, sample.time_ns
        if self._shows_balancer():
            for step in self._held:
                step.span, step.balanced = Span(self.dialect, step.span.duration_s), True
        if len(self._held) > HELD_STEPS:
            self._settle(self._held.popleft())

    def now(self) -> Moment:
        """Return the means over the last few seconds."""
        span = Span(self.dialect)
        for step in reversed(self._held if self.is_answering else ()):
            if span.add(step.span).duration_s >= LIVE_S:
                break
        return span.moment((self._now_ns - self._began_ns) / 1e9)

    def settled(self) -> "Tracker":
        """Return a copy in which the latest scrapes count too, as if the watch had ended."""
        done = deepcopy(self, {id(self.dialect): self.dialect})
        while done._held:
            done._settle(done._held.popleft())
        if not done.is_answering:
            done._settle(Step(Span(self.dialect, (self._now_ns - self._last.time_ns) / 1e9)))
        if done.slo:
            done.slo.close()
        return done

    def _shows_balancer(self) -> bool:
        """Tell replicas that answer in turn from a restart.

        A restart happens once, and its counters then climb slowly. Replicas change places again,
        or their counters leap as far as they fell.
        """
        abrupt = [step for step in self._held if step.abrupt]
        if len(abrupt) != 1:
            return bool(abrupt)
        leap = max(step.change for step in self._held)
        return abrupt[0].balanced or leap >= -abrupt[0].change > 0

    def _settle(self, step: Step) -> None:
        self.restarts += step.broken and not step.balanced
        self.balanced_s += step.span.duration_s if step.balanced else 0.0
        if self.slo:
            self.slo.add(step.span)
        if not self.points or self.points[-1].duration_s >= 0.95 * self._point_s:
            if len(self.points) >= MOST_POINTS:
                pairs = zip(self.points[::2], self.points[1::2], strict=True)
                self.points = [first.add(second) for first, second in pairs]
                self._point_s = sum(point.duration_s for point in self.points) / len(self.points)
            self.points.append(Span(self.dialect))
        self.points[-1].add(step.span.without_buckets())
        self.whole.add(step.span)


def _leapt(span: Span) -> bool:
    """Notice a change to a replica with higher counters, which no counter going back reveals.

    A request that took longer than the span was in flight at its start, so the server held it.
    """
    older, _ = span.times_ms("e2e").over(1e3 * span.duration_s)
    held = span.peaks.get("batch", 0.0) + span.peaks.get("queue", 0.0)
    return older > 2 * held + UNCOUNTED_REQUESTS


def _counted(sample: ServerSample) -> float:
    return sum(value for name, value in sample.series.items() if name.endswith("_total"))
