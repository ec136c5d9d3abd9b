"""Counts how often a live gate is right, by running its decisions on a simulated machine.

Run it as `python -m benchmarks.gate_simulation [TRIALS]`. It is seeded, and needs no engine.
"""

import math
import random
import sys
from collections import Counter
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from harness.gate.decide import ALPHA, MIN_SAMPLES, Contrast, rule_on_all
from harness.gate.decision import Check, Decision, Outcome
from harness.gate.options import GUARDS
from harness.gate.slices import PAIRS_IN_ROUND, turns
from harness.gate.stopping import Effort, Pacer
from harness.metrics.catalog import THROUGHPUT
from harness.metrics.statistics import SequentialLogRatio
from harness.results.run import Point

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
# Each guarded figure has noise of its own, this many times that of the throughput.
GUARD_NOISE = {"ttft": 4.0, "tpot": 1.5, "late": 2.2}


@dataclass(frozen=True)
class Candidate:
    slowdowns: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)  # At each load.
    first_ttft: float = 1.0  # Against the baseline's, at the first load.


SCENARIOS = {
    "unchanged": Candidate(),
    "2% slower in all four": Candidate((0.02, 0.02, 0.02, 0.02)),
    "10% slower in one": Candidate((0.1, 0.0, 0.0, 0.0)),
    "twice the TTFT in one": Candidate(first_ttft=2.0),
}


class Machine:
    def __init__(self, noise: Noise, rng: random.Random) -> None:
        self._noise, self._rng = noise, rng
        self._drift = rng.gauss()
        self._starts = [rng.gauss(0, noise.between_starts) for _ in range(2)]
        self.spent_s = UNUSABLE_S

    def take_slice(self, side: int) -> float:
        """Return the logarithm of a slice's speed."""
        noise, kept = self._noise, math.exp(-SLICE_S / self._noise.drift_s)
        self._drift = kept * self._drift + math.sqrt(1 - kept**2) * self._rng.gauss()
        self.spent_s += SLICE_S
        shares = noise.drifting_share, 1 - noise.drifting_share
        mixed = math.sqrt(shares[0]) * self._drift + math.sqrt(shares[1]) * self._rng.gauss()
        return noise.total * mixed + self._starts[side]


class Tally:
    """A tally keeps running sums of one check's rounds, which is faster than reading them again."""

    def __init__(self, blank: Check) -> None:
        self._blank, self._count, self._sum, self._squares = blank, 0, 0.0, 0.0

    def add(self, log_slowdown: float) -> Check | Contrast:
        self._count += 1
        self._sum += log_slowdown
        self._squares += log_slowdown**2
        if self._count < MIN_SAMPLES:
            return self._blank
        mean, degrees = self._sum / self._count, self._count - 1
        error = math.sqrt((self._squares / self._count - mean**2) / degrees)
        return Contrast(self._blank, SequentialLogRatio(mean, error, degrees))


def one_gate(candidate: Candidate, noise: Noise, seed: int) -> tuple[Outcome, float]:
    """Simulate one gate, and return its outcome and the seconds that it took."""
    clock = Machine(noise, random.Random(seed))
    figures: list[tuple[str, float | None, float, Machine]] = [(THROUGHPUT, None, 1.0, clock)]
    for name, guard in GUARDS.items():
        machine = Machine(noise, random.Random(f"{seed}/{name}"))
        figures.append((guard.metric, guard.margin, GUARD_NOISE[name], machine))
    speeds = {Point("w", 2**at, None): 1 - share for at, share in enumerate(candidate.slowdowns)}
    pacer = Pacer(PAIRS, {point: Effort() for point in speeds})
    blank = Check(subject="", outcome=Outcome.INCONCLUSIVE, reason="")
    tallies = {
        (point, metric): Tally(replace(blank, subject=metric, point=point, guard_margin=margin))
        for point in speeds
        for metric, margin, *_ in figures
    }
    found: dict[tuple[Point, str], Check | Contrast] = {}
    decision = None
    while point := pacer.next_load(decision, clock.spent_s, BUDGET_S - clock.spent_s):
        effort = pacer.efforts[point]
        signs = [-1 if side else 1 for side, _ in turns(point, effort.rounds, seed)]
        for metric, _, noisier, machine in figures:
            luck = sum(sign * machine.take_slice(sign < 0) for sign in signs) / PAIRS_IN_ROUND
            waits = metric == GUARDS["ttft"].metric and point.concurrency == 1
            slowdown = math.log((candidate.first_ttft if waits else 1) / speeds[point])
            found[point, metric] = tallies[point, metric].add(slowdown + noisier * luck)
        effort.rounds += 1
        effort.seconds += len(signs) * SLICE_S
        checks = rule_on_all(list(found.values()), MARGIN, ALPHA)
        decision = Decision(checks=tuple(checks), margin=MARGIN)
    assert decision is not None
    return decision.outcome, clock.spent_s


def shares(candidate: Candidate, noise: Noise, trials: int) -> tuple[dict[Outcome, float], float]:
    """Return each outcome's share of the gates, and their median time."""
    gates = [one_gate(candidate, noise, seed) for seed in range(trials)]
    counts = Counter(outcome for outcome, _ in gates)
    return {each: counts[each] / trials for each in Outcome}, median(took for _, took in gates)


def main() -> None:
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 500
    shown = (Outcome.PASS, Outcome.INCONCLUSIVE, Outcome.FAIL)
    print("| Candidate | Noise | Passes | Inconclusive | Fails | Median time |")
    print("|---|---|--:|--:|--:|--:|")
    for name, candidate in SCENARIOS.items():
        for kind, noise in NOISES.items():
            found, took_s = shares(candidate, noise, trials)
            figures = " | ".join(f"{found[outcome]:.1%}" for outcome in shown)
            print(f"| {name} | {kind} | {figures} | {took_s:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
