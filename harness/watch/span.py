"""Holds what a server did over a stretch of time, in sums that take the same room at any length."""

from dataclasses import dataclass, field, replace

from harness.engines.prometheus_names import Dialect
from harness.results.telemetry import ServerUse
from harness.results.watch import Moment
from harness.telemetry.rows import ServerSample
from harness.watch.histogram import Histogram

COUNTER_ENDS = ("_total", "_sum", "}")
BACKLOG_SHARE = 0.05  # Of the requests that ended,
LEAST_BACKLOG = 4  # and in all.


@dataclass
class Span:
    dialect: Dialect
    duration_s: float = 0.0
    seen_s: float = 0.0  # The part of it that the sums cover.
    grown: dict[str, float] = field(default_factory=dict)  # Each counter's increase.
    areas: dict[str, float] = field(default_factory=dict)  # Each gauge's value times seconds.
    peaks: dict[str, float] = field(default_factory=dict)
    backlog: float = 0.0  # How many more requests the server held at its end than at its start.

    @classmethod
    def between(cls, dialect: Dialect, earlier: ServerSample, later: ServerSample) -> "Span":
        """Subtract two scrapes that the same process answered."""
        seconds = (later.time_ns - earlier.time_ns) / 1e9
        before, after = earlier.series, later.series
        grown = {
            name: max(value - before.get(name, 0.0 if dialect.lazy_counters else value), 0.0)
            for name, value in after.items()
            if name.endswith(COUNTER_ENDS)
        }
        old, new = _gauges(dialect, before), _gauges(dialect, after)
        areas = {name: (old.get(name, value) + value) / 2 * seconds for name, value in new.items()}
        peaks = {name: max(old.get(name, value), value) for name, value in new.items()}
        backlog = sum(new.get(name, 0.0) - old.get(name, 0.0) for name in ("batch", "queue"))
        return cls(dialect, seconds, seconds, grown, areas, peaks, backlog)

    def add(self, other: "Span") -> "Span":
        self.duration_s += other.duration_s
        self.seen_s += other.seen_s
        self.backlog += other.backlog
        for ours, theirs in ((self.grown, other.grown), (self.areas, other.areas)):
            for name, value in theirs.items():
                ours[name] = ours.get(name, 0.0) + value
        for name, value in other.peaks.items():
            self.peaks[name] = max(self.peaks.get(name, value), value)
        return self

    def without_buckets(self) -> "Span":
        """Keep only each histogram's sum and count, which are enough for its mean."""
        kept = (name for name in self.grown if "_bucket{" not in name or name.endswith("Inf}"))
        return replace(self, grown={name: self.grown[name] for name in kept})

    def lengths(self, which: str) -> Histogram:
        """Return the histogram of input_len or output_len."""
        return Histogram.of(self.grown, getattr(self.dialect.traffic, which))

    def times_ms(self, which: str) -> Histogram:
        """Return the histogram of ttft, tpot, itl or e2e."""
        return Histogram.of(self.grown, getattr(self.dialect.traffic, which), scale=1e3)

    def count(self, name: str) -> float | None:
        """Return a counter's increase, or None if the server does not report it."""
        is_zero = name and self.seen_s and self.dialect.lazy_counters
        return self.grown.get(name, 0.0 if is_zero else None)

    def per_second(self, count: float | None) -> float | None:
        return count / self.seen_s if count is not None and self.seen_s else None

    @property
    def requests(self) -> float | None:
        name = self.dialect.traffic.output_len
        if not name or self.count(f"{name}_sum") is None:
            return None
        return self.lengths("output_len").samples

    @property
    def fell_behind(self) -> bool:
        """Whether clearly more requests arrived than ended."""
        return self.backlog > max(BACKLOG_SHARE * (self.requests or 0.0), LEAST_BACKLOG)

    @property
    def unfinished(self) -> float:
        return sum(self.grown.get(name, 0.0) for name in self.dialect.traffic.unfinished)

    @property
    def is_idle(self) -> bool:
        traffic = self.dialect.traffic
        tokens = self.count(traffic.input_tokens) or self.count(traffic.output_tokens)
        held = self.peaks.get("batch") or self.peaks.get("queue")
        return bool(self.seen_s) and not (tokens or held or self.requests or self.unfinished)

    @property
    def tpot_ms(self) -> float | None:
        """The mean over requests, or over tokens where the server has no such histogram."""
        if mean := self.times_ms("tpot").mean or self.times_ms("itl").mean:
            return mean
        traffic = self.dialect.traffic
        seconds, tokens = self.count(traffic.decode_s), self.count(traffic.output_tokens)
        return 1e3 * seconds / tokens if seconds and tokens else None

    def use(self) -> ServerUse:
        dialect = self.dialect
        hits, asked = self.count(dialect.cached_tokens), self.count(dialect.prompt_tokens)
        preemptions = self.count(dialect.preemptions)
        return ServerUse(
            batch=self.per_second(self.areas.get("batch")),
            peak_batch=self.peaks.get("batch"),
            queue=self.per_second(self.areas.get("queue")),
            kv_usage=self.per_second(self.areas.get("kv_usage")),
            peak_kv_usage=self.peaks.get("kv_usage"),
            preemptions=None if preemptions is None else round(preemptions),
            cache_hit_share=min(hits / asked, 1.0) if hits is not None and asked else None,
        )

    def moment(self, time_s: float) -> Moment:
        use, traffic = self.use(), self.dialect.traffic
        return Moment(
            time_s=time_s,
            requests_per_s=self.per_second(self.requests),
            input_tokens_per_s=self.per_second(self.count(traffic.input_tokens)),
            output_tokens_per_s=self.per_second(self.count(traffic.output_tokens)),
            ttft_ms=self.times_ms("ttft").mean,
            tpot_ms=self.tpot_ms,
            batch=use.batch,
            queue=use.queue,
            kv_usage=use.kv_usage,
            cache_hit_share=use.cache_hit_share,
        )


def _gauges(dialect: Dialect, series: dict[str, float]) -> dict[str, float]:
    kv_usage = next((series[name] for name in dialect.kv_usage if name in series), None)
    if blocks := series.get(dialect.kv_blocks):
        kv_usage = series.get(dialect.kv_blocks_used, 0.0) / blocks
    found = {
        "batch": series.get(dialect.running),
        "queue": series.get(dialect.waiting),
        "kv_usage": kv_usage,
    }
    return {name: value for name, value in found.items() if value is not None}
