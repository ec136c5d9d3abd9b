"""Samples the GPUs that the engine uses, through NVML."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
import pynvml

from harness.devices.nvidia import installed_gpus, within_reach
from harness.engines.process import family
from harness.telemetry.processes import NOT_LOCAL, environment_of
from harness.telemetry.rows import (
    ACTIVITY_LAG_S,
    GpuSample,
    GpuTenancy,
    Missing,
    Row,
    SamplingTarget,
    UnavailableError,
)

PERIOD_S = 0.15
GPM_SHORTEST_S = 0.11  # NVML wants a pair of samples to lie over 100 ms apart.
GPM_METRICS = {"busy": 1, "sm_activity": 2, "tensor_activity": 5, "dram_activity": 10}
QUIET = 0.02


class Gpm:
    """Reads the activity between two samples from GPU performance monitoring (Hopper and later)."""

    def __init__(self, handle: Any) -> None:
        if not pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        self._handle = handle
        self._earlier, self._later = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
        pynvml.nvmlGpmSampleGet(handle, self._earlier)
        self._taken = time.monotonic()

    def since_last(self) -> dict[str, float]:
        time.sleep(max(0.0, self._taken + GPM_SHORTEST_S - time.monotonic()))
        pynvml.nvmlGpmSampleGet(self._handle, self._later)
        self._taken = time.monotonic()
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        query.numMetrics = len(GPM_METRICS)
        query.sample1, query.sample2 = self._earlier, self._later
        for slot, metric_id in enumerate(GPM_METRICS.values()):
            query.metrics[slot].metricId = metric_id
        self._earlier, self._later = self._later, self._earlier
        pynvml.nvmlGpmMetricsGet(query)
        return {
            name: round(min(metric.value / 100, 1.0), 4)
            for name, metric in zip(GPM_METRICS, query.metrics, strict=False)
            if metric.nvmlReturn == pynvml.NVML_SUCCESS and metric.value >= 0  # NaN is not.
        }

    def close(self) -> None:
        pynvml.nvmlGpmSampleFree(self._earlier)
        pynvml.nvmlGpmSampleFree(self._later)


class Device:
    """Reads one GPU. An unsupported counter reads None, and `missing` holds NVML's reason."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.missing: dict[str, str] = {}
        self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        self._gpm: Gpm | None = None
        self._opened_us = time.time_ns() // 1000  # NVML stamps its samples with the wall clock.

    def open_gpm(self) -> None:
        self._gpm = self._ask("activity", Gpm)

    def activity(self) -> dict[str, float]:
        gpm = self._gpm
        return (gpm and self._ask("activity", lambda _: gpm.since_last())) or {}

    def read(self) -> GpuSample:
        activity = self.activity()
        time_ns = time.monotonic_ns()
        rates = self._ask("utilisation", pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._ask("memory_bytes", pynvml.nvmlDeviceGetMemoryInfo)
        power_mw = self._ask("power_w", pynvml.nvmlDeviceGetPowerUsage)
        energy_mj = self._ask("energy_j_per_token", pynvml.nvmlDeviceGetTotalEnergyConsumption)
        clock = self._ask("sm_clock_mhz", pynvml.nvmlDeviceGetClockInfo, pynvml.NVML_CLOCK_SM)
        reasons = self._ask("throttled_share", _clock_reasons)
        return GpuSample(
            time_ns=time_ns,
            index=self.index,
            utilisation=None if rates is None else rates.gpu / 100,
            memory_bytes=None if memory is None else memory.used,
            power_w=None if power_mw is None else power_mw / 1000,
            sm_clock_mhz=clock,
            clock_reasons=reasons,
            energy_j=None if energy_mj is None else energy_mj / 1000,
            **activity,
        )

    def pids(self) -> set[int]:
        try:
            return {each.pid for each in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)}
        except pynvml.NVMLError:
            return set()

    def utilisation_by(self, pids: set[int]) -> float | None:
        if not pids:
            return 0.0
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, self._opened_us)
        except pynvml.NVMLError:
            return None
        shares = [each.smUtil / 100 for each in samples or () if each.pid in pids]
        return float(max((share for share in shares if share <= 1), default=0.0))

    def close(self) -> None:
        if self._gpm:
            with contextlib.suppress(pynvml.NVMLError):
                self._gpm.close()

    def _ask(self, what: str, call: Callable[..., Any], *arguments: int) -> Any:
        try:
            return call(self._handle, *arguments)
        except pynvml.NVMLError as error:
            self.missing[what] = f"NVML: {error}."
            return None


class GpuSource:
    period_s = PERIOD_S

    def __init__(self, target: SamplingTarget, engine: list[psutil.Process]) -> None:
        if not engine:
            raise UnavailableError(NOT_LOCAL)
        try:
            pynvml.nvmlInit()  # Never shut down, so that the next cell does not wait for it.
        except pynvml.NVMLError as error:
            raise UnavailableError(f"No NVIDIA driver was found ({error}).") from None
        self._run_pid, self._engine_pids = target.run_pid, {process.pid for process in engine}
        installed = installed_gpus()
        devices = {gpu.index: Device(gpu.index) for gpu in installed}
        self._devices = [each for each in devices.values() if each.pids() & self._engine_pids]
        self._confirmed = bool(self._devices)
        # In a container or a sandbox NVML lists other ids than ours, or none. Then we watch
        # every GPU that the engine can see, and the summary keeps those that worked.
        if not self._confirmed and _may_use_cuda(engine, started=target.pid is not None):
            indexes = {gpu.index for gpu in within_reach(installed, environment_of(engine[0]))}
            self._devices = [devices[index] for index in sorted(indexes)]
        if not self._devices:
            raise UnavailableError("The engine does not use a GPU of this machine.")
        self._busy_before: dict[int, float | None] = {}

    def first(self) -> Iterator[Row]:
        for device in self._devices:
            device.open_gpm()
        for device in self._devices:
            sample = device.read()
            if (sample.sm_activity or 0.0) >= QUIET:  # The warm-up may still be showing.
                time.sleep(ACTIVITY_LAG_S)
                device.activity()
                sample = device.read()
            self._busy_before[device.index] = sample.sm_activity
            yield sample

    def sample(self) -> Iterator[Row]:
        return (device.read() for device in self._devices)

    def last(self) -> Iterator[Row]:
        yield from self.sample()
        if any(before is not None for before in self._busy_before.values()):
            time.sleep(ACTIVITY_LAG_S)
            yield from self.sample()
        for device in self._devices:
            others = self._others_activity(device)
            yield GpuTenancy(index=device.index, confirmed=self._confirmed, others_activity=others)
            for what, reason in device.missing.items():
                yield Missing(what=f"gpu.{what}", reason=reason)
            device.close()

    def _others_activity(self, device: Device) -> float | None:
        """Return how much other programs computed on this GPU. Holding memory is ignored."""
        signs = [self._busy_while_idle(device)]
        if self._confirmed:
            ours = self._engine_pids | {process.pid for process in family(self._run_pid)}
            signs.append(device.utilisation_by(device.pids() - ours))
        return max((sign for sign in signs if sign is not None), default=None)

    def _busy_while_idle(self, device: Device) -> float | None:
        """Return the lower of the SM activity before and after the load.

        Activity on only one side may be the end of the engine's own work.
        """
        before = self._busy_before[device.index]
        if before is None or before < QUIET:
            return before
        return min(before, device.activity().get("sm_activity", 0.0))


def _clock_reasons(handle: Any) -> int:
    """Read what holds the clocks down. Drivers before 535 have only the older call."""
    try:
        return int(pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
        return int(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))


def _may_use_cuda(engine: list[psutil.Process], *, started: bool) -> bool:
    """Return whether the engine has loaded libcuda, which a tunnel or a CPU build has not."""
    maps = ""
    for process in engine:
        with contextlib.suppress(OSError):
            maps += Path(f"/proc/{process.pid}/maps").read_text(errors="replace")
    return "libcuda.so" in maps if ".so" in maps else started
