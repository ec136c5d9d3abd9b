"""Counts how often a live gate is right, by running its decisions on a simulated machine.

Run it as `python -m benchmarks.gate_simulation [TRIALS]`. It is seeded, and needs no engine.
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from harness.gate.decide import ALPHA, Contrast, compare_rounds, rule_on_all
from harness.gate.decision import Check, Decision, Outcome
from harness.gate.slices import Round, turns
from harness.gate.stopping import Effort, Pacer
from harness.results.findings import Verdict
from harness.results.run import Cell, Point

MARGIN = 0.05
PAIRS = 5
BUDGET_S = 300.0
UNUSABLE_S = 20.0  # Starting the engines, and writing the report.
SLICE_S = 0.5  # Including the overhead of a cell.


@dataclass(frozen=True)
class Noise:
    """Noise is given as standard deviations of the logarithm of a slice's speed."""

    total: float
    drifting_share: float = 0.0  # Of the variance. The rest is new in each slice.
    drift_s: float = 1.0  # The time constant of the drift.
    between_starts: float = 0.0  # An extra offset per side, as if the sides never restarted.


NOISES = {
    "8%, busy": Noise(0.08, drifting_share=0.65, drift_s=10.0, between_starts=0.005),
    "8%, quiet": Noise(0.08, drifting_share=0.35, drift_s=7.0, between_starts=0.005),
    "8%, independent": Noise(0.08),
    "3%, independent": Noise(0.03),
}
SCENARIOS = {
    "unchanged": (0.0, 0.0, 0.0, 0.0),
    "2% slower in all four": (0.02, 0.02, 0.02, 0.02),
    "10% slower in one cell": (0.1, 0.0, 0.0, 0.0),
}


class Machine:
    def __init__(self, noise: Noise, rng: random.Random) -> None:
        self._noise, self._rng = noise, rng
        self._drift = rng.gauss()
        self._starts = [rng.gauss(0, noise.between_starts) for _ in range(2)]
        self.spent_s = UNUSABLE_S

    def take_slice(self, side: int) -> float:
        noise, kept = self._noise, math.exp(-SLICE_S / self._noise.drift_s)
        self._drift = kept * self._drift + math.sqrt(1 - kept**2) * self._rng.gauss()
        self.spent_s += SLICE_S
        shares = noise.drifting_share, 1 - noise.drifting_share
        mixed = math.sqrt(shares[0]) * self._drift + math.sqrt(shares[1]) * self._rng.gauss()
        return math.exp(noise.total * mixed + self._starts[side])


def one_gate(slowdowns: Sequence[float], noise: Noise, seed: int) -> tuple[Outcome, float]:
    """Simulate one gate, and return its outcome and the seconds that it took."""
    machine = Machine(noise, random.Random(seed))
    speeds = {Point("w", 2**index, None): 1 - share for index, share in enumerate(slowdowns)}
    pacer = Pacer(PAIRS, {point: Effort() for point in speeds})
    rounds: dict[Point, list[Round]] = {point: [] for point in speeds}
    found: dict[Point, Check | Contrast] = {}
    decision = None
    while point := pacer.next_load(decision, machine.spent_s, BUDGET_S - machine.spent_s):
        sides: tuple[list[Cell], list[Cell]] = [], []
        for side, repeat in turns(point, len(rounds[point]), seed):
            speed = machine.take_slice(side) * (speeds[point] if side else 1)
            sides[side].append(_cell(point, repeat, speed))
        rounds[point].append(Round(*map(tuple, sides)))
        pacer.efforts[point] = Effort(len(rounds[point]), len(rounds[point]) * 4 * SLICE_S)
        blank = Check(subject="output_tokens_per_s", outcome=Outcome.FAIL, reason="", point=point)
        found[point] = compare_rounds(rounds[point], blank)
        checks = rule_on_all(list(found.values()), MARGIN, ALPHA)
        decision = Decision(checks=tuple(checks), margin=MARGIN)
    assert decision is not None
    return decision.outcome, machine.spent_s


def _cell(point: Point, repeat: int, speed: float) -> Cell:
    return Cell(
        engine="",
        workload=point.workload,
        concurrency=point.concurrency,
        rate=None,
        repeat=repeat,
        verdict=Verdict.VALID,
        output_tokens_per_s=speed,
    )


def shares(
    slowdowns: Sequence[float], noise: Noise, trials: int
) -> tuple[dict[Outcome, float], float]:
    """Return each outcome's share of the gates, and their median time."""
    gates = [one_gate(slowdowns, noise, seed) for seed in range(trials)]
    counts = Counter(outcome for outcome, _ in gates)
    return {each: counts[each] / trials for each in Outcome}, median(took for _, took in gates)


def main() -> None:
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    shown = (Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.FAIL)
    print("| Noise | Candidate | Passes | Inconclusive | Fails | Median time |")
    print("|---|---|--:|--:|--:|--:|")
    for kind, noise in NOISES.items():
        for name, slowdowns in SCENARIOS.items():
            found, took_s = shares(slowdowns, noise, trials)
            figures = " | ".join(f"{found[outcome]:.1%}" for outcome in shown)
            print(f"| {kind} | {name} | {figures} | {took_s:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
