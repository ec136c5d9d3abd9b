"""Checks the SLO of the setting that `tune` recommends, in one long trial after the search."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from harness.capacity import CONFIRMED_SHARE
from harness.metrics.slo import SloCheck, SloStatus, check_slo
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.results.run import Cell
from harness.results.tuning import Setting, SloOutcome, Trial
from harness.run import slo_trials
from harness.run.runner import Runner
from workloads.sampling import sample

SLACK = 1.2  # A factor on the trial's time, for starting, draining and a slower pace.
USUAL_SHARE, MOST_SHARE = 0.2, 0.5  # Of an engine's budget.


@dataclass(frozen=True)
class SloTrial:
    """The trial of one setting, sized from that setting's latest trial in the search."""

    whole: LoadStep  # The tuned load, with all of its workload.
    rate: float  # The requests per second that the trial will get.
    start_s: float

    @classmethod
    def of(
        cls,
        whole: LoadStep,
        setting: Setting | None,
        trials: Sequence[Trial],
        cells: Sequence[Cell],
        by_rate: bool,
    ) -> "SloTrial | None":
        own = [each for each in trials if each.setting == setting and each.value is not None]
        if not own:
            return None
        if by_rate:
            rate = float(f"{CONFIRMED_SHARE * min(each.value or 0 for each in own):.3g}")
            whole = LoadStep(whole.planned, whole.workload, replace(whole.load, rate=rate or None))
        else:
            key = own[-1].engine, own[-1].repeat
            paces = (cell.requests_per_s for cell in cells if (cell.engine, cell.repeat) == key)
            rate = whole.load.rate or next(paces, None) or 0.0
        return cls(whole, rate, max(each.start_s for each in own)) if rate else None

    @property
    def least_s(self) -> float:
        assert self.whole.slo is not None
        replay_s = len(self.whole.workload.requests) / self.rate if self.whole.load.replay else 0
        return max(slo_trials.least_confirming_s(self.whole.slo, self.rate), replay_s)

    def reserved_s(self, budget_s: float) -> float:
        """Return the time that the search must leave, or 0 if the budget is too small to try."""
        least_s = SLACK * (self.start_s + self.least_s)
        if least_s > MOST_SHARE * budget_s:
            return 0.0
        wanted_s = SLACK * (self.start_s + self._wanted_s)
        return max(SLACK * least_s, min(wanted_s, USUAL_SHARE * budget_s))

    @property
    def _wanted_s(self) -> float:
        assert self.whole.slo is not None
        return max(slo_trials.wanted_confirming_s(self.whole.slo, self.rate, 0), self.least_s)

    async def run(self, runner: Runner, engine: PlannedEngine, left_s: float) -> SloOutcome:
        assert self.whole.slo is not None
        seconds = min(left_s / SLACK - self.start_s, self._wanted_s)
        check = SloCheck(SloStatus.UNKNOWN, "The budget left no time for a confirming trial.")
        cell = None
        if seconds >= self.least_s:
            planned = slo_trials.place_of(runner, engine, self._step(math.floor(seconds)))
            try:
                cell = await asyncio.wait_for(slo_trials.measure_trial(runner, planned), left_s)
                check = check_slo(self.whole.slo, cell)
            except TimeoutError:
                check = SloCheck(SloStatus.UNKNOWN, "The budget ended the confirming trial.")
        needed_s = slo_trials.needed_s(self.whole.slo, self.rate, cell)
        return SloOutcome(
            met=None if check.status is SloStatus.UNKNOWN else check.met,
            reason=check.reason,
            rate=self.whole.load.rate,
            requests=cell.requests_ok if cell else 0,
            duration_s=cell.duration_s if cell else None,
            confirming_s=None if check.met else needed_s and max(needed_s, self.least_s),
        )

    def _step(self, seconds: float) -> LoadStep:
        workload, load = self.whole.workload, self.whole.load
        seconds = max(seconds, self.least_s)
        count = math.ceil(self.rate * seconds)
        if not load.replay:
            workload = sample(workload, count, load.seed + 1)
        if load.concurrency:
            load = replace(load, requests=None, duration_s=seconds)
        else:
            load = replace(load, requests=count, duration_s=None)
        named = replace(workload, name=f"{workload.name}, SLO trial")
        return LoadStep(self.whole.planned, named, load)
