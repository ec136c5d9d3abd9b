"""Computes a cell's batch size, queue and KV usage from the scrapes of /metrics."""

from collections.abc import Callable, Iterable

from harness.engines.registry import dialects
from harness.results.telemetry import ServerUse
from harness.telemetry.rows import Samples, ServerSample
from harness.telemetry.series import Series


class ServerSeries:
    def __init__(self, samples: Samples) -> None:
        self._rows = samples.of(ServerSample)
        self._window = samples.start_ns, samples.end_ns
        self._names = {name for row in self._rows for name in row.series}
        self._dialect = max(dialects(), key=lambda dialect: len(dialect.names & self._names))

    def use(self) -> ServerUse:
        dialect, running, kv_usage = self._dialect, self.running(), self._kv_usage()
        preemptions = self._counter(dialect.preemptions).increase()
        acceptance_rate, tokens_per_step = self._speculation()
        return ServerUse(
            batch=_first_known([self._counted_batch(), running.mean()]),
            peak_batch=running.peak(),
            queue=_first_known(
                [self._per_second(dialect.waiting_s), self._named(dialect.waiting).mean()]
            ),
            kv_usage=kv_usage.mean(),
            peak_kv_usage=kv_usage.peak(),
            preemptions=None if preemptions is None else round(preemptions),
            cache_hit_share=_ratio(
                self._counter(dialect.cached_tokens), self._counter(dialect.prompt_tokens)
            ),
            acceptance_rate=acceptance_rate,
            tokens_per_step=tokens_per_step,
            counters=self._own_counters(),
        )

    def running(self) -> Series:
        return self._named(self._dialect.running)

    def profiling(self) -> bool:
        return any(row.series.get(self._dialect.profiling) for row in self._rows)

    def reasons(self, use: ServerUse, too_short: str) -> dict[str, str]:
        if not self._rows:
            return {"server": too_short}
        dialect = self._dialect
        # The series behind each figure, to tell a server that lacks it from too short a cell.
        behind = {
            "batch": (dialect.running,),
            "peak_batch": (dialect.running,),
            "queue": (dialect.waiting,),
            "kv_usage": (*dialect.kv_usage, dialect.kv_blocks_used),
            "peak_kv_usage": (*dialect.kv_usage, dialect.kv_blocks_used),
            "preemptions": (dialect.preemptions,),
            "cache_hit_share": (dialect.cached_tokens,),
        }
        return {
            f"server.{figure}": (
                "There are too few scrapes of /metrics around this cell to compute it."
                if self._names.intersection(sources)
                else "The server does not report it."
            )
            for figure, sources in behind.items()
            if getattr(use, figure) is None
        }

    def _counted_batch(self) -> float | None:
        """Return the mean batch size from counters, which is exact even in a short cell."""
        steps, mean = self._dialect.steps, self._dialect.batch_mean
        busy_slots = self._derived(lambda series: series[steps] * series[mean])
        return _first_known(
            [
                _ratio(self._named(self._dialect.batch_sum), self._named(steps)),
                self._per_second(self._dialect.running_s),
                _ratio(busy_slots, self._named(steps)),
            ]
        )

    def _speculation(self) -> tuple[float | None, float | None]:
        dialect = self._dialect
        accepted = self._named(dialect.accepted_tokens)
        if (per_draft := _ratio(accepted, self._named(dialect.drafts))) is not None:
            return _ratio(accepted, self._named(dialect.drafted_tokens)), 1 + per_draft
        # The gauges are there, at 0, even when it does not speculate.
        per_step = self._named(dialect.tokens_per_step).mean()
        return (self._named(dialect.acceptance_rate).mean(), per_step) if per_step else (None, None)

    def _per_second(self, name: str) -> float | None:
        """Return the mean number of requests in a state from their seconds in it (Little's law)."""
        series = self._named(name)
        seconds = series.increase()
        return seconds / series.duration_s if seconds else None

    def _kv_usage(self) -> Series:
        used, total = self._dialect.kv_blocks_used, self._dialect.kv_blocks
        if used not in self._names:
            return self._named(*self._dialect.kv_usage)
        return self._derived(lambda series: series[used] / series[total])

    def _own_counters(self) -> dict[str, float]:
        counters = {}
        for name in sorted(filter(self._dialect.is_counter, self._names)):
            series = self._named(name)
            is_counter = name.endswith("_total") and name != self._dialect.kv_blocks
            value = series.increase() if is_counter else series.mean()
            if value is not None:
                bare = name.removesuffix("_total") if is_counter else name
                counters[bare.removeprefix(self._dialect.counter_prefix)] = value
        return counters

    def _counter(self, name: str) -> Series:
        if self._dialect.lazy_counters:
            return self._derived(lambda series: series.get(name, 0.0))
        return self._named(name)

    def _named(self, *names: str) -> Series:
        name = next((name for name in names if name in self._names), "")
        return self._derived(lambda series: series[name])

    def _derived(self, formula: Callable[[dict[str, float]], float]) -> Series:
        def value(row: ServerSample) -> float | None:
            try:
                return formula(row.series)
            except (KeyError, ZeroDivisionError):
                return None

        return Series(((row.time_ns, value(row)) for row in self._rows), *self._window)


def _ratio(part: Series, whole: Series) -> float | None:
    numerator, denominator = part.increase(), whole.increase()
    return numerator / denominator if numerator is not None and denominator else None


def _first_known(values: Iterable[float | None]) -> float | None:
    return next((value for value in values if value is not None), None)
