"""Computes a cell's telemetry figures from its samples, with no I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

import msgspec
import numpy as np

from harness.engines.registry import dialects
from harness.results.telemetry import GpuUse, HostUse, ProcessUse, ServerUse, Telemetry, Timeline
from harness.telemetry.rows import (
    ACTIVITY_LAG_S,
    GpuSample,
    GpuTenancy,
    HostSample,
    Missing,
    ProcessSample,
    Profiler,
    Samples,
    ServerSample,
)

# NVML's reasons for low clocks: hardware slowdown, two thermal slowdowns, and the power brake.
THROTTLED = 0x08 | 0x20 | 0x40 | 0x80
POWER_CAPPED = 0x04
TIMELINE_POINTS = 60
ACTIVITIES = ("sm_activity", "tensor_activity", "dram_activity")


class Series:
    """The samples of one value. Each method returns None if there are too few of them."""

    def __init__(
        self, points: Iterable[tuple[int, float | None]], start_ns: int, end_ns: int
    ) -> None:
        known = [(time_ns, value) for time_ns, value in points if value is not None]
        self.times_s = np.array([(time_ns - start_ns) / 1e9 for time_ns, _ in known])
        self.values = np.array([value for _, value in known], dtype=float)
        self.duration_s = max(end_ns - start_ns, 1) / 1e9
        self._inside = (self.times_s >= 0) & (self.times_s <= self.duration_s)
        # The last sample before the load and the first after it, or the nearest that there are.
        self._before = max(int(np.searchsorted(self.times_s, 0, side="right")) - 1, 0)
        self._after = min(int(np.searchsorted(self.times_s, self.duration_s)), len(known) - 1)

    def mean(self) -> float | None:
        """Return a gauge's mean, weighted by time because the samples thin out during a cell."""
        times_s = self.times_s[self._inside]
        if not times_s.size:
            return None
        edges = [0.0, *((times_s[1:] + times_s[:-1]) / 2), self.duration_s]
        return float(np.average(self.values[self._inside], weights=np.diff(edges)))

    def peak(self) -> float | None:
        return float(self.values[self._inside].max()) if self._inside.any() else None

    def increase(self) -> float | None:
        """Return a counter's increase across the load, or None if a restart reset it."""
        if self._after <= self._before:
            return None
        increase = float(self.values[self._after] - self.values[self._before])
        return increase if increase >= 0 else None

    def rate(self) -> float | None:
        """Return the increase per second of a counter that also moves outside the load."""
        increase = self.increase()
        if increase is None:
            return None
        return increase / float(self.times_s[self._after] - self.times_s[self._before])

    def activity(self) -> float | None:
        """Return the load's mean activity, from shares that each cover the preceding interval.

        The shares lag behind the work, and the first and last reach beyond the load. Their activity
        still belongs to it, and averaging over their whole length would make a short cell look
        idle.
        """
        if self._after <= self._before:
            return None
        end = int(np.searchsorted(self.times_s, self.duration_s + ACTIVITY_LAG_S)) + 1
        lengths_s = np.diff(self.times_s[self._before : end])
        active_s = float(lengths_s @ self.values[self._before + 1 : end])
        return min(active_s / self.duration_s, 1.0)


class ServerSeries:
    """Computes the batch size, the queue and KV usage from the scrapes of /metrics."""

    def __init__(self, samples: Samples) -> None:
        self._rows = samples.of(ServerSample)
        self._window = samples.start_ns, samples.end_ns
        self._names = {name for row in self._rows for name in row.series}
        self._dialect = max(dialects(), key=lambda dialect: len(dialect.names & self._names))

    def use(self) -> ServerUse:
        dialect, running, kv_usage = self._dialect, self.running(), self._kv_usage()
        preemptions = self._counter(dialect.preemptions).increase()
        acceptance_rate, tokens_per_step = self._speculation()
        accepted = self._named(dialect.accepted_tokens).increase()
        return ServerUse(
            batch=_first_known(self._counted_batch(), running.mean()),
            peak_batch=running.peak(),
            queue=_first_known(
                self._per_second(dialect.waiting_s), self._named(dialect.waiting).mean()
            ),
            kv_usage=kv_usage.mean(),
            peak_kv_usage=kv_usage.peak(),
            preemptions=None if preemptions is None else round(preemptions),
            cache_hit_share=_ratio(
                self._counter(dialect.cached_tokens), self._counter(dialect.prompt_tokens)
            ),
            acceptance_rate=acceptance_rate,
            tokens_per_step=tokens_per_step,
            accepted_tokens=None if accepted is None else round(accepted),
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
            _ratio(self._named(self._dialect.batch_sum), self._named(steps)),
            self._per_second(self._dialect.running_s),
            _ratio(busy_slots, self._named(steps)),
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


def summarise(samples: Samples, output_tokens: int | None) -> Telemetry:
    devices = _used_devices(samples)
    server = ServerSeries(samples)
    attached = next((row.name for row in samples.of(Profiler)), None)
    telemetry = Telemetry(
        gpu=_gpu_use(devices, output_tokens),
        processes=tuple(_process_use(samples)),
        host=_host_use(samples),
        server=server.use(),
        profiler="its torch profiler" if server.profiling() else attached,
    )
    return msgspec.structs.replace(telemetry, unavailable=_unavailable(telemetry, samples, server))


def timeline(samples: Samples) -> Timeline | None:
    devices = _used_devices(samples)
    batch = ServerSeries(samples).running()
    if not devices and batch.peak() is None:
        return None
    duration_s = batch.duration_s
    count = int(np.clip(duration_s / 0.1, 2, TIMELINE_POINTS))
    times_s = [duration_s * (index + 0.5) / count for index in range(count)]

    def line(parts: list[Series]) -> tuple[float | None, ...]:
        known = [part for part in parts if part.peak() is not None]
        if not known:
            return (None,) * count
        lines = [np.interp(times_s, part.times_s, part.values) for part in known]
        return tuple(round(float(value), 3) for value in np.mean(lines, axis=0))

    return Timeline(
        time_s=tuple(round(time_s, 3) for time_s in times_s),
        batch=line([batch]),
        gpu_utilisation=line([device.busy_series() for device in devices]),
        sm_activity=line([device.series("sm_activity") for device in devices]),
    )


def cost_per_million_tokens(
    price_per_hour: float | None, telemetry: Telemetry | None, output_tokens_per_s: float | None
) -> float | None:
    """Return the cost per 1M output tokens, given the price of one GPU.

    A server whose GPUs we cannot see counts as having one.
    """
    if price_per_hour is None or not output_tokens_per_s:
        return None
    gpu_count = max(telemetry.gpu.count if telemetry else 1, 1)
    return price_per_hour * gpu_count / 3600 / output_tokens_per_s * 1e6


class _Device:
    def __init__(self, samples: Samples, index: int) -> None:
        self._rows = [row for row in samples.of(GpuSample) if row.index == index]
        self._window = samples.start_ns, samples.end_ns
        tenancies = (row for row in samples.of(GpuTenancy) if row.index == index)
        self.tenancy = next(tenancies, GpuTenancy(index=index, confirmed=False))

    def series(self, name: str) -> Series:
        return Series(((row.time_ns, getattr(row, name)) for row in self._rows), *self._window)

    def held_by(self, reasons: int) -> float | None:
        known = [(row.time_ns, row.clock_reasons) for row in self._rows]
        points = ((at, float(bool(mask & reasons))) for at, mask in known if mask is not None)
        return Series(points, *self._window).mean()

    def _gpm_knows_busy(self) -> bool:
        """Return whether GPM's busy share is plausible: no lower than the SMs' activity."""
        busy = self.series("busy").activity()
        return bool(busy and busy >= 0.9 * (self.series("sm_activity").activity() or 0.0))

    def busy_series(self) -> Series:
        return self.series("busy" if self._gpm_knows_busy() else "utilisation")

    def utilisation(self) -> float | None:
        series = self.busy_series()
        return series.activity() if self._gpm_knows_busy() else series.mean()

    def power_w(self) -> float | None:
        """Return the mean power, from the energy counter if possible, as the gauge lags."""
        return self.series("energy_j").rate() or self.series("power_w").mean()

    def worked(self) -> bool:
        return bool(self.series("utilisation").peak() or (self.utilisation() or 0.0) > 0.01)


def _used_devices(samples: Samples) -> list[_Device]:
    indexes = sorted({row.index for row in samples.of(GpuSample)})
    devices = [_Device(samples, index) for index in indexes]
    return [device for device in devices if device.tenancy.confirmed or device.worked()]


def _gpu_use(devices: list[_Device], output_tokens: int | None) -> GpuUse:
    def over(
        combine: Callable[[list[float]], float], figure: Callable[[_Device], float | None]
    ) -> float | None:
        known = [value for value in map(figure, devices) if value is not None]
        return combine(known) if known else None

    memory_bytes = over(sum, lambda device: device.series("memory_bytes").peak())
    energy_j = over(sum, lambda device: device.series("energy_j").increase())
    return GpuUse(
        count=len(devices),
        utilisation=over(fmean, _Device.utilisation),
        sm_activity=over(fmean, lambda device: device.series("sm_activity").activity()),
        tensor_activity=over(fmean, lambda device: device.series("tensor_activity").activity()),
        dram_activity=over(fmean, lambda device: device.series("dram_activity").activity()),
        memory_bytes=None if memory_bytes is None else int(memory_bytes),
        power_w=over(sum, _Device.power_w),
        sm_clock_mhz=over(fmean, lambda device: device.series("sm_clock_mhz").mean()),
        throttled_share=over(max, lambda device: device.held_by(THROTTLED)),
        power_capped_share=over(max, lambda device: device.held_by(POWER_CAPPED)),
        energy_j_per_token=energy_j / output_tokens if energy_j and output_tokens else None,
        others_activity=over(max, lambda device: device.tenancy.others_activity),
    )


def _process_use(samples: Samples) -> Iterable[ProcessUse]:
    by_pid: dict[int, list[ProcessSample]] = defaultdict(list)
    for row in samples.of(ProcessSample):
        by_pid[row.pid].append(row)

    def cores(points: Iterable[tuple[int, float]]) -> float | None:
        series = Series(points, samples.start_ns, samples.end_ns)
        used_s = series.increase()
        return None if used_s is None else used_s / series.duration_s

    for rows in by_pid.values():
        total = cores((row.time_ns, row.cpu_s) for row in rows)
        if total is None:
            continue
        threads = [
            cores((row.time_ns, row.thread_cpu_s.get(thread, 0.0)) for row in rows) or 0.0
            for thread in {thread for row in rows for thread in row.thread_cpu_s}
        ]
        yield ProcessUse(
            name=rows[0].name,
            cpu_cores=total,
            busiest_thread_cores=min(max(threads, default=0.0), 1.0),
            memory_bytes=max(row.memory_bytes for row in rows),
            front_end=rows[0].front_end,
        )


def _host_use(samples: Samples) -> HostUse | None:
    rows, window = samples.of(HostSample), (samples.start_ns, samples.end_ns)
    busy = Series(((row.time_ns, row.busy_s) for row in rows), *window).rate()
    own = Series(((row.time_ns, row.own_s) for row in rows), *window).rate()
    if busy is None or own is None:
        return None
    return HostUse(
        cores=rows[0].cores,
        busy_cores=busy,
        others_cores=max(busy - own, 0.0),
        quota_cores=rows[0].quota_cores,
        throttled_share=_ratio(
            Series(((row.time_ns, row.throttled_periods) for row in rows), *window),
            Series(((row.time_ns, row.periods) for row in rows), *window),
        ),
    )


def _unavailable(telemetry: Telemetry, samples: Samples, server: ServerSeries) -> dict[str, str]:
    """Return a reason for each missing figure, or one for a whole missing group."""
    told = {row.what: row.reason for row in samples.of(Missing)}
    too_short = told.get("sampler", "The cell ended before a sample fell inside it.")
    told |= {f"gpu.{name}": told["gpu.activity"] for name in ACTIVITIES if "gpu.activity" in told}
    reasons = {}
    if not telemetry.processes:
        reasons["processes"] = told.get("processes", too_short)
    if telemetry.host is None:
        reasons["host"] = told.get("host", too_short)
    if not telemetry.gpu.count:
        idle = "No GPU of this machine worked during the cell."
        reasons["gpu"] = told.get("gpu", told.get("sampler", idle))
    else:
        told.setdefault("gpu.others_activity", "NVML cannot attribute GPU work to processes here.")
        told.setdefault("gpu.power_capped_share", told.get("gpu.throttled_share", too_short))
        for name, value in msgspec.structs.asdict(telemetry.gpu).items():
            if value is None:
                reasons[f"gpu.{name}"] = told.get(f"gpu.{name}", too_short)
    if whole := server.reasons(telemetry.server, too_short):
        return reasons | ({"server": told["server"]} if "server" in told else whole)
    return reasons


def _ratio(part: Series, whole: Series) -> float | None:
    numerator, denominator = part.increase(), whole.increase()
    return numerator / denominator if numerator is not None and denominator else None


def _first_known(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)
