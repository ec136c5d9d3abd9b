"""Simulates `tune`, to count how often it finds the best setting or confirms a false gain.

python -m benchmarks.tuning_simulation [--runs 100]
"""

import argparse
import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.tuning_mock import GRID, Flags, Landscape
from harness.results.tuning import Ending, Setting, Stage, Trial
from harness.tune.decide import Conclusion, conclude
from harness.tune.objective import Objective
from harness.tune.options import grid_space
from harness.tune.search import Move, Search, patience_s
from harness.tune.space import Space

BUDGET_S = 180.0
LOOK_S = 0.25  # How often a load reports its progress.
NEAR = 0.9
FIRST_SEED = 100  # The search's constants were chosen on lower seeds.


@dataclass(frozen=True)
class Machine:
    """A simulated engine. Its noise and drift are shares of its speed."""

    speed: Callable[[Flags], float]
    fault: Callable[[Flags], str | None] = lambda flags: None
    start_s: float = 1.5
    load_s: float = 0.8  # At a speed of 1.
    load_noise: float = 0.02
    start_noise: float = 0.0
    drift: float = 0.0


def flags_of(setting: Setting) -> Flags:
    return {name.removeprefix("--"): "".join(value) for name, *value in setting}


def at_random(space: Space, trials: Sequence[Trial], seed: int) -> Setting | None:
    """Propose settings in random order, as a baseline for tune's own proposals."""
    places = list(itertools.product(*(range(len(each.choices)) for each in space.dimensions)))
    random.Random(seed).shuffle(places)
    tried = {trial.setting for trial in trials}
    return next((each for each in map(space.setting, places) if each not in tried), None)


def simulate(search: Search, machine: Machine) -> tuple[Conclusion, list[Trial]]:
    chance, trials, now_s = random.Random(f"machine {search.seed}"), list[Trial](), 0.0
    phase, luck = chance.uniform(0, math.tau), dict[Setting, float]()
    while move := search.next_move(trials, search.budget_s - now_s):
        loaded = move.beside is not None and trials[-1].stage is Stage.CONFIRMATION
        if not loaded:
            luck = {
                each: chance.gauss(0, machine.start_noise)
                for each in (move.setting, move.beside or ())
            }
        drift = machine.drift * math.sin(phase + math.tau * now_s / search.budget_s)
        noise = math.exp(luck[move.setting] + drift + chance.gauss(0, machine.load_noise))
        trial = _tried(
            search, replace(machine, start_s=0) if loaded else machine, move, trials, noise
        )
        now_s += trial.cost_s
        trials.append(trial)
    return conclude(search.objective, trials, finished=True), trials


def _tried(
    search: Search, machine: Machine, move: Move, trials: Sequence[Trial], noise: float
) -> Trial:
    def ended(ending: Ending, start_s: float, load_s: float = 0, speed: float = 0) -> Trial:
        if start_s + load_s > move.limit_s:
            ending, start_s, load_s, speed = Ending.DROPPED, move.limit_s, 0, 0
        return Trial(
            setting=move.setting,
            stage=move.stage,
            repeat=move.repeat,
            ending=ending,
            fresh_start=move.beside is None,
            value=speed if ending is Ending.MEASURED else None,
            score=speed,
            start_s=start_s,
            load_s=load_s,
        )

    flags = flags_of(move.setting)
    if fault := machine.fault(flags):
        return ended(Ending.FAILED, patience_s(trials)[0] if fault == "hangs" else 0.3)
    speed = machine.speed(flags) * noise
    load_s, best = machine.load_s / speed, max([speed, *(trial.score for trial in trials)])
    for look in range(int(load_s / LOOK_S)) if move.stage is Stage.SEARCH else ():
        if search.is_hopeless(trials, look * LOOK_S, speed / best):
            return ended(Ending.DROPPED, machine.start_s, look * LOOK_S, speed)
    return ended(Ending.MEASURED, machine.start_s, load_s, speed)


def search_of(seed: int, budget_s: float = BUDGET_S) -> Search:
    return Search(grid_space(GRID), Objective(), budget_s, seed)


def share_of_best(search: Search, start_s: float) -> float:
    landscape = Landscape(search.seed)
    found, _ = simulate(search, Machine(landscape.speed, landscape.fault, start_s))
    return landscape.speed(flags_of(found.setting))


def compare_searches(runs: int) -> None:
    print("| start, s | search | within 10% of the best | median share of the best |")
    print("|---|---|---|---|")
    for start_s, name in itertools.product((1.5, 3.0), ("tune", "random")):
        searches = [search_of(FIRST_SEED + run) for run in range(runs)]
        if name == "random":
            searches = [replace(search, propose=at_random) for search in searches]
        shares = [share_of_best(search, start_s) for search in searches]
        near = sum(share >= NEAR for share in shares)
        print(f"| {start_s:g} | {name} | {near} of {runs} | {median(shares):.0%} |")


def count_false_gains(runs: int) -> None:
    """Count confirmed gains where no flag matters. Random search is cheaper and as good here."""
    flat = Machine(lambda flags: 1.0)
    machines = {
        "2% in each load": flat,
        "8% in each load": replace(flat, load_noise=0.08),
        "8% in each load, and a drift of 15%": replace(flat, load_noise=0.08, drift=0.15),
        "2% in each load, and 5% in each start": replace(flat, start_noise=0.05),
        "2% in each load and start, with starts too slow to repeat": replace(
            flat, start_noise=0.02, start_s=15
        ),
    }
    print("| noise | gains confirmed where no flag matters |\n|---|---|")
    for name, machine in machines.items():
        searches = (replace(search_of(seed), propose=at_random) for seed in range(runs))
        confirmed = sum(simulate(search, machine)[0].confirmed for search in searches)
        print(f"| {name} | {confirmed} of {runs} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs = parser.parse_args().runs
    compare_searches(runs)
    print()
    count_false_gains(runs)


if __name__ == "__main__":
    main()
