"""Defines the two sides that a gate compares, and the decision that it returns."""

from enum import StrEnum

from msgspec import Struct

from harness.results.metrics import Estimate
from harness.results.run import Cell, Point, Results
from harness.verdict.breakdown import Breakdown


class Outcome(StrEnum):
    """The outcomes are listed from best to worst."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    NOT_COMPARABLE = "not comparable"
    FAIL = "fail"


class Side(Struct, frozen=True):
    """A side is one engine of one run."""

    results: Results
    engine: str

    def cells(self) -> dict[Point, list[Cell]]:
        found: dict[Point, list[Cell]] = {}
        for cell in sorted(self.results.cells, key=lambda cell: cell.repeat):
            if cell.engine == self.engine:
                found.setdefault(cell.point, []).append(cell)
        return found

    def alternated_with(self, other: "Side") -> bool:
        return self.results is other.results and self.results.environment.alternated

    @property
    def is_sliced(self) -> bool:
        """Whether a gate cut this side's loads into slices. Its other cells are unbroken loads."""
        return any(cell.is_slice for cell in self.results.cells)


class Check(Struct, frozen=True, kw_only=True):
    subject: str  # A metric, or what else was checked.
    outcome: Outcome
    reason: str
    engine: str = ""
    point: Point | None = None
    baseline: Estimate | None = None
    candidate: Estimate | None = None
    slowdown: Estimate | None = None  # A share, with its two one-sided bounds. Below 0: faster.
    growth: float | None = None  # If inconclusive, this many times the samples would decide it.
    guard_margin: float | None = None  # A guard has this in place of the gate's margin.
    breakdown: Breakdown | None = None


class Decision(Struct, frozen=True, kw_only=True):
    checks: tuple[Check, ...]
    margin: float
    requests: int = 0  # How many the candidate was sent,
    requests_failed: int = 0  # and how many of them failed.
    notes: tuple[str, ...] = ()
    out_of_time: str | None = None  # If the budget ran out, says how long a decision would take.

    @property
    def outcome(self) -> Outcome:
        return max((check.outcome for check in self.checks), key=list(Outcome).index)

    def undecided(self) -> set[Point]:
        """Return the loads at which more samples could change the outcome."""
        if self.outcome is not Outcome.INCONCLUSIVE:
            return set()
        return {c.point for c in self.checks if c.point and c.outcome is Outcome.INCONCLUSIVE}
