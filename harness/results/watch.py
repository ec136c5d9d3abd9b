"""Holds what `watch` saw of each server, and the workload that it derived."""

from pathlib import Path

from msgspec import Struct, field

from harness.results.findings import Diagnosis
from harness.results.metrics import Distribution
from harness.results.telemetry import ServerUse
from workloads.generate.mix import read_mix

WORKLOAD = "workload.toml"


class Moment(Struct, frozen=True, kw_only=True):
    """The means over a short time. A figure that was not seen is None."""

    time_s: float  # Its end, counted from the start of the watch.
    requests_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    ttft_ms: float | None = None
    tpot_ms: float | None = None
    batch: float | None = None
    queue: float | None = None
    kv_usage: float | None = None
    cache_hit_share: float | None = None


class SloTime(Struct, frozen=True, kw_only=True):
    """How long an SLO was met. The three shares are of the time that was not idle."""

    slo: str
    met_share: float | None  # None: the server was idle throughout.
    missed_share: float | None
    unknown_share: float | None
    idle_s: float
    missed: dict[str, float] = field(default_factory=dict)  # The seconds for each cause.
    unknown: dict[str, float] = field(default_factory=dict)


class Watch(Struct, frozen=True, kw_only=True):
    """One server over the watched time. Means are exact, and percentiles come from buckets."""

    engine: str
    duration_s: float
    seen_s: float  # The part of it that the figures cover.
    requests: int | None = None  # Those that ended.
    requests_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    input_len: Distribution = Distribution()
    output_len: Distribution = Distribution()
    ttft_ms: Distribution = Distribution()
    tpot_ms: Distribution = Distribution()
    itl_ms: Distribution = Distribution()
    e2e_ms: Distribution = Distribution()
    server: ServerUse = field(default_factory=ServerUse)
    diagnosis: tuple[Diagnosis, ...] = ()
    slo: SloTime | None = None
    restarts: int = 0
    missed_scrapes: int = 0
    balanced: bool = False  # Several replicas answered at its URL.
    warnings: tuple[str, ...] = ()  # What happened that the figures leave out.
    notes: tuple[str, ...] = ()  # What this kind of server does not report.
    timeline: tuple[Moment, ...] = ()


class DerivedWorkload(Struct, frozen=True, kw_only=True):
    """Describes workload.toml, which stands for the traffic of all the watched servers."""

    rate: float | None  # None: some server's requests could not be counted.
    replicas: int  # The servers that had traffic.
    concurrency: float  # The mean requests in flight on one of them.
    input_len: float
    output_len: float
    lengths_assumed: bool = False
    may_overflow: bool = False  # A long prompt with a long answer may not fit the context.
    notes: tuple[str, ...] = ()


def watched_rate(path: Path) -> float | None:
    """Return the requests per second that a watch saw, given its folder or its workload.toml.

    It is the mean over the watched time, summed over the servers, and None if it is not known.
    """
    return read_mix(path / WORKLOAD if path.is_dir() else path).rate
