"""Runs `size`: calibrates the simulator, then checks its advice by measuring one replica."""

import asyncio
import itertools
import math
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.budget import parse_budget
from harness.metrics.slo import QUEUE_S, Slo, least_duration_s
from harness.plan.schedule import PlannedCell, Schedule
from harness.plan.schema import PlanError, PlannedEngine
from harness.plan.steps import LoadStep
from harness.progress import Progress
from harness.results.run import Results
from harness.results.sizing import Calibration, Routing, Sizing, Trial
from harness.run.destination import Invocation
from harness.run.runner import Runner
from harness.size.calibration import calibrate
from harness.size.decide import conclude, corrected_slo, judge, next_replicas, priced
from harness.size.fleets import FleetSearch, capacity_per_s, demands, independent
from harness.size.options import parse_routing, sizing_schedule
from harness.size.predict import compare

LONGEST_TRIAL_S = 90.0
IDLE_REQUESTS = (4, 100)
CHECKED_SHARES = (0.85, 0.5, 0.7, 0.3)  # Shares of capacity; each workload takes the next.


def plan_sizing(
    asked: Invocation, budget: str | float, routing: str, check: bool
) -> tuple[Schedule, "SizeChooser"]:
    if asked.flags.get("concurrency") and not check:
        raise PlanError("Sizing takes no --concurrency. Give --rate, or a trace with timestamps.")
    chooser = SizeChooser(parse_budget(budget), parse_routing(routing), check)
    return sizing_schedule(asked.plan(), check), chooser


@dataclass(frozen=True)
class SizeChooser:
    budget_s: float  # The time for each engine's probes.
    routing: Routing
    check: bool  # Only compare predictions with measurements of the plan's loads.

    async def __call__(self, runner: Runner) -> None:
        journal = runner.journal
        journal.change(sizing=(), prediction_checks=())
        for engine in itertools.chain(*runner.schedule.groups):
            if not (calibration := await calibrate(runner, engine, self.budget_s)):
                continue
            if self.check:
                await _check(runner, engine, calibration)
                continue
            for step in runner.schedule.steps_of(engine):
                sizing = await Sizer(runner, engine, calibration, step, self.routing).size()
                journal.change(sizing=(*journal.results.sizing, sizing))


def is_answered(results: Results) -> bool:
    """Return whether every trial was usable. "No fleet meets the SLO" counts as an answer."""
    calibrated = {calibration.engine for calibration in results.calibration}
    return (
        all(each.label in calibrated for each in results.environment.engines)
        and all(trial.meets_slo is not None for each in results.sizing for trial in each.trials)
        and not results.has_faulty_engine
    )


@dataclass
class Sizer:
    """Sizes one engine for one demand."""

    runner: Runner
    engine: PlannedEngine
    calibration: Calibration
    step: LoadStep
    routing: Routing
    _trials: list[Trial] = field(default_factory=list)
    _gpus: int = 1  # The GPUs of one replica.

    async def size(self) -> Sizing:
        slo = self.step.slo
        assert slo is not None
        self.runner.journal.tell(Progress(stage=f"simulating replicas of {self.engine.label}"))
        search, predicted = await asyncio.to_thread(self._hardest, slo)
        replicas = predicted
        if replicas is None and (idle := await self._idle(search)).meets_slo:
            search, replicas = await asyncio.to_thread(self._hardest, corrected_slo(idle, slo))
        while replicas:
            workload, load = search.share(replicas, self.routing, self._count(search, replicas))
            await self._try(LoadStep(self.step.planned, workload, load), replicas)
            replicas = next_replicas(self._trials, slo, search.least)
            first_miss = len(self._trials) == 1 and self._trials[0].meets_slo is False
            if first_miss and (await self._idle(search)).meets_slo is False:
                break
        price = self.runner.schedule.plan.gpu_price
        sizing = await asyncio.to_thread(
            conclude, self.calibration, self.step, search, self.routing, predicted, self._trials
        )
        return priced(sizing, search, None if price is None else price * self._gpus)

    def _hardest(self, slo: Slo) -> tuple[FleetSearch, int | None]:
        """Find the peak that needs the most replicas, and return its search with that number."""
        peaks = demands(self.step.workload, self.step.load)
        searches = [FleetSearch(self.calibration, demand, slo) for demand in peaks]
        fewest = {search: search.fewest(self.routing) for search in searches}
        return max(fewest.items(), key=lambda found: found[1] or math.inf)

    def _count(self, search: FleetSearch, replicas: int) -> int:
        return _trial_requests(self.step, search.demand.rate / replicas, search.latency_s)

    async def _idle(self, search: FleetSearch) -> Trial:
        fitting = round((self.step.planned.duration or QUEUE_S) / 2 / max(search.latency_s, 1e-3))
        count = min(max(fitting, IDLE_REQUESTS[0]), IDLE_REQUESTS[1])
        name = f"{self.step.workload.name}, idle at {search.demand.rate:.4g} req/s"
        workload = replace(independent(search.demand.workload.take(count)), name=name)
        load = replace(self.step.load, concurrency=1, rate=None, requests=count, duration_s=None)
        return await self._try(LoadStep(self.step.planned, workload, load), None)

    async def _try(self, step: LoadStep, replicas: int | None) -> Trial:
        assert step.slo is not None
        # Another rate or routing may have stored a cell of the same name, so match by hash.
        cells = self.runner.journal.results.cells
        alike = [c for c in cells if (c.engine, c.point) == (self.engine.label, step.point)]
        unused = max((cell.repeat + 1 for cell in alike), default=0)
        repeat = next((cell.repeat for cell in alike if cell.workload_hash == step.hash), unused)
        cell = await self.runner.measure(PlannedCell(self.engine, step, repeat))
        self._gpus = max(cell.telemetry.gpu.count if cell.telemetry else 1, self._gpus)
        comparison = compare(self.calibration.server, step, cell)
        self._trials.append(judge(cell, comparison, step.slo, replicas))
        return self._trials[-1]


def _trial_requests(step: LoadStep, rate: float, latency_s: float) -> int:
    needed_s = min(least_duration_s(rate, latency_s), LONGEST_TRIAL_S)
    return step.planned.requests or max(round(rate * (step.planned.duration or needed_s)), 2)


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
            count = _trial_requests(step, rate, latency_s=0)
            load = replace(step.load, concurrency=None, rate=rate, requests=count, duration_s=None)
            await measure(LoadStep(step.planned, step.workload, load), capacity)
