"""Finds the highest request rate at which an engine meets an SLO, and confirms a rate near it.

It measures open-loop cells, called probes. It doubles or halves their rate, and then bisects.
Probes are too short to prove anything, so one long trial follows, a little below their best rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.answers.acceptance import has_faulty_engine
from harness.budget import Budget
from harness.metrics.slo import (
    QUEUE_S,
    Slo,
    SloCheck,
    SloStatus,
    check_slo,
    least_duration_s,
    screen_slo,
)
from harness.plan.schedule import Schedule, arrange, step_maker
from harness.plan.schema import Plan, PlanError, PlannedEngine
from harness.plan.steps import LoadStep
from harness.results.findings import Verdict
from harness.results.run import CAPACITY_PRECISION, Capacity, Cell, Probe, Results, bracket
from harness.run import slo_trials
from harness.run.cells import is_finished
from harness.run.runner import Runner
from workloads.sampling import sample

MAX_PROBES = 20
MAX_RATE = 20_000.0
PILOT_STREAMS = 16
SOLO_REQUESTS = 8
LEAST_PROBE_REQUESTS = 10
DRAINING = 1.5  # A probe may take this many times its length.
LEAST_BUSY = 1 / 8  # On a server that is busy less of the time, requests hardly ever overlap.
# At the capacity itself a figure equals its limit, and no trial could confirm it.
CONFIRMED_SHARE = 0.9
MOST_LONG_PROBES, LONG_PROBE_STEP = 3, 0.85
LONG_PROBE_REQUESTS = 2  # Times the fewest that could confirm the SLO.
RESERVING_SHARE = 2 / 3  # The confirming trial's time is kept from this share of the budget.


@dataclass(frozen=True)
class Pace:
    """Says how thorough a search is. One that only ranks settings can be short and rough."""

    precision: float = CAPACITY_PRECISION
    first_step: float = 2.0  # The factor between rates. It is squared at each probe, up to 2.
    enough: float = MAX_RATE  # No higher rate is probed.
    probe_s: float = math.inf  # Probes are cut to this, if they keep a few requests.
    wanted: Budget = field(default_factory=Budget)  # After this, twice the precision will do.
    allowed: Budget = field(default_factory=Budget)  # No probe may run past this.

    def has_time(self, probes: Sequence[Probe], seconds: float) -> bool:
        passed, failed = bracket(probes)
        is_narrow = passed and failed and failed <= passed * (1 + self.precision) ** 2
        return (self.wanted if is_narrow else self.allowed).left_s >= DRAINING * seconds


def next_rate(
    probes: Sequence[Probe], start: float, lowest: float, pace: Pace | None = None
) -> float | None:
    """Pick the next rate to probe, no lower than `lowest`, or None when the search is over."""
    pace = pace or Pace()
    most = _rounded(min(pace.enough, MAX_RATE))
    step = min(pace.first_step ** (2 ** min(max(len(probes) - 1, 0), 4)), 2)
    passed = bracket(probes)[0]
    ceiling = min((probe.rate for probe in probes if not probe.passed), default=None)
    if passed and ceiling:
        rate = math.sqrt(passed * ceiling) if ceiling > passed * (1 + pace.precision) else None
    elif passed:
        rate = min(passed * step, most) if passed < most else None
    elif ceiling:
        rate = ceiling / step if ceiling / step >= lowest else None
    else:
        rate = min(start, most)
    return _rounded(rate) if rate and len(probes) < MAX_PROBES else None


def capacity_schedule(plan: Plan) -> Schedule:
    """Make one open-loop step. It sets the engines' limits, and each probe is drawn from it."""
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
    return arrange(maker, [slo_trials.whole_step(maker, planned, load)])


async def bisect_rates(runner: Runner, budget_s: float | None = None) -> None:
    """Find and confirm each engine's capacity. `budget_s` is one engine's time under load."""
    budget_s = budget_s or runner.journal.results.budget_s or slo_trials.DEFAULT_BUDGET_S
    runner.journal.change(budget_s=budget_s)
    found = []
    for group in runner.schedule.groups:
        for engine in group:
            search = RateSearch(runner, engine, budget_s=budget_s)
            await search.bisect()
            found.append(await search.confirm())
            runner.journal.change(capacity=tuple(found))


def is_answered(results: Results) -> bool:
    """Return whether every engine worked and had a valid cell. Overload may invalidate others."""
    measured = {cell.engine for cell in results.cells if cell.verdict is not Verdict.INVALID}
    return (
        all(each.label in measured for each in results.environment.engines)
        and all(map(is_finished, results.cells))
        and not has_faulty_engine(results)
    )


def is_confirmed(results: Results) -> bool:
    return all(each.confirmed for each in results.capacity)


@dataclass
class RateSearch:
    """Searches for one engine's capacity."""

    runner: Runner
    engine: PlannedEngine
    repeat: int = 0
    budget_s: float = math.inf
    pace: Pace = field(default_factory=Pace)
    _probes: list[Probe] = field(default_factory=list)
    _cells: list[Cell] = field(default_factory=list)

    @property
    def _step(self) -> LoadStep:
        return self.runner.schedule.steps[0]

    @property
    def _slo(self) -> Slo:
        assert self._step.slo is not None
        return self._step.slo

    @property
    def _left_s(self) -> float:
        return self.budget_s - sum(map(slo_trials.cost_s, self._cells))

    async def bisect(self, at_least: float | None = None) -> float | None:
        """Return the highest rate that passes a probe. With `at_least`, look no lower than that."""
        step, lowest = self._step, at_least or 0.0
        cell = pilot = await self._closed(PILOT_STREAMS, PILOT_STREAMS)
        start = at_least or (step.load.rate if step.planned.rate else pilot.requests_per_s)
        leap = pilot.requests_per_s if at_least and self.pace.first_step < 2 else None
        while start and is_finished(cell):
            if not (rate := next_rate(self._probes, start, lowest, self.pace)):
                break
            if leap and len(self._probes) == 1:  # It beat the others, so go by its own throughput.
                rate = max(rate, _rounded(min(leap, self.pace.enough)))
            usual_s = round(least_duration_s(rate, (pilot.e2e_ms.mean or 0) / 1000), 1)
            usual_s = min(usual_s, max(self.pace.probe_s, LEAST_PROBE_REQUESTS / rate))
            seconds = slo_trials.stated_s(step.planned, rate) or usual_s
            fits = self.pace.has_time(self._probes, seconds) and self._can_search(seconds)
            if self._probes and not fits:
                break
            cell = await self._probe(rate, seconds)
            if not self._probes[0].passed and len(self._probes) == 1 and not at_least:
                lowest = await self._lowest_worth_trying()
        return bracket(self._probes)[0]

    def _can_search(self, seconds: float) -> bool:
        """Return whether a probe leaves time to confirm the best rate, where that is possible."""
        if slo_trials.stated_s(self._step.planned, 1.0):
            return True
        kept_s = 0.0
        if rate := bracket(self._probes)[0]:
            rate *= CONFIRMED_SHARE
            if slo_trials.least_confirming_s(self._slo, rate) <= self._left_s:
                kept_s = self._reserved_s(rate)
        return self._left_s - seconds >= (kept_s if math.isfinite(self.budget_s) else 0)

    async def _lowest_worth_trying(self) -> float:
        """Return the lowest rate to probe, or infinity if even lone requests miss the SLO."""
        solo = await self._closed(1, SOLO_REQUESTS)
        if not slo_trials.is_promising(self._slo, solo, math.inf):
            check = screen_slo(self._slo, solo)
            verb = "misses" if check.missed else "is not known to meet"
            how = f"{verb} the SLO with one request at a time: {check.reason}"
            self.runner.journal.note(f"{self.engine.label} {how}")
            return math.inf
        return (solo.requests_per_s or math.inf) * LEAST_BUSY

    async def confirm(self) -> Capacity:
        """Measure the one confirming trial, if the budget holds it, and give the answer."""
        slo = self._slo
        rate = await self._rate_to_confirm()
        check = SloCheck(SloStatus.UNKNOWN, "No rate passed.")
        if rate:
            check = await self._confirming_trial(rate)
        best, failed_rate = bracket(self._probes)
        loads = [(c.rate or 0.0, c) for c in self._cells if c.rate or c.concurrency == 1]
        hopeless = None if check.met else slo_trials.missed_at_any_load(slo, loads)
        confirmed = check.met or hopeless is not None
        if check.missed:  # Short probes at lower rates say no more than those above it did.
            best = None
        tried = self._cells[-1] if any(probe.confirming for probe in self._probes) else None
        return Capacity(
            engine=self.engine.label,
            rate=rate if check.met else None if hopeless else best,
            failed_rate=failed_rate,
            slo=str(slo),
            probes=tuple(self._probes),
            confirmed=confirmed,
            reason=hopeless or ("" if check.met else check.reason),
            confirming_s=slo_trials.needed_s(slo, rate, tried) if rate and not confirmed else None,
        )

    async def _rate_to_confirm(self) -> float | None:
        """Pick a rate with room to spare. Long probes lower it, if they meet a rate limit."""
        best = bracket(self._probes)[0]
        if best is None or not all(map(is_finished, self._cells)):
            return None
        easy = [c.rate for c in self._cells if c.rate and c.rate <= best and self._is_promising(c)]
        rate = _rounded(CONFIRMED_SHARE * max([*easy, CONFIRMED_SHARE * best]))
        stated = slo_trials.stated_s(self._step.planned, rate)
        for _ in range(0 if stated else MOST_LONG_PROBES):
            least_s = slo_trials.window_trial_s()
            spare_s = self._left_s - self._reserved_s(rate)
            if spare_s < least_s:
                break
            wanted_s = LONG_PROBE_REQUESTS * self._slo.least_requests / rate
            cell = await self._probe(rate, max(min(wanted_s, spare_s / 2), least_s))
            if self._is_promising(cell):
                is_clean = not any(each.over for each in cell.over_limit.values())
                return rate if is_clean else _rounded(LONG_PROBE_STEP * rate)
            rate = _rounded(LONG_PROBE_STEP * min(rate, slo_trials.admitted_per_s(cell) or rate))
        return rate

    def _reserved_s(self, rate: float) -> float:
        return slo_trials.reserved_s(self._slo, rate, self.budget_s * RESERVING_SHARE)

    def _is_promising(self, cell: Cell) -> bool:
        """Return whether a probe passed with room to spare, and not by one request's luck."""
        requests = LONG_PROBE_REQUESTS * self._slo.least_requests
        return slo_trials.is_promising(self._slo, cell, requests)

    async def _confirming_trial(self, rate: float) -> SloCheck:
        slo, stated = self._slo, slo_trials.stated_s(self._step.planned, rate)
        wanted_s = slo_trials.wanted_confirming_s(slo, rate, self.budget_s)
        seconds = stated or min(wanted_s, self._left_s)
        if stated and not slo_trials.can_confirm(slo, rate, stated):
            reason = "--requests or --duration made the probes too short to confirm it."
            return SloCheck(SloStatus.UNKNOWN, reason)
        if not stated and seconds < slo_trials.least_confirming_s(slo, rate):
            return SloCheck(SloStatus.UNKNOWN, "The budget left no time for a confirming trial.")
        check = check_slo(slo, await self._open(rate, seconds))
        passed = None if check.status is SloStatus.UNKNOWN else check.met
        self._probes.append(Probe(rate=rate, passed=passed, reason=check.reason, confirming=True))
        if check.missed:
            return replace(check, reason=f"The confirming trial missed the SLO: {check.reason}.")
        return check

    async def _probe(self, rate: float, seconds: float) -> Cell:
        """Measure a probe. It passes on its figures alone, and fails only if it is sound."""
        cell = await self._open(rate, seconds)
        screened = screen_slo(self._slo, cell)
        check = screened if screened.met else check_slo(self._slo, cell)
        passed = None if check.status is SloStatus.UNKNOWN else check.met
        self._probes.append(Probe(rate=rate, passed=passed, reason=check.reason))
        return cell

    async def _open(self, rate: float, seconds: float) -> Cell:
        return await self._measure(max(round(rate * seconds), 1), rate=rate)

    async def _closed(self, streams: int, requests: int) -> Cell:
        return await self._measure(requests, concurrency=streams, rate=None)

    async def _measure(self, requests: int, **level: float | None) -> Cell:
        """Measure a load that has its own draw of requests and arrivals."""
        whole = self._step
        seed = whole.load.seed + len(self._cells)
        load = replace(whole.load, requests=requests, duration_s=None, seed=seed, **level)
        step = LoadStep(whole.planned, sample(whole.workload, requests, seed), load)
        planned = slo_trials.place_of(self.runner, self.engine, step, self.repeat)
        self._cells.append(await slo_trials.measure_trial(self.runner, planned))
        return self._cells[-1]

    @property
    def cells(self) -> Sequence[Cell]:
        return self._cells


def _rounded(rate: float) -> float:
    return float(f"{rate:.3g}")
