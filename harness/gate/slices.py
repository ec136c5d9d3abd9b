"""Cuts a load into the short slices that a live gate's two sides take in turn."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.gate.options import GateRules
from harness.metrics.catalog import find_metric
from harness.plan.steps import OPEN_LOOP_REQUESTS, REQUESTS_PER_STREAM, LoadStep
from harness.results.run import Cell
from harness.thresholds import MIN_SAMPLES
from workloads.request import Request

SLICE_S = 0.3  # In a shorter slice, the overhead of a cell would take most of the time.
WAVES = 2  # The fewest requests per stream that leave a steady window.
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
OPEN_LOOP_S = 2.0
OPEN_LOOP_LATENCIES = 8  # A queue takes a few requests' time to settle.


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
