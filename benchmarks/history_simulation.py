"""Counts how often `tokendyno history` is right, on simulated runs of one engine at one load.

Run it as `python -m benchmarks.history_simulation [TRIALS]`. It is seeded, and needs no engine.
"""

import math
import sys
from collections.abc import Callable, Sequence

import numpy as np

from harness.history.decide import Digest, Reading, trace_history
from harness.history.timeline import History, PastRun
from harness.results.engines import Conditions
from harness.results.run import Point

POINT = Point("w", 8, None)
Noise = Callable[[np.random.Generator, int], Sequence[float]]


def _correlated(rng: np.random.Generator, count: int, kept: float = 0.3) -> list[float]:
    values = [rng.normal()]
    while len(values) < count:
        values.append(kept * values[-1] + math.sqrt(1 - kept**2) * rng.normal())
    return values


NOISES: dict[str, Noise] = {
    "normal": lambda rng, count: rng.normal(size=count).tolist(),
    "with outliers": lambda rng, count: (rng.standard_t(3, count) / math.sqrt(3)).tolist(),
    "correlated": _correlated,
}


def history_of(speeds: Sequence[float], spread: float, noise: Noise, seed: int) -> History:
    errors = noise(np.random.default_rng(seed), len(speeds))
    digests = []
    for count, (speed, error) in enumerate(zip(speeds, errors, strict=True), 1):
        figures = {"output_tokens_per_s": speed * math.exp(spread * error)}
        run = PastRun(run=str(count), started="", tags={})
        digests.append(Digest(run, [Reading("e", POINT, Conditions(), {}, figures)], []))
    return trace_history(digests)


def share(
    speeds: Sequence[float],
    spread: float,
    noise: Noise,
    holds: Callable[[History], bool],
    trials: int,
) -> float:
    return sum(holds(history_of(speeds, spread, noise, seed)) for seed in range(trials)) / trials


def raises_alarm(history: History) -> bool:
    return bool(history.changes or history.suspects or history.drifts)


def suspects_the_newest(history: History) -> bool:
    return [each.run for each in history.suspects] == [history.runs[-1].run]


def names(*runs: str) -> Callable[[History], bool]:
    return lambda history: tuple(change.run for change in history.changes) == runs


def only_drifts(history: History) -> bool:
    return bool(history.drifts) and not history.changes


STEP = [1.0] * 7 + [0.85] * 5
SLIDE = [0.98**count for count in range(11)]
NEWEST = [1.0] * 11 + [0.8]
TWO_STEPS = [1.0] * 6 + [0.7] * 2 + [0.4] * 2
OLD_OUTLIER = [1.0] * 5 + [0.2] + [1.0] * 5 + [0.85] * 8
CASES = [
    *(
        (f"{count} runs, no change: any alarm", [1.0] * count, 0.05, raises_alarm)
        for count in (12, 50, 200)
    ),
    *(
        ("12 runs, the last 5 15% slower: names the eighth alone", STEP, s, names("8"))
        for s in (0.02, 0.03, 0.05)
    ),
    ("10 runs that each lose 2%: drift, and no change", SLIDE, 0.01, only_drifts),
    ("12 runs, the newest 20% slower: suspects it", NEWEST, 0.02, suspects_the_newest),
    ("6 runs, then 2 at 70% and 2 at 40%: names both", TWO_STEPS, 0.02, names("7", "9")),
    ("An old outlier, then a 15% step: names the step alone", OLD_OUTLIER, 0.02, names("12")),
]


def main() -> None:
    trials = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    print(f"| Series | Noise | {' | '.join(NOISES)} |\n|---|--:|{'--:|' * len(NOISES)}")
    for name, speeds, spread, holds in CASES:
        found = (share(speeds, spread, noise, holds, trials) for noise in NOISES.values())
        print(f"| {name} | {spread:.0%} | {' | '.join(f'{each:.1%}' for each in found)} |")


if __name__ == "__main__":
    main()
