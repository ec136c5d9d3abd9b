"""Cuts a load into the short slices that a live gate's sides take, and groups them into rounds.

A round is one sample: ABBA or BAAB on the same requests. Its two sides have the same mean time, so
a steady drift of the machine cancels within it.
"""

import math
import random
from collections.abc import Sequence
from statistics import geometric_mean

from msgspec import Struct
from msgspec.structs import replace

from harness.gate.options import GateRules
from harness.metrics.catalog import find_metric, spoiled_by
from harness.plan.steps import OPEN_LOOP_REQUESTS, REQUESTS_PER_STREAM, LoadStep
from harness.results.run import Cell, Point
from harness.thresholds import MIN_SAMPLES
from harness.verdict.rules.client import FELL_BEHIND
from workloads.request import Request

SLICE_S = 0.3  # In a shorter slice, the overhead of a cell would take most of the time.
WAVES = 2  # The fewest requests per stream that leave a steady window.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
OPEN_LOOP_S = 2.0
OPEN_LOOP_LATENCIES = 8  # A queue takes a few requests' time to settle.
PAIRS_IN_ROUND = 2
WITHOUT_RAMPS = ("steady_output_tokens_per_s", "late_tokens_per_s")
MAX_LEFT_OUT_SHARE = 0.5  # At most this share of a load's rounds may be left out,
FEW_ROUNDS = 3  # or this many, if that is more.


def slice_size(step: LoadStep, rules: GateRules, first: Cell | None) -> int | None:
    """Return the requests per slice, or None for the whole cell. `first` refines the size."""
    load, workload = step.load, step.workload
    # Slicing would break sessions and prefix reuse, and a floor is set for the whole cell.
    linked = workload.conversations < len(workload.requests) or workload.reusable_tokens
    if load.replay or linked or rules.floors:
        return None
    latencies = [metric for metric in rules.metrics if not find_metric(metric).higher_is_better]
    tails = [name.rpartition(".")[2] for name in latencies if not name.startswith("itl")]
    least = max((MIN_SAMPLES.get(tail, 1) for tail in tails), default=1)
    if load.rate:
        least = max(least, OPEN_LOOP_REQUESTS, math.ceil(load.rate * OPEN_LOOP_S))
        latency_s = ((first and first.e2e_ms.mean) or 0) / 1000
        wanted = math.ceil(load.rate * latency_s * OPEN_LOOP_LATENCIES)
    else:
        streams = load.concurrency or 1
        waves = 1 if streams == 1 else REQUESTS_PER_STREAM if latencies else WAVES
        # With mixed lengths, one request per slice would give short requests too much weight.
        even = len({(each.input_tokens, each.output_tokens) for each in workload.requests}) == 1
        least = max(least, streams * waves, 1 if even else REQUESTS_PER_STREAM)
        wanted = streams * round(((first and first.requests_per_s) or 0) * SLICE_S / streams)
    whole = _requests(step)
    return None if least >= whole else int(min(max(least, wanted), whole))


def cut(step: LoadStep, size: int | None, number: int) -> LoadStep:
    """Return round `number`'s slice. Successive rounds cycle through all the cell's requests."""
    if size is None:
        return LoadStep(step.planned, step.workload, step.load, is_slice=True)
    count = int(min(_requests(step), len(step.workload.requests)))
    dealt = replace(step.workload, requests=_mixed(step.workload.requests[:count]))
    places = range(number * size % count, number * size % count + size)
    requests = tuple(replace(dealt.at(place), arrival_s=None) for place in places)
    load = replace(step.load, requests=size, duration_s=None, seed=step.load.seed + number)
    workload = replace(step.workload, requests=requests)
    return LoadStep(step.planned, workload, load, is_slice=True, cut_from=step.hash)


def is_stated(step: LoadStep) -> bool:
    """Return whether the user said how many requests to send, or for how long."""
    return bool(step.planned.requests or step.planned.duration)


def unbroken(step: LoadStep) -> LoadStep:
    """Return the whole load under a name of its own, so that it is never averaged with slices."""
    workload = replace(step.workload, name=f"{step.workload.name}, unbroken")
    return LoadStep(step.planned, workload, step.load)


def expected_s(step: LoadStep, taken: Sequence[Cell]) -> float:
    """Estimate how long one side needs for the whole load, from the slices that it has taken."""
    load = step.load
    rate = load.rate or min((cell.requests_per_s or math.inf for cell in taken), default=math.inf)
    return load.duration_s or (load.requests or 0) / rate


def _mixed(requests: Sequence[Request]) -> tuple[Request, ...]:
    """Order the requests so that any few in a row span the range of lengths."""
    by_length = sorted(requests, key=lambda each: (each.output_tokens, each.input_tokens))
    order = sorted(range(len(requests)), key=lambda place: place * GOLDEN_RATIO % 1)
    return tuple(request for _, request in sorted(zip(order, by_length, strict=True)))


def _requests(step: LoadStep) -> float:
    """Count the whole cell's requests. A closed loop that runs for a set time has no limit."""
    load = step.load
    if load.rate and load.duration_s:
        return max(round(load.rate * load.duration_s), 1)
    return load.requests or math.inf


class Round(Struct, frozen=True):
    baseline: tuple[Cell, ...]
    candidate: tuple[Cell, ...]

    @property
    def cells(self) -> tuple[Cell, ...]:
        return self.baseline + self.candidate

    def figures(self, metric: str) -> tuple[float, float] | None:
        """Return the baseline's and the candidate's figure, or None if a slice lacks it."""
        steadied = find_metric(metric).higher_is_better and metric not in WITHOUT_RAMPS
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
