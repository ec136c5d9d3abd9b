"""Counts how often `recommend` finds the known cheapest deployment among mocks, in real time.

    python -m benchmarks.recommend [--runs 10] [--first-seed 0] [--budget 8m] [--at-once 10]

Each run has other mocks, in another order. The fastest gives wrong answers. The best needs one flag
of its grid, and without it loses to a third. A mock mostly sleeps, so the runs share the machine.
It fails unless nine runs in ten name that engine and flag, and confirm the fewest replicas.
"""

import argparse
import heapq
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import tokendyno
from harness.budget import parse_budget

OUTPUT_TOKENS = 8
SIMULATED_REQUESTS = 100_000
GRID = {"--kernel": ["a", "b", "c"], "--fused": [False, True]}
NAMES = ("alpha", "beta", "gamma", "delta")


@dataclass(frozen=True)
class Mock:
    speed: float  # Against the best one's defaults.
    slots: int
    flags: tuple[str, ...] = ()
    grid: bool = False


@dataclass(frozen=True)
class Case:
    mocks: dict[str, Mock]
    best: str
    flag: str
    gain: float
    ttft_ms: float  # Of the best one's defaults, as is the next.
    itl_ms: float
    limit_ms: float  # On the p90 of TTFT.
    rate: float = 0.0

    def service_s(self, speed: float) -> float:
        return (self.ttft_ms + (OUTPUT_TOKENS - 1) * self.itl_ms) / speed / 1e3

    def meets(self, replicas: int) -> bool:
        """Work out the best deployment's p90 in a queue behind a round-robin router."""
        gaps = np.random.default_rng(0).gamma(replicas, 1 / self.rate, SIMULATED_REQUESTS)
        free_s, waits_s = [0.0] * self.mocks[self.best].slots, []
        for arrival_s in gaps.cumsum().tolist():
            start_s = max(arrival_s, free_s[0])
            heapq.heapreplace(free_s, start_s + self.service_s(self.gain))
            waits_s.append(start_s - arrival_s)
        return bool(1e3 * np.quantile(waits_s, 0.9) + self.ttft_ms / self.gain <= self.limit_ms)

    @property
    def fewest(self) -> int:
        return next(replicas for replicas in range(1, 100) if self.meets(replicas))

    def engine(self, label: str) -> dict[str, Any]:
        mock = self.mocks[label]
        timing = [self.ttft_ms / mock.speed, self.itl_ms / mock.speed, mock.slots]
        own = [
            f"--{k}={v:.4g}" for k, v in zip(("ttft-ms", "itl-ms", "slots"), timing, strict=True)
        ]
        command = [sys.executable, "-m", "benchmarks.recommend_mock", "--port", "{port}"]
        entry = {"label": label, "command": command, "flags": [*own, *mock.flags]}
        return entry | ({"grid": GRID} if mock.grid else {})


def make_case(seed: int) -> Case:
    chance = random.Random(seed)
    gain, slots = chance.uniform(1.9, 2.5), chance.randint(2, 3)
    flag, cheat = chance.sample(["--kernel b", "--kernel c", "--fused"], 2)
    tunable = (f"--helps={flag}", f"--gain={gain:.4g}", *[f"--cheats={cheat}"] * (seed % 2))
    mocks = [
        Mock(1.0, slots, tunable, grid=True),
        Mock(1.4 * gain, slots, ("--wrong",)),
        Mock(chance.uniform(0.55, 0.7) * gain, slots),
        *([Mock(0.7, slots - 1)] if seed % 3 == 0 else []),
    ]
    names = chance.sample(NAMES, len(mocks))
    labelled = dict(sorted(zip(names, mocks, strict=True), key=lambda pair: pair[0]))
    case = Case(
        labelled, names[0], flag, gain, chance.uniform(60, 120), chance.uniform(35, 50), 300
    )
    capacity = slots / case.service_s(gain)
    return replace(case, rate=round(chance.uniform(1.2, 3.6) * capacity, 1))


def run_once(folder: Path, budget_s: float, seed: int) -> tuple[bool, bool, str]:
    """Return whether the run found the deployment, whether with the fewest replicas, and a row."""
    case, began = make_case(seed), time.monotonic()
    found = tokendyno.recommend(
        engines=[case.engine(label) for label in case.mocks],
        input_len=16,
        output_len=OUTPUT_TOKENS,
        rate=case.rate,
        slo=f"ttft.p90={case.limit_ms:g}ms",
        budget=budget_s,
        gpu_price=1,
        workers=1,
        telemetry=False,
        seed=seed,
        out=folder / f"run-{seed}",
    ).results.recommendation
    took_s, truth = time.monotonic() - began, f"{case.fewest} × {case.best} {case.flag}"
    if found is None:
        return False, False, f"| {seed} | {truth} | nothing | | {took_s:.0f} | no |"
    flags = " ".join(found.flags)
    right = found.engine == case.best and case.flag in flags and found.basis == "measured"
    right &= case.meets(found.replicas) and took_s <= budget_s
    fewest = right and found.replicas == case.fewest
    outcome = "yes" if fewest else "with spare replicas" if right else "no"
    answer = f"{found.replicas} × {found.engine} {flags}"
    return (
        right,
        fewest,
        f"| {seed} | {truth} | {answer} | {found.basis} | {took_s:.0f} | {outcome} |",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--budget", type=parse_budget, default="8m")
    parser.add_argument("--at-once", type=int, default=10)
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.runs)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(given.at_once) as pool:
        folder = given.out or Path(scratch)
        runs = {seed: pool.submit(run_once, folder, given.budget, seed) for seed in seeds}
    found = [
        (False, False, f"| {seed} | | {run.exception()!r} | | | no |")
        if run.exception()
        else run.result()
        for seed, run in runs.items()
    ]
    print("| seed | cheapest | recommended | basis | seconds | found |\n|---|---|---|---|---|---|")
    print("\n".join(row for *_, row in found))
    right, fewest = sum(each[0] for each in found), sum(each[1] for each in found)
    print(f"\n{right} of {given.runs} found it, and {fewest} with the fewest replicas.")
    sys.exit(fewest < 0.9 * given.runs)


if __name__ == "__main__":
    main()
