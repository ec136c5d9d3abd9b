"""Groups a live gate's slices into rounds, each one sample: ABBA or BAAB on the same requests.

A round's two sides have the same mean time, so a steady drift of the machine cancels within it.
"""

import random
from collections.abc import Sequence
from statistics import geometric_mean

from msgspec import Struct

from harness.metrics.catalog import find_metric, spoiled_by
from harness.results.run import Cell, Point
from harness.verdict.rules.client import FELL_BEHIND

PAIRS_IN_ROUND = 2
MAX_LEFT_OUT_SHARE = 0.5  # At most this share of a load's rounds may be left out,
FEW_ROUNDS = 3  # or this many, if that is more.


class Round(Struct, frozen=True):
    baseline: tuple[Cell, ...]
    candidate: tuple[Cell, ...]

    @property
    def cells(self) -> tuple[Cell, ...]:
        return self.baseline + self.candidate

    def figures(self, metric: str) -> tuple[float, float] | None:
        """Return the baseline's and the candidate's figure, or None if a slice lacks it."""
        steadied = find_metric(metric).higher_is_better and metric != "steady_output_tokens_per_s"
        steadied = steadied and all(cell.sustained_tokens_per_s for cell in self.cells)
        values = []
        for cell in self.cells:
            if (value := find_metric(metric).read(cell)) is None:
                return None
            if steadied and cell.sustained_tokens_per_s and cell.output_tokens_per_s:
                value *= cell.sustained_tokens_per_s / cell.output_tokens_per_s
            values.append(value)
        return _centre(values[:PAIRS_IN_ROUND]), _centre(values[PAIRS_IN_ROUND:])


def _centre(values: Sequence[float]) -> float:
    """Return the geometric mean, or the arithmetic mean if a value such as goodput is zero."""
    return geometric_mean(values) if min(values) > 0 else sum(values) / len(values)


def repeats_of(number: int) -> range:
    return range(number * PAIRS_IN_ROUND, (number + 1) * PAIRS_IN_ROUND)


def turns(point: Point, number: int, seed: int) -> list[tuple[int, int]]:
    """Return a round's slices in order, each as its side and its repeat.

    The first side is chosen at random, so that periodic noise cannot favour one.
    """
    first = random.Random(f"{seed}/{point}/{number}").randrange(2)
    early, late = repeats_of(number)
    return [(first, early), (1 - first, early), (1 - first, late), (first, late)]


def whole_rounds(baseline: Sequence[Cell], candidate: Sequence[Cell]) -> dict[int, Round]:
    """Group one load's slices into complete rounds, by round number."""
    old, new = ({cell.repeat: cell for cell in side} for side in (baseline, candidate))
    return {
        number: Round(*(tuple(side[at] for at in repeats_of(number)) for side in (old, new)))
        for number in sorted({repeat // PAIRS_IN_ROUND for repeat in old})
        if all(repeat in old and repeat in new for repeat in repeats_of(number))
    }


def on_time(rounds: list[Round]) -> list[Round]:
    """Leave out rounds in which the client fell behind, as it may on a busy machine."""

    def held_up(each: Round) -> bool:
        invalid = {fault.code for cell in each.cells for fault in cell.faults}
        return bool(invalid) and invalid <= set(FELL_BEHIND)

    return _unless_many(rounds, [each for each in rounds if not held_up(each)])


def unspoiled(rounds: list[Round], metric: str) -> list[Round]:
    return _unless_many(rounds, [each for each in rounds if not spoiled_by(each.cells, metric)])


def _unless_many(rounds: list[Round], kept: list[Round]) -> list[Round]:
    """Return `kept`, or all rounds if too many are bad, so that their findings are reported."""
    most = max(MAX_LEFT_OUT_SHARE * len(rounds), FEW_ROUNDS)
    return kept if len(rounds) - len(kept) <= most else rounds
