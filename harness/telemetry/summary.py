"""Computes a cell's telemetry figures from its samples, with no I/O."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

import msgspec
import numpy as np

from harness.results.telemetry import GpuUse, HostUse, ProcessUse, Telemetry, Timeline
from harness.telemetry.rows import (
    GpuSample,
    GpuTenancy,
    HostSample,
    Missing,
    ProcessSample,
    Profiler,
    Samples,
)
from harness.telemetry.series import Series
from harness.telemetry.server_summary import ServerSeries

# NVML's reasons for low clocks: hardware slowdown, two thermal slowdowns, and the power brake.
THROTTLED = 0x08 | 0x20 | 0x40 | 0x80
POWER_CAPPED = 0x04
TIMELINE_POINTS = 60
ACTIVITIES = ("sm_activity", "tensor_activity", "dram_activity")


def summarise(samples: Samples, output_tokens: int | None) -> Telemetry:
    devices = _used_devices(samples)
    server = ServerSeries(samples)
    telemetry = Telemetry(
        gpu=_gpu_use(devices, output_tokens),
        processes=tuple(_process_use(samples)),
        host=_host_use(samples),
        server=server.use(),
        profiler="its torch profiler" if server.profiling() else _profiler(samples),
    )
    return msgspec.structs.replace(telemetry, unavailable=_unavailable(telemetry, samples))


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
    return HostUse(cores=rows[0].cores, busy_cores=busy, others_cores=max(busy - own, 0.0))


def _profiler(samples: Samples) -> str | None:
    return next((row.name for row in samples.of(Profiler)), None)


def _unavailable(telemetry: Telemetry, samples: Samples) -> dict[str, str]:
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
    if whole := ServerSeries(samples).reasons(telemetry.server, too_short):
        return reasons | ({"server": told["server"]} if "server" in told else whole)
    return reasons
