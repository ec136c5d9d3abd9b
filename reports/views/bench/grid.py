"""Groups a run's cells into points. A point is all repeats of one engine, workload and load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from harness.metrics import statistics
from harness.metrics.standing import Contest, Figure, contest, counted_repeats
from harness.results.findings import Verdict
from harness.results.metrics import Estimate
from harness.results.run import Cell, Results
from reports.grouping import grouped
from reports.numbers import counted, listed


def token_rate(cell: Cell) -> float | None:
    """Return output tokens per second, or input tokens per second for embeddings."""
    return cell.headline_rate


@dataclass(frozen=True)
class Level:
    """A load level. With no concurrency and no rate, the workload's own timestamps set the pace."""

    concurrency: int | None
    rate: float | None

    @property
    def unit(self) -> str:
        if self.rate is not None:
            # `vllm bench serve` can set both.
            return "req/s" if self.concurrency is None else f"req/s, {self.concurrency} at once"
        return "replay" if self.concurrency is None else "stream"

    @property
    def value(self) -> float:
        return self.rate or self.concurrency or 0

    @property
    def figure(self) -> str:
        return f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.4g}"

    def __str__(self) -> str:
        if self.unit == "stream":
            return counted(self.value, "stream")
        return "replay" if self.unit == "replay" else f"{self.figure} {self.unit}"


def name_levels(levels: Sequence[Level]) -> str:
    """List load levels, writing a shared unit once: "1, 8 and 64 streams"."""
    *first, last = levels
    return listed(
        [*(level.figure if level.unit == last.unit else str(level) for level in first), str(last)]
    )


@dataclass(frozen=True)
class Point:
    engine: str
    workload: str
    level: Level
    cells: tuple[Cell, ...]

    @property
    def usable(self) -> tuple[Cell, ...]:
        return tuple(counted_repeats(self.cells).values())

    @property
    def replaced(self) -> tuple[Cell, ...]:
        """The cell that stalled, if its retake did not and so counts in its place."""
        counted = {cell.repeat for cell in self.usable}
        left_out = (cell for cell in self.cells if cell.repeat not in counted)
        return tuple(cell for cell in left_out if cell.verdict != Verdict.INVALID)

    @property
    def verdict(self) -> Verdict:
        """Return the verdict that all repeats share, or suspect if they differ."""
        if not self.usable:
            return Verdict.INVALID
        sound = all(
            cell.verdict == Verdict.VALID for cell in self.cells if cell not in self.replaced
        )
        return Verdict.VALID if sound else Verdict.SUSPECT

    @property
    def embeds(self) -> bool:
        return any(cell.inputs_per_s is not None for cell in self.cells)

    @property
    def shown(self) -> tuple[Cell, ...]:
        return self.usable or self.cells

    def samples(self, figure: Figure) -> list[float]:
        return [value for cell in self.shown if (value := figure(cell)) is not None]

    def mean(self, figure: Figure) -> float | None:
        samples = self.samples(figure)
        return fmean(samples) if samples else None

    def estimate(self, figure: Figure) -> Estimate | None:
        samples = self.samples(figure)
        return statistics.mean(samples) if samples else None


@dataclass(frozen=True)
class Grid:
    points: tuple[Point, ...]  # By workload, then load, then engine.
    engines: tuple[str, ...]
    paired: bool = False  # Whether the engines took turns within each repeat.
    noun: str = "engine"  # What is being compared.
    kinds: Mapping[str, str] = field(default_factory=dict)  # Each label's kind of engine, if known.
    looks_twice: bool = False  # Whether the run could add repeats at an undecided load.

    @property
    def workloads(self) -> list[str]:
        return list(dict.fromkeys(point.workload for point in self.points))

    def on(self, workload: str) -> list[Point]:
        return [point for point in self.points if point.workload == workload]

    def contest(self, a: Point, b: Point, figure: Figure = token_rate) -> Contest:
        return contest(a.cells, b.cells, figure, paired=self.paired, looks_twice=self.looks_twice)

    def place(self, points: Sequence[Point]) -> str:
        """Describe where some of one engine's points are: "at 1 and 8 streams on chat"."""
        engine = points[0].engine
        if 1 < len(points) == sum(point.engine == engine for point in self.points):
            return "at every load"
        places = []
        for workload, found in grouped(points, lambda point: point.workload).items():
            levels = name_levels([point.level for point in found])
            levels = levels.replace("replay", "the recorded pace")
            places.append(f"at {levels}" + (f" on {workload}" if self.workloads[1:] else ""))
        return ", ".join(places)


def grid_of(results: Results, noun: str = "engine") -> Grid:
    repeats = grouped(results.cells, lambda c: (c.engine, c.workload, Level(c.concurrency, c.rate)))
    kinds = {record.label: record.kind for record in results.environment.engines}
    measured = [cell.engine for cell in results.cells]
    engines = [label for label in dict.fromkeys([*kinds, *measured]) if label in measured]
    workloads = [record.name for record in results.workloads]
    workloads += dict.fromkeys(cell.workload for cell in results.cells)
    points = sorted(
        (Point(*key, tuple(cells)) for key, cells in repeats.items()),
        key=lambda point: (
            workloads.index(point.workload),
            point.level.unit,
            point.level.value,
            engines.index(point.engine),
        ),
    )
    paired, looks_twice = results.environment.alternated, results.extra_repeats > 0
    return Grid(tuple(points), tuple(engines), paired, noun, kinds, looks_twice)
