"""Counts how `bench` judges two simulated engines, with and without its extra repeats.

    python -m benchmarks.false_leads [RUNS]

Each repeat's speed is log-normal. The decisions are made by the code that `bench` itself uses.
"""

import math
import random
import sys
from collections import Counter

from harness.metrics.standing import Standing, contest
from harness.plan.reading import EXTRA_REPEATS
from harness.results.findings import Verdict
from harness.results.run import Addition, Cell
from harness.run.extra_cells import undecided_loads

REPEATS = 3
RATIOS = (1.0, 1.05, 1.25)
NOISES = (0.01, 0.05, 0.3)


def judged(ratio: float, noise: float, extends: bool, draw: random.Random) -> Standing:
    """Simulate one run in which engine a is truly `ratio` times as fast as engine b."""

    def measured(repeats: range, why: Addition | None) -> list[Cell]:
        return [
            Cell(
                engine=engine,
                workload="simulated",
                concurrency=1,
                rate=None,
                repeat=repeat,
                verdict=Verdict.VALID,
                duration_s=1.0,
                output_tokens_per_s=speed * math.exp(draw.gauss(0, noise)),
                added_for=why,
            )
            for repeat in repeats
            for engine, speed in (("a", ratio), ("b", 1.0))
        ]

    cells = measured(range(REPEATS), None)
    if extends and undecided_loads(cells, EXTRA_REPEATS, paired=True):
        cells += measured(range(REPEATS, REPEATS + EXTRA_REPEATS), Addition.UNDECIDED)
    return contest(
        cells[::2], cells[1::2], lambda cell: cell.headline_rate, paired=True, looks_twice=extends
    ).standing


def shares(ratio: float, noise: float, extends: bool, runs: int) -> dict[Standing, float]:
    draw = random.Random(0)
    counts = Counter(judged(ratio, noise, extends, draw) for _ in range(runs))
    return {standing: counts[standing] / runs for standing in Standing}


def main(runs: int) -> None:
    print("| True ratio | Noise | Extra repeats | a leads | b leads | Tie | Undecided |")
    print("|--:|--:|---|--:|--:|--:|--:|")
    for ratio in RATIOS:
        for noise in NOISES:
            for extends in (False, True):
                found = " | ".join(f"{s:.1%}" for s in shares(ratio, noise, extends, runs).values())
                print(f"| {ratio:.2f} | {noise:.0%} | {'yes' if extends else 'no'} | {found} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20_000)
