"""The definition of a study: its question, method, plan and view."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from harness.results.run import Results
from reports.document import Block
from reports.views.bench.grid import Grid

PLANS = Path(__file__).parent / "plans"


@dataclass(frozen=True)
class Study:
    name: str
    title: str
    question: str
    method: str  # It must describe both the GPU plan and the CPU plan.
    view: Callable[[Results, Grid], list[Block]]
    command: tuple[str, ...] = ("bench",)  # The command and flags that run its plan.

    def plan(self, cpu: bool) -> Path:
        return PLANS / f"{self.name}{'.cpu' if cpu else ''}.toml"


def only(grid: Grid, wanted: Callable[[str], bool]) -> Grid:
    """Keep the part of a grid whose workloads are wanted."""
    points = tuple(point for point in grid.points if wanted(point.workload))
    present = {point.engine for point in points}
    return replace(grid, points=points, engines=tuple(e for e in grid.engines if e in present))
