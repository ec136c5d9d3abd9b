"""Defines what the collector is told to watch, and its rows, which telemetry.jsonl stores."""

from collections.abc import Callable
from pathlib import Path
from typing import Self, TypeVar

import msgspec
from msgspec import Struct

from harness.engines.prometheus_names import Dialect
from tokendyno_errors import UsageError

FORMAT = 1
FILE_NAME = "telemetry.jsonl"
ACTIVITY_LAG_S = 0.2  # On an H200, GPM's counters show work 0.10 to 0.16 s after it ran.


class SamplingTarget(Struct, frozen=True, kw_only=True):
    pid: int | None  # None for a server that someone else started.
    url: str
    headers: dict[str, str]
    dialects: tuple[Dialect, ...]
    run_pid: int  # The harness. Nothing below it counts as another program.


class UnavailableError(Exception):
    """A source has nothing to give. The message is the reason that the results show."""


class _Row(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="row"):
    pass


class Header(_Row, frozen=True, kw_only=True, tag="header"):
    format: int
    start_ns: int  # The timed load, on the clock of the rows.
    end_ns: int


class GpuSample(_Row, frozen=True, kw_only=True, tag="gpu"):
    time_ns: int
    index: int
    utilisation: float | None = None  # NVML's own, which trails by up to a second.
    memory_bytes: int | None = None
    power_w: float | None = None
    sm_clock_mhz: int | None = None
    clock_reasons: int | None = None  # NVML's bit mask of what holds the clocks down.
    energy_j: float | None = None  # Since the driver was loaded.
    # GPM's shares of the time since this GPU's previous sample.
    busy: float | None = None
    sm_activity: float | None = None
    tensor_activity: float | None = None
    dram_activity: float | None = None


class GpuTenancy(_Row, frozen=True, kw_only=True, tag="tenancy"):
    index: int
    confirmed: bool  # NVML listed one of the engine's processes on it.
    others_activity: float | None = None


class ProcessSample(_Row, frozen=True, kw_only=True, tag="process"):
    time_ns: int
    pid: int
    name: str
    front_end: bool
    memory_bytes: int
    cpu_s: float
    thread_cpu_s: dict[int, float]  # Since sampling began, for the threads that used any.


class HostSample(_Row, frozen=True, kw_only=True, tag="host"):
    time_ns: int
    cores: int
    busy_s: float
    own_s: float  # The run's part of it: engines, client and sampler.
    # A container's CPU quota, and the counts of scheduling periods that it has had.
    quota_cores: float | None = None
    periods: int | None = None
    throttled_periods: int | None = None


class ServerSample(_Row, frozen=True, kw_only=True, tag="server"):
    time_ns: int
    series: dict[str, float]
    started_s: float | None = None  # When the process that answered was started, if it tells.


class Profiler(_Row, frozen=True, kw_only=True, tag="profiler"):
    name: str


class Missing(_Row, frozen=True, kw_only=True, tag="missing"):
    what: str
    reason: str


class Done(_Row, frozen=True, kw_only=True, tag="turn"):
    """Confirms that the collector has carried out the last order. It is never stored."""


Row = (
    Header
    | GpuSample
    | GpuTenancy
    | ProcessSample
    | HostSample
    | ServerSample
    | Profiler
    | Missing
    | Done
)
AnyRow = TypeVar("AnyRow", bound=_Row)

decode_row: Callable[[bytes], Row] = msgspec.json.Decoder(Row).decode


def encode_row(row: Row) -> bytes:
    return msgspec.json.encode(row) + b"\n"


class Samples(Struct, frozen=True):
    rows: tuple[Row, ...]
    start_ns: int
    end_ns: int

    def during(self, start_ns: int, end_ns: int) -> Self:
        """Set when the timed load ran. Rows outside that time stay as the counters' baseline."""
        return msgspec.structs.replace(self, start_ns=int(start_ns), end_ns=int(end_ns))

    def of(self, kind: type[AnyRow]) -> list[AnyRow]:
        return [row for row in self.rows if isinstance(row, kind)]


def write_samples(samples: Samples, folder: Path) -> None:
    header = Header(format=FORMAT, start_ns=samples.start_ns, end_ns=samples.end_ns)
    (folder / FILE_NAME).write_bytes(b"".join(map(encode_row, (header, *samples.rows))))


def read_samples(folder: Path) -> Samples:
    path = folder / FILE_NAME
    try:
        first, *lines = path.read_bytes().splitlines() or [b""]
        header = msgspec.json.decode(first, type=Header)
        if header.format > FORMAT:
            raise UsageError(f"{path} comes from a newer tokendyno. Upgrade to read it.")
        return Samples(tuple(map(decode_row, lines)), header.start_ns, header.end_ns)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} is damaged: {error}.") from None
