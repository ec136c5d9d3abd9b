"""Finds the highest request rate at which an engine meets an SLO.

It measures open-loop cells, called probes. It doubles or halves their rate, and then bisects.
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.metrics.slo import QUEUE_S, Slo, least_duration_s, screen_slo
from harness.plan.schedule import PlannedCell, Schedule, arrange, step_maker
from harness.plan.schema import Plan, PlanError, PlannedEngine
from harness.plan.steps import LoadStep
from harness.results.findings import Verdict
from harness.results.run import CAPACITY_PRECISION, Capacity, Cell, Probe, Results
from harness.run.cells import is_finished
from harness.run.runner import Runner

MAX_PROBES = 20
MAX_RATE = 20_000.0
PILOT_STREAMS = 16
SOLO_REQUESTS = 8
LEAST_BUSY = 1 / 8  # On a server that is busy less of the time, requests hardly ever overlap.


def bracket(probes: Sequence[Probe]) -> tuple[float | None, float | None]:
    """Return the highest rate that passed, and the lowest that failed."""
    passed = max((probe.rate for probe in probes if probe.passed), default=None)
    failed = min((probe.rate for probe in probes if not probe.passed), default=None)
    return passed, failed


def next_rate(probes: Sequence[Probe], start: float, lowest: float) -> float | None:
    """Pick the next rate to probe, no lower than `lowest`, or None when the search is over."""
    passed, failed = bracket(probes)
    if passed and failed:
        rate = math.sqrt(passed * failed) if failed > passed * (1 + CAPACITY_PRECISION) else None
    elif passed:
        rate = min(passed * 2, MAX_RATE) if passed < MAX_RATE else None
    elif failed:
        rate = failed / 2 if failed / 2 >= lowest else None
    else:
        rate = min(start, MAX_RATE)
    return float(f"{rate:.3g}") if rate and len(probes) < MAX_PROBES else None


def capacity_schedule(plan: Plan) -> Schedule:
    """Make one open-loop step. It sets the engines' limits, and each probe is made from it."""
    planned, *others = plan.workloads
    if others:
        raise PlanError("Capacity is measured for one workload. Pick one with --workload.")
    if not planned.slo:
        raise PlanError("Capacity needs limits to meet: --slo ttft.p99=500ms,tpot.p99=50ms.")
    if len(planned.rate) > 1:
        raise PlanError("The search picks its own rates. Give one to start from, or none.")
    load = planned.at(rate=(*planned.rate, 1.0)[0])
    if not load.requests:
        load = replace(load, duration_s=load.duration_s or QUEUE_S)
    maker = step_maker(replace(plan, repeats=1))
    return arrange(maker, [maker.make(planned, load)])


async def bisect_rates(runner: Runner) -> None:
    found = []
    for group in runner.schedule.groups:
        for engine in group:
            found.append(await find_capacity(runner, engine))
            runner.journal.change(capacity=tuple(found))


def is_answered(results: Results) -> bool:
    """Return whether every engine worked and had a valid cell. Overload may invalidate others."""
    measured = {cell.engine for cell in results.cells if cell.verdict is not Verdict.INVALID}
    return (
        all(each.label in measured for each in results.environment.engines)
        and all(map(is_finished, results.cells))
        and not results.has_faulty_engine
    )


async def find_capacity(
    runner: Runner, engine: PlannedEngine, repeat: int = 0, at_least: float | None = None
) -> Capacity:
    """Find an engine's capacity. With `at_least`, start at that rate and look no lower."""
    (step,) = runner.schedule.steps
    slo = step.slo
    assert slo is not None
    first = _closed(step, PILOT_STREAMS, PILOT_STREAMS)
    pilot = await runner.measure(PlannedCell(engine, first, repeat))
    start = at_least or (step.load.rate if step.planned.rate else pilot.requests_per_s)
    cell, lowest, probes = pilot, at_least or 0.0, list[Probe]()
    while start and is_finished(cell) and (rate := next_rate(probes, start, lowest)):
        cell = await runner.measure(PlannedCell(engine, _open(step, rate, pilot), repeat))
        check = screen_slo(slo, cell)
        probes.append(Probe(rate=rate, passed=check.met, reason=check.reason))
        if not check.met and len(probes) == 1 and not at_least:
            lowest = await _lowest_worth_trying(runner, engine, step, slo)
    rate, failed_rate = bracket(probes)
    return Capacity(
        engine=engine.label,
        rate=rate,
        failed_rate=failed_rate,
        slo=str(slo),
        probes=tuple(probes),
    )


async def _lowest_worth_trying(
    runner: Runner, engine: PlannedEngine, step: LoadStep, slo: Slo
) -> float:
    """Return the lowest rate to probe, or infinity if even lone requests miss the SLO."""
    solo = await runner.measure(PlannedCell(engine, _closed(step, 1, SOLO_REQUESTS)))
    if not (check := screen_slo(slo, solo)).met:
        verb = "misses" if check.missed else "is not known to meet"
        note = f"{engine.label} {verb} the SLO with one request at a time: {check.reason}"
        runner.journal.note(note)
        return math.inf
    return (solo.requests_per_s or math.inf) * LEAST_BUSY


def _closed(step: LoadStep, streams: int, requests: int) -> LoadStep:
    load = replace(step.load, concurrency=streams, rate=None, requests=requests, duration_s=None)
    return LoadStep(step.planned, step.workload.take(requests), load)


def _open(step: LoadStep, rate: float, pilot: Cell) -> LoadStep:
    duration_s = step.load.duration_s
    if not step.planned.requests and not step.planned.duration:
        latency_s = (pilot.e2e_ms.mean or 0) / 1000
        duration_s = round(least_duration_s(rate, latency_s), 1)
    return LoadStep(
        step.planned, step.workload, replace(step.load, rate=rate, duration_s=duration_s)
    )
