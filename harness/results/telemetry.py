"""Holds what the device, the engine's processes and the server reported during one cell."""

from msgspec import Struct, field


class GpuUse(Struct, frozen=True, kw_only=True):
    """Means over the cell. Shares run from 0 to 1."""

    count: int = 0  # GPUs that the engine used. Shares are their mean, and the rest their sum.
    utilisation: float | None = None  # The share of the time in which any kernel ran.
    sm_activity: float | None = None
    tensor_activity: float | None = None
    dram_activity: float | None = None
    memory_bytes: int | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    throttled_share: float | None = None  # Slowed by heat or by the hardware's own brake.
    power_capped_share: float | None = None  # Held at its power limit, as under any heavy load.
    energy_j_per_token: float | None = None
    others_activity: float | None = None  # How busy programs outside the run kept it.


class ProcessUse(Struct, frozen=True, kw_only=True):
    name: str
    cpu_cores: float
    busiest_thread_cores: float
    memory_bytes: int
    front_end: bool = False  # It answers HTTP requests.


class HostUse(Struct, frozen=True, kw_only=True):
    """The cores that the run may use, and who used them."""

    cores: int
    busy_cores: float
    others_cores: float  # Programs outside the run, and the hypervisor.
    quota_cores: float | None = None  # A container's limit on the run's CPU time.
    throttled_share: float | None = None  # Of the scheduling periods: the run used up that quota.


class ServerUse(Struct, frozen=True, kw_only=True):
    batch: float | None = None  # The engine's own mean running count.
    peak_batch: float | None = None
    queue: float | None = None
    kv_usage: float | None = None
    peak_kv_usage: float | None = None
    preemptions: int | None = None
    cache_hit_share: float | None = None
    acceptance_rate: float | None = None  # Of drafted tokens, in speculative decoding.
    tokens_per_step: float | None = None
    accepted_tokens: int | None = None
    # The reference engine's other series: a counter's increase, or a gauge's mean.
    counters: dict[str, float] = field(default_factory=dict)


class Telemetry(Struct, frozen=True, kw_only=True):
    gpu: GpuUse = GpuUse()
    processes: tuple[ProcessUse, ...] = ()
    host: HostUse | None = None
    server: ServerUse = field(default_factory=ServerUse)
    profiler: str | None = None  # A profiler that was attached to the engine.
    unavailable: dict[str, str] = field(default_factory=dict)  # What is None, and why.


class DeviceRates(Struct, frozen=True, kw_only=True):
    device: str
    is_gpu: bool
    bytes_per_s: float
    flops_per_s: float  # In the dtype that they are for.
    narrow_flops_per_s: dict[str, float] = field(default_factory=dict)  # By arithmetic, if known.


class Ceiling(Struct, frozen=True, kw_only=True):
    """An estimate of the most that the device could do with this cell's work."""

    output_tokens_per_s: float
    share: float
    bandwidth_utilisation: float
    flop_utilisation: float
    cache_read_share: float | None = None  # Of the bytes read: KV and state, and not weights.
    tokens_per_step: float = 1  # As counted for each stream. It is more with speculation.
    note: str | None = None


class Timeline(Struct, frozen=True, kw_only=True):
    """A cell's samples, thinned for a chart. Times count from the start of the load."""

    time_s: tuple[float, ...] = ()
    batch: tuple[float | None, ...] = ()
    gpu_utilisation: tuple[float | None, ...] = ()
    sm_activity: tuple[float | None, ...] = ()
