"""Decides which load a live gate measures next, when it stops, and how long it still needs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from harness.budget import in_words
from harness.gate.decide import GROWTHS, MIN_SAMPLES
from harness.gate.decision import Check, Decision, Outcome
from harness.gate.slices import PAIRS_IN_ROUND
from harness.results.run import Point

DEFAULT_BUDGET_S = 300.0


@dataclass
class Effort:
    """Effort counts the rounds and seconds spent on one load so far."""

    rounds: int = 0
    seconds: float = 0.0
    unbroken: bool = False  # A round is then one whole load per side, and one may be enough.
    expected_s: float = 0.0  # For its first round.

    @property
    def round_s(self) -> float:
        return self.seconds / self.rounds if self.rounds else self.expected_s


@dataclass
class Pacer:
    pairs: int  # The least pairs per load, unless another load has certainly failed.
    efforts: dict[Point, Effort]

    @property
    def least_rounds(self) -> int:
        return max(math.ceil(self.pairs / PAIRS_IN_ROUND), MIN_SAMPLES)

    def open_loads(self, decision: Decision | None) -> list[Point]:
        """Return the loads where another round could change the outcome, least measured first."""
        checks = decision.checks if decision else ()
        final = [check for check in checks if decision and _is_final(check, decision.margin)]
        too_few = {
            point
            for point, each in self.efforts.items()
            if (not (each.rounds or final) if each.unbroken else each.rounds < self.least_rounds)
        }
        if any(check.point not in too_few for check in final):
            return []
        faulty = {check.point for check in final if check.subject in ("cells", "requests")}
        starting = [point for point in self.efforts if point in too_few - faulty]
        doubtful = {check.point for check in checks if check.outcome is not Outcome.PASS}
        others = [point for point in self.efforts if point in doubtful - too_few and not final]
        return [
            *sorted(starting, key=lambda point: self.efforts[point].rounds),
            *sorted(others, key=lambda point: self.efforts[point].seconds),
        ]

    def next_load(self, decision: Decision | None, spent_s: float, left_s: float) -> Point | None:
        """Pick the load for the next round, or None to stop.

        Without a budget, it stops after five minutes, but not before twice the least pairs. The
        first pair of each unbroken load was asked for, so its time does not count.
        """
        spent_s -= sum(each.round_s for each in self.efforts.values() if each.unbroken)
        for point in self.open_loads(decision):
            effort = self.efforts[point]
            patient = spent_s < DEFAULT_BUDGET_S or effort.rounds * PAIRS_IN_ROUND < 2 * self.pairs
            if effort.round_s < left_s and (patient or left_s < math.inf):
                return point
        return None


def _is_final(check: Check, margin: float) -> bool:
    """Return whether a check ends the gate. A slowdown that may be within the margin does not."""
    if check.outcome is Outcome.FAIL and check.slowdown:
        return (check.slowdown.low or 0) > (check.guard_margin or margin)
    return check.outcome in (Outcome.FAIL, Outcome.NOT_COMPARABLE)


def seconds_to_decide(decision: Decision, efforts: Mapping[Point, Effort]) -> float | None:
    """Estimate the extra time that a decision needs at this noise, or None if unknown.

    A load with no round yet is assumed to be as slow as the slowest measured one.
    """
    slowest_s = max((each.round_s for each in efforts.values() if not each.unbroken), default=0.0)
    more_s: dict[Point, float] = {}
    for check in decision.checks:
        if check.outcome is not Outcome.INCONCLUSIVE or check.point is None:
            continue
        effort = efforts.get(check.point, Effort())
        if effort.expected_s and not effort.rounds:
            more_s[check.point] = effort.expected_s
            continue
        if not (check.growth if check.slowdown else slowest_s):
            return None
        needed_s = effort.seconds * ((check.growth or 1) - 1) or MIN_SAMPLES * slowest_s
        more_s[check.point] = max(needed_s, more_s.get(check.point, 0.0))
    return sum(more_s.values()) or None


def time_needed(decision: Decision, efforts: Mapping[Point, Effort], spent_s: float) -> str:
    ended = f"It ended after {in_words(spent_s)}"
    if (more_s := seconds_to_decide(decision, efforts)) is not None:
        whole = in_words(spent_s + more_s)
        return f"{ended}, and at this noise a decision would have taken about {whole}."
    if measured_s := min((each.seconds for each in efforts.values() if each.rounds), default=0):
        whole = in_words(spent_s + measured_s * GROWTHS[-1])
        return f"{ended}, and at this noise a decision would have taken over {whole}."
    least = in_words(MIN_SAMPLES * spent_s)
    return f"{ended}, before any load had been compared. Give it {least} or more."


def with_loads_not_reached(
    decision: Decision, skipped: Sequence[Point], everything: bool
) -> Decision:
    """Mark the loads that the budget did not reach as inconclusive, not as missing."""
    checks = [check for check in decision.checks if check.point not in skipped]
    if everything:
        checks = [check for check in checks if check.subject not in ("runs", "fidelity")]
    blank = Check(
        subject="cells",
        outcome=Outcome.INCONCLUSIVE,
        reason="The gate ended before both sides had taken this load.",
        engine=checks[0].engine if checks else "",
    )
    return replace(decision, checks=(*checks, *(replace(blank, point=point) for point in skipped)))
