"""Defines what `tokendyno history` finds in a folder of runs."""

from msgspec import Struct

from harness.results.metrics import Estimate
from harness.results.run import Point


class PastRun(Struct, frozen=True, kw_only=True):
    run: str  # Its folder, relative to the one that was read.
    started: str
    tags: dict[str, str]


class SeriesKey(Struct, frozen=True, kw_only=True):
    """A series follows one metric of one engine at one load."""

    metric: str
    engine: str
    workload: str
    concurrency: int | None
    rate: float | None

    @property
    def point(self) -> Point:
        return Point(self.workload, self.concurrency, self.rate)


class Series(SeriesKey, frozen=True, kw_only=True):
    """A series holds one metric's values over the runs that had the same conditions."""

    runs: tuple[str, ...]
    values: tuple[float, ...]  # Each run's mean over its repeats.


class Change(SeriesKey, frozen=True, kw_only=True):
    run: str  # The first run after the change.
    tags: dict[str, str]
    previous_run: str
    change: Estimate  # A share of the level before: -0.15 is 15% less.
    worse: bool
    new: bool = False  # Whether it took the folder's newest run to find it.
    settings: tuple[str, ...] = ()  # The engine settings that differ between the two runs.


class Drift(SeriesKey, frozen=True, kw_only=True):
    """Drift is what a series gained or lost gradually, apart from its sudden changes."""

    first_run: str
    last_run: str
    change: Estimate
    worse: bool
    new: bool = False


class Break(Struct, frozen=True, kw_only=True):
    """A break is the first run under new conditions. Figures are not compared across it."""

    engine: str
    run: str
    tags: dict[str, str]
    differences: tuple[str, ...]


class Skipped(Struct, frozen=True, kw_only=True):
    run: str
    reason: str


class History(Struct, frozen=True, kw_only=True):
    changes: tuple[Change, ...]
    suspects: tuple[Change, ...]  # Changes at a series' newest runs that are not confirmed yet.
    drifts: tuple[Drift, ...]
    breaks: tuple[Break, ...]
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    runs: tuple[PastRun, ...]  # In the order in which they were measured.
    series: tuple[Series, ...]
    unjudged: str | None = None  # The newest run, if any of its cells are invalid or missing.
