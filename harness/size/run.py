"""Runs `size`: calibrates the simulator, then checks its advice by measuring one replica."""

import asyncio
import dataclasses
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from harness.answers.acceptance import has_faulty_engine
from harness.budget import parse_budget
from harness.load.records import Records, read_records
from harness.metrics.slo import SERVERS_OWN
from harness.plan.schedule import PlannedCell, Schedule
from harness.plan.schema import PlanError, PlannedEngine
from harness.plan.steps import LoadStep
from harness.progress import Progress
from harness.results.folder import RESULTS, load_results
from harness.results.run import Cell, Results
from harness.results.sizing import Calibration, Routing, SizeOptions, Sizing, Tails
from harness.run.destination import Invocation
from harness.run.runner import Runner
from harness.run.slo_trials import DEFAULT_BUDGET_S, cost_s, measure_trial, place_of, stated_s
from harness.size.calibration import calibrate
from harness.size.decide import conclude, explained, priced
from harness.size.fleets import FleetSearch, capacity_per_s, demands
from harness.size.options import parse_routing, sizing_schedule
from harness.size.predict import compare
from harness.size.tails import tails_in
from harness.size.trials import Measured, Move, TrialPlanner, short_trial_s
from harness.verdict.rules.steadiness import queue_growth

# Calibration is offered this long, but between these shares of the budget. It uses about half.
CALIBRATION_S, CALIBRATION_SHARES = 180.0, (1 / 5, 2 / 3)
CHECKED_SHARES = (0.85, 0.5, 0.7, 0.3)  # Shares of capacity; each workload takes the next.

Measure = Callable[[LoadStep], Awaitable[tuple[Cell, Records | None]]]


def plan_sizing(
    asked: Invocation, budget: str | float | None, routing: str | None, check: bool
) -> tuple[Schedule, "SizeChooser"]:
    """Plan a run of `size`. A resumed run keeps the options that are not given again."""
    stored = asked.folder / RESULTS
    earlier = load_results(stored) if asked.resume and stored.exists() else None
    usual = (earlier and earlier.size_options) or SizeOptions()
    options = SizeOptions(
        routing=usual.routing if routing is None else parse_routing(routing),
        check=check or (usual.check and not asked.flags.get("slo")),
    )
    usual_s = CALIBRATION_S if options.check else DEFAULT_BUDGET_S
    if earlier and earlier.budget_s and options.check == usual.check:
        usual_s = earlier.budget_s
    budget_s = usual_s if budget is None else parse_budget(budget)
    if asked.flags.get("concurrency") and not options.check:
        raise PlanError("Sizing takes no --concurrency. Give --rate, or a trace with timestamps.")
    return sizing_schedule(asked.plan(), options.check), SizeChooser(options, budget_s)


@dataclass(frozen=True)
class SizeChooser:
    options: SizeOptions
    budget_s: float  # Each engine's time under load.

    async def __call__(self, runner: Runner) -> None:
        options = self.options
        runner.journal.change(
            sizing=(), prediction_checks=(), size_options=options, budget_s=self.budget_s
        )
        for engine in itertools.chain(*runner.schedule.groups):
            if not options.check:
                await size_engine(runner, engine, self.budget_s, options.routing)
            elif calibration := await calibrate(runner, engine, self.budget_s):
                await _check(runner, engine, calibration)


def is_answered(results: Results) -> bool:
    """Return whether every engine was calibrated, and no trial was spoiled."""
    calibrated = {calibration.engine for calibration in results.calibration}
    tried = {
        (trial.comparison.engine, trial.comparison.workload, trial.comparison.rate)
        for sizing in results.sizing
        for trial in sizing.trials
        if trial.meets_slo is None
    }
    trials = (cell for cell in results.cells if (cell.engine, cell.workload, cell.rate) in tried)
    return (
        all(each.label in calibrated for each in results.environment.engines)
        and all(fault.code in SERVERS_OWN for cell in trials for fault in cell.faults)
        and not has_faulty_engine(results)
    )


def is_confirmed(results: Results) -> bool:
    """Return whether trials confirm every answer. "No fleet meets the SLO" is an answer too."""
    return all(sizing.basis == "measured" for sizing in results.sizing)


async def size_engine(
    runner: Runner,
    engine: PlannedEngine,
    budget_s: float,
    routing: Routing = "round-robin",
    in_brief: bool = False,
) -> list[Sizing]:
    """Size one engine for each of its steps, and add the answers to the run's results.

    The steps come from `sizing_schedule`. `budget_s` is the time under load, for the calibration
    and all trials. There are no answers if the engine could not be calibrated.
    `in_brief` leaves out the headroom and the other fleets, which take long to simulate.
    """
    journal, steps = runner.journal, runner.schedule.steps_of(engine)
    least_s, most_s = (share * budget_s for share in CALIBRATION_SHARES)
    calibration = await calibrate(runner, engine, min(max(CALIBRATION_S, least_s), most_s))
    if calibration is None:
        return []

    async def measure(step: LoadStep) -> tuple[Cell, Records | None]:
        cell = await measure_trial(runner, place_of(runner, engine, step))
        return cell, read_records(journal.folder / cell.folder) if cell.folder else None

    found: list[Sizing] = []
    left_s = max(budget_s - calibration.probing_s, (1 - CALIBRATION_SHARES[1]) * budget_s)
    for index, step in enumerate(steps):
        journal.tell(Progress(stage=f"simulating replicas of {engine.label}"))
        search, predicted = await asyncio.to_thread(hardest_demand, calibration, step, routing)
        share_s = max(left_s, 0.0) / (len(steps) - index)
        planner = TrialPlanner(search, routing, predicted, step.planned, share_s)
        done = await run_trials(planner, calibration, step, measure)
        left_s -= sum(cost_s(each.cell) for each in done)
        journal.tell(Progress(stage=f"simulating replicas of {engine.label}"))
        sizing = await asyncio.to_thread(
            explained, conclude(planner, done), calibration, step, search, in_brief
        )
        gpus = max([1, *(each.cell.telemetry.gpu.count for each in done if each.cell.telemetry)])
        price = runner.schedule.plan.gpu_price
        found.append(priced(sizing, search, None if price is None else price * gpus))
        journal.change(sizing=(*journal.results.sizing, found[-1]))
    return found


def hardest_demand(
    calibration: Calibration, step: LoadStep, routing: Routing
) -> tuple[FleetSearch, int | None]:
    """Find the peak that needs the most replicas, and return its search with that number."""
    assert step.slo is not None
    peaks = demands(step.workload, step.load)
    searches = [FleetSearch(calibration, demand, step.slo) for demand in peaks]
    fewest = {search: search.fewest(routing) for search in searches}
    return max(fewest.items(), key=lambda found: found[1] or math.inf)


async def run_trials(
    planner: TrialPlanner, calibration: Calibration, step: LoadStep, measure: Measure
) -> list[Measured]:
    """Measure the trials that the planner asks for. Each has its own requests and arrivals."""
    done: list[Measured] = []
    server, demand = calibration.server, planner.search.demand
    while move := planner.next_move(done):
        trial = _trial_step(planner, step, move, seed=len(done) + 1)
        cell, records = await measure(trial)
        if records and move.replicas and demand.load.rate and trial.load.replay:
            cell = _with_queue_growth(cell, records, demand.rate / move.replicas)
        tails = tails_in(server, trial.workload, records) if records else Tails()
        comparison = compare(server, trial, cell)
        done.append(Measured(move.replicas, move.confirming, cell, comparison, tails))
    return done


def _trial_step(planner: TrialPlanner, step: LoadStep, move: Move, seed: int) -> LoadStep:
    search, count = planner.search, move.requests
    if move.replicas:
        return LoadStep(step.planned, *search.share(move.replicas, planner.routing, count, seed))
    name = f"{step.workload.name}, idle at {search.demand.rate:.4g} req/s"
    load = replace(step.load, concurrency=1, rate=None, requests=count, duration_s=None)
    return LoadStep(step.planned, replace(search.drawn(count, seed), name=name), load)


def _with_queue_growth(cell: Cell, records: Records, rate: float) -> Cell:
    """Check the queue of a steady share that was sent as a replay, which the verdict does not."""
    header = replace(records.header, load=replace(records.header.load, rate=rate))
    growth = queue_growth(dataclasses.replace(records, header=header))
    return replace(cell, findings=(*cell.findings, growth)) if growth else cell


async def _check(runner: Runner, engine: PlannedEngine, calibration: Calibration) -> None:
    """Measure each load beside its prediction. Add an open loop where the plan has none."""

    async def measure(step: LoadStep, capacity: float) -> None:
        cell = await runner.measure(PlannedCell(engine, step))
        if cell.requests_ok:
            comparison = compare(calibration.server, step, cell)
            share = step.load.rate and step.load.rate / capacity
            earlier = runner.journal.results.prediction_checks
            checks = *earlier, replace(comparison, capacity_share=share)
            runner.journal.change(prediction_checks=checks)

    workloads = itertools.groupby(runner.schedule.steps_of(engine), lambda step: step.planned)
    for (_, steps), share in zip(workloads, itertools.cycle(CHECKED_SHARES)):
        for step in steps:
            capacity = capacity_per_s(calibration, step.workload)
            await measure(step, capacity)
        if step.load.concurrency:
            rate = float(f"{share * capacity:.3g}")
            count = max(round(rate * (stated_s(step.planned, rate) or short_trial_s(rate, 0))), 2)
            load = replace(step.load, concurrency=None, rate=rate, requests=count, duration_s=None)
            await measure(LoadStep(step.planned, step.workload, load), capacity)
