"""Compares `tune` with random search in real time, on the mock server with 500 settings.

    python -m benchmarks.tuning [--runs 10] [--budget 3m] [--at-once 10] [--out DIR]

A mock mostly sleeps, so several runs share the machine. Each has a different best setting.
"""

import argparse
import itertools
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.tuning_mock import GRID, Landscape
from benchmarks.tuning_simulation import FIRST_SEED, NEAR, at_random, flags_of
from harness.budget import Budget, parse_budget
from harness.results.tuning import Tuning
from harness.run.destination import Invocation
from harness.run.journal import Setup
from harness.run.runner import run
from harness.tune.run import plan_tuner

SEARCHES = ("tune", "random")
LOAD = {"input_len": 16, "output_len": 50, "concurrency": 2, "requests": 2, "warmup": 0}
LIGHT = {"workers": 1, "telemetry": False, "agreement": False}


def tune_once(folder: Path, budget_s: float, name: str, seed: int) -> Tuning:
    command = [sys.executable, "-m", "benchmarks.tuning_mock", "--port", "{port}"]
    mock = {"label": "mock", "command": command, "flags": ["--landscape", seed], "grid": GRID}
    flags = LOAD | LIGHT | {"engines": [mock], "seed": seed}
    tuner = plan_tuner(Invocation(None, flags), Budget(budget_s), None, None)
    if name == "random":
        tuner.searches["mock"] = replace(tuner.searches["mock"], propose=at_random)
    results, _ = run(tuner.schedule, tuner.choose, Setup(folder / f"{name}-{seed}"))
    return results.tuning[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--budget", type=parse_budget, default="3m")
    parser.add_argument("--at-once", type=int, default=10)
    parser.add_argument("--out", type=Path, help="keep the run folders here")
    given = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + given.runs)
    runs = list(itertools.product(seeds, SEARCHES))
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(given.at_once) as pool:
        once = partial(tune_once, given.out or Path(scratch), given.budget)
        futures = {(name, seed): pool.submit(once, name, seed) for seed, name in runs}
        found = {key: future.result() for key, future in futures.items()}
    print("| search | within 10% of the best | median share of the best | confirmed | trials |")
    print("|---|---|---|---|---|")
    for name in SEARCHES:
        own = [found[name, seed] for seed in seeds]
        shares = [Landscape(seed).speed(flags_of(found[name, seed].setting)) for seed in seeds]
        near, confirmed = sum(share >= NEAR for share in shares), sum(t.confirmed for t in own)
        trials = median(len(each.trials) for each in own)
        print(
            f"| {name} | {near} of {len(own)} | {median(shares):.0%} | {confirmed} | {trials:g} |"
        )


if __name__ == "__main__":
    main()
