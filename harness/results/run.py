"""Defines the top-level types of results.json: a run, its environment and its cells."""

import math
from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct, field

from harness.results.checkup import Checkup
from harness.results.engines import Agreement, EngineRecord, Fidelity
from harness.results.findings import Diagnosis, Finding, Severity, Verdict
from harness.results.metrics import Metrics
from harness.results.profile import Profile
from harness.results.recommendation import Recommendation, Selection
from harness.results.sizing import Calibration, Comparison, SizeOptions, Sizing
from harness.results.telemetry import Ceiling, Telemetry, Timeline
from harness.results.tuning import Tuning
from harness.results.verification import Verification
from harness.results.watch import DerivedWorkload, Watch

FORMAT = 1
CAPACITY_PRECISION = 0.05  # A search for capacity ends when its bracket is this narrow.
STALL_CODES = ("cold_start", "server_paused")  # The findings of a long silence.


class Command(StrEnum):
    """The commands that measure, and so make a run."""

    BENCH = "bench"
    PROFILE = "profile"
    CAPACITY = "capacity"
    TUNE = "tune"
    SIZE = "size"
    GATE = "gate"
    VERIFY = "verify"
    RECOMMEND = "recommend"
    WATCH = "watch"


class Addition(StrEnum):
    """Why `bench` measured a cell that its plan does not list."""

    STALL = "stall"
    UNDECIDED = "undecided"


class Point(Struct, frozen=True):
    """A workload at one load level: what cells of different engines and repeats have in common."""

    workload: str
    concurrency: int | None
    rate: float | None

    def __str__(self) -> str:
        parts = [self.workload]
        if self.rate is not None:
            parts.append(f"{self.rate:g} req/s")
        if self.concurrency is not None:
            parts.append(f"{self.concurrency} stream{'' if self.concurrency == 1 else 's'}")
        return " · ".join(parts if len(parts) > 1 else [*parts, "replay"])


class Cell(Metrics, frozen=True, kw_only=True):
    """One measurement: one engine on one workload, at one load level, in one repeat."""

    engine: str
    workload: str
    concurrency: int | None  # Both None: a replay of the workload's own timestamps.
    rate: float | None
    repeat: int
    verdict: Verdict
    findings: tuple[Finding, ...] = ()
    workload_hash: str | None = None  # Of the requests that this cell sent, and their schedule.
    folder: str | None = None  # Its raw records, relative to the run folder.
    telemetry: Telemetry | None = None
    timeline: Timeline | None = None
    ceiling: Ceiling | None = None
    diagnosis: tuple[Diagnosis, ...] = ()
    cost_per_million_tokens: float | None = None  # Output tokens, at the plan's gpu_price.
    is_slice: bool = False  # One of the short pieces of a load that a live gate's sides take.
    sustained_tokens_per_s: float | None = None  # A slice's output, without the bias of its ramps.
    added_for: Addition | None = None

    @property
    def point(self) -> Point:
        return Point(self.workload, self.concurrency, self.rate)

    @property
    def key(self) -> tuple[str, Point, int]:
        """What identifies this cell within its run."""
        return self.engine, self.point, self.repeat

    @property
    def stalled(self) -> bool:
        return any(finding.code in STALL_CODES for finding in self.findings)

    @property
    def faults(self) -> list[Finding]:
        """The findings that make it invalid."""
        return [finding for finding in self.findings if finding.severity is Severity.INVALID]


class WorkloadRecord(Struct, frozen=True, kw_only=True):
    name: str
    hash: str
    description: str
    notes: tuple[str, ...] = ()  # Such as how many requests were changed to fit the context.
    slo: str | None = None
    body: str | None = None  # As an engine's. It is in each cell's hash, and not in this one.


class Probe(Struct, frozen=True, kw_only=True):
    rate: float
    passed: (
        bool | None
    )  # None: unknown. A probe that is not confirming passes on its figures alone.
    reason: str
    confirming: bool = False


def bracket(probes: Sequence[Probe]) -> tuple[float | None, float | None]:
    """Return the highest rate that passed below every failure, and the lowest that failed."""
    failed = min((probe.rate for probe in probes if probe.passed is False), default=None)
    passed = (probe.rate for probe in probes if probe.passed and probe.rate < (failed or math.inf))
    return max(passed, default=None), failed


class Capacity(Struct, frozen=True, kw_only=True):
    engine: str
    rate: float | None  # The confirmed rate, or else the highest that passed a probe.
    failed_rate: float | None  # The lowest that missed the SLO.
    slo: str
    probes: tuple[Probe, ...]
    confirmed: bool = False  # Trials confirm `rate`, or that no rate meets the SLO.
    reason: str = ""  # Why it is unconfirmed, or why no rate meets the SLO.
    confirming_s: float | None = None  # The shortest trial that could confirm it.


class Environment(Struct, frozen=True, kw_only=True):
    started: str  # ISO 8601, UTC.
    command: tuple[str, ...] = ()
    nonce: str = ""  # It made this run's prompts unlike any other's.
    model: str | None = None
    dtype: str | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    gpus: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    engines: tuple[EngineRecord, ...] = ()
    alternated: bool = False  # The engines stayed loaded, and took the load in turn.


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    made_by: Command = Command.BENCH
    complete: bool = True  # False from a run's start until it ends by itself.
    planned_cells: int | None = None  # None for a search, which cannot know.
    extra_repeats: int = 0  # How many the run was allowed to add at an undecided load.
    tags: dict[str, str] = field(default_factory=dict)
    environment: Environment
    workloads: tuple[WorkloadRecord, ...] = ()
    cells: tuple[Cell, ...] = ()
    agreement: tuple[Agreement, ...] = ()
    fidelity: tuple[Fidelity, ...] = ()
    capacity: tuple[Capacity, ...] = ()
    tuning: tuple[Tuning, ...] = ()
    calibration: tuple[Calibration, ...] = ()
    sizing: tuple[Sizing, ...] = ()
    size_options: SizeOptions | None = None
    budget_s: float | None = (
        None  # Of `size` or `capacity`, for each engine. A resumed run keeps it.
    )
    prediction_checks: tuple[Comparison, ...] = ()
    verification: tuple[Verification, ...] = ()
    watch: tuple[Watch, ...] = ()
    derived_workload: DerivedWorkload | None = None
    checkup: Checkup | None = None
    checkup_probes: tuple[Cell, ...] = ()  # Its experiments. `cells` has only its ramp.
    recommendation: Recommendation | None = None
    selection: Selection | None = None
    profiles: tuple[Profile, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def shortfall(self) -> str | None:
        """What an incomplete run lacks, in words."""
        if self.complete:
            return None
        missing = (self.planned_cells or 0) - len(self.cells)
        if missing <= 0:
            return "it stopped before its end"
        return (
            f"{missing:,} of {self.planned_cells:,} cells {'is' if missing == 1 else 'are'} missing"
        )
