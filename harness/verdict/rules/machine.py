"""Rules that check that the machine was neither shared nor slowed during a cell."""

from harness.results.findings import Finding, Severity
from harness.results.telemetry import Telemetry
from harness.thresholds import (
    MAX_OTHERS_CPU_SHARE,
    MAX_OTHERS_GPU_ACTIVITY,
    MAX_THROTTLED_SHARE,
    MIN_FREE_CORES,
    MIN_FREE_CPU_SHARE,
)


def machine_findings(telemetry: Telemetry | None) -> list[Finding]:
    if telemetry is None:
        return []
    rules = (cpu_contention, cpu_throttled, gpu_throttled, gpu_shared, profiler_on)
    return [finding for rule in rules if (finding := rule(telemetry))]


def cpu_contention(telemetry: Telemetry) -> Finding | None:
    """Flag other programs that took much of the CPU and left little of it free."""
    host = telemetry.host
    if host is None or host.others_cores < MAX_OTHERS_CPU_SHARE * host.cores:
        return None
    if host.cores - host.busy_cores >= max(MIN_FREE_CORES, MIN_FREE_CPU_SHARE * host.cores):
        return None
    return Finding(
        code="cpu_contention",
        severity=Severity.SUSPECT,
        message=f"Other programs used {host.others_cores:.1f} of the {host.cores} cores.",
        advice="Stop them, or run on a quiet machine.",
    )


def cpu_throttled(telemetry: Telemetry) -> Finding | None:
    """Flag a container that used up its CPU quota, which stops the engine and the client alike."""
    host = telemetry.host
    if host is None or (share := host.throttled_share or 0.0) <= MAX_THROTTLED_SHARE:
        return None
    return Finding(
        code="cpu_throttled",
        severity=Severity.SUSPECT,
        message=f"The container's CPU quota of {host.quota_cores:g} cores stopped the run in "
        f"{share:.0%} of the scheduling periods.",
        advice="Raise the container's CPU limit, or give the engine fewer threads.",
    )


def gpu_throttled(telemetry: Telemetry) -> Finding | None:
    """Flag a GPU slowed by heat or a hardware brake. The power cap is normal under load."""
    share = telemetry.gpu.throttled_share
    if share is None or share <= MAX_THROTTLED_SHARE:
        return None
    return Finding(
        code="gpu_throttled",
        severity=Severity.SUSPECT,
        message=f"Heat or a hardware brake slowed the GPU for {share:.0%} of the time.",
        advice="Check its cooling and power supply: nvidia-smi -q -d PERFORMANCE,TEMPERATURE.",
    )


def gpu_shared(telemetry: Telemetry) -> Finding | None:
    activity = telemetry.gpu.others_activity
    if activity is None or activity <= MAX_OTHERS_GPU_ACTIVITY:
        return None
    return Finding(
        code="gpu_shared",
        severity=Severity.SUSPECT,
        message=f"Work that this run did not ask for kept the GPU {activity:.0%} busy.",
        advice="Find it with nvidia-smi, or pick a free GPU with CUDA_VISIBLE_DEVICES.",
    )


def profiler_on(telemetry: Telemetry) -> Finding | None:
    """Flag an attached profiler, which adds work to every kernel launch."""
    if telemetry.profiler is None:
        return None
    return Finding(
        code="profiler_on",
        severity=Severity.INVALID,
        message=f"The engine ran under {telemetry.profiler}.",
        advice="Measure without it. `bench --profile` profiles in a pass after the timed cells.",
    )
