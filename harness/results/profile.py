"""Holds where the time went in a profiler trace."""

from typing import Literal

from msgspec import Struct, field


class Kernel(Struct, frozen=True, kw_only=True):
    name: str
    kernel_class: str = field(name="class")
    count: int
    time_us: float  # The sum of its durations. Kernels may overlap, so these can exceed busy_us.


class Gap(Struct, frozen=True, kw_only=True):
    """A stretch in which nothing ran."""

    at_us: float  # From the start of the span.
    time_us: float
    after: str
    before: str


class DeviceTime(Struct, frozen=True, kw_only=True):
    device: str  # As the trace numbers it.
    kernel_count: int
    busy_us: float


class TraceSummary(Struct, frozen=True, kw_only=True):
    """The time in one trace. On a CPU, the kernels are operators, counted by their self time."""

    device: Literal["gpu", "cpu"] = "gpu"
    device_name: str | None = None
    devices: tuple[DeviceTime, ...] = ()  # Only where there are several GPUs.
    kernel_count: int
    kernel_time_us: float
    busy_us: float  # The union of kernels, copies and memsets. Of several GPUs, the mean.
    span_us: float  # From the first of them to the last.
    kernels: tuple[Kernel, ...]  # Longest first.
    # Adds up to busy_us: where two kernels overlap, the time belongs to the one that began first.
    class_time_us: dict[str, float]
    gaps: tuple[Gap, ...] = ()  # The largest few.
    graph_share: float | None = None  # Of kernel time: launched by a CUDA or HIP graph.
    tensor_core_share: float | None = None  # Of kernel time: in kernels known to use them.
    flash_attention: bool = False
    output_tokens: int | None = None  # Generated during the trace, where it says.
    damaged_events: int = 0  # Left out because their start or duration is impossible.


class Profile(Struct, frozen=True, kw_only=True):
    """One engine's profiled window. It carries no throughput: the profiler distorts that."""

    engine: str
    workload: str
    concurrency: int | None
    rate: float | None = None
    trace: str  # Relative to the run folder.
    output_tokens: int | None
    batch: float | None = None  # Mean requests that were streaming, as the client saw them.
    summary: TraceSummary
