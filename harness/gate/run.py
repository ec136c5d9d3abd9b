"""Runs a gate. Live sides take short slices of load in turn, until it can decide."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harness.budget import Budget, in_words
from harness.gate.decide import LOOKS, MIN_SAMPLES
from harness.gate.decision import Decision, Outcome
from harness.gate.inputs import LiveGate, StoredRun, judge_runs, open_sides, plan_gate
from harness.gate.options import GateRules
from harness.gate.slices import (
    PAIRS_IN_ROUND,
    cut,
    expected_s,
    is_stated,
    slice_size,
    turns,
    unbroken,
    whole_rounds,
)
from harness.gate.stopping import Effort, Pacer, time_needed, with_loads_not_reached
from harness.plan.schedule import PlannedCell, Schedule
from harness.plan.steps import LoadStep
from harness.progress import Gauge, Progress
from harness.results.run import Cell, Point
from harness.run.bench import PROFILE_REPEAT
from harness.run.destination import Invocation
from harness.run.runner import Chooser, Runner
from harness.verify.side_dose import SHARE, probe_briefly
from tokendyno_errors import UsageError

# Time reserved from the budget, for stopping the engines and writing the report.
WRAP_UP_S = 5.0
WRAP_UP_SHARE = 0.02
PROBING_SHARE_OF_REST = 0.9  # A dose that the budget cuts off would lose what it found.
# An undecided gate restarts its sides once they have run for this long,
RESTART_AFTER_S = 30.0
RESTART_AFTER_STARTS = 4  # and for this many times as long as a start takes.
SLICES = "This is a gate's run: each cell is a short slice of load, with its own ramp-up."


class GateRun(NamedTuple):
    decision: Decision
    folder: Path | None  # Where the gate's own files go.
    runs: list[Path]  # The runs that hold both sides' figures.


def run_gate(
    asked: Invocation,
    texts: tuple[str, str],
    commands: tuple[str | None, str | None],
    rules: GateRules,
    budget: Budget,
    measure: Callable[[Schedule, Chooser[Decision]], Decision],
) -> GateRun:
    """Judge two stored runs, or else have `measure` run the sides that are live."""
    old, new = open_sides(texts, commands)
    if isinstance(old, StoredRun) and isinstance(new, StoredRun):
        if asked.given_plan or asked.flags.keys() - {"agreement"} or asked.resume:
            raise UsageError(
                "Two stored runs are only compared, so they take no plan or load flags."
            )
        rules = replace(rules, agreement=asked.flags.get("agreement") is not False)
        return GateRun(judge_runs(old, new, rules), asked.out, [old.folder, new.folder])
    sides = plan_gate((old, new), commands, asked.plan_file, asked.flags, rules)
    rules = replace(rules, agreement=sides.schedule.plan.agreement)

    async def choose(runner: Runner) -> Decision:
        gate = Gate(runner, sides, rules, budget)
        with suppress(TimeoutError):
            async with asyncio.timeout(gate.left_s if budget.total_s < math.inf else None):
                await (gate.take_slices() if gate.alternates else gate.take_cells())
                await gate.probe()
                await gate.profile_failures()
        runner.servers.forgo_fidelity()  # No time is left to measure it.
        return gate.conclude()

    return GateRun(measure(sides.schedule, choose), asked.folder, [asked.folder])


class Gate:
    def __init__(self, runner: Runner, sides: LiveGate, rules: GateRules, budget: Budget) -> None:
        self._runner, self._sides, self._rules, self._budget = runner, sides, rules, budget
        self._schedule, self._journal = runner.schedule, runner.journal
        first, last = (self._schedule.steps_of(self._schedule.engines[at]) for at in (0, -1))
        self._steps = {step.point: step for step in first + last}
        self.alternates = len(self._schedule.groups[0]) == 2 and first == last
        # Slices give a server rests, so a stated load that is cut up is also sent whole.
        self._unbroken = {
            point: unbroken(step)
            for point, step in self._steps.items()
            if is_stated(step) and self._is_cut(step)
        }
        efforts = {point: Effort() for point in self._steps}
        for whole in self._unbroken.values():
            efforts[whole.point] = Effort(unbroken=True)
        self._pacer = Pacer(self._schedule.plan.repeats, efforts)
        self._starts = 0
        self._start_s = self._started_at_s = 0.0

    def _is_cut(self, step: LoadStep) -> bool:
        if self.alternates:
            return slice_size(step, self._rules, None) is not None
        planned = PlannedCell(self._schedule.engines[0], step)
        return self._like_stored(planned).step.cut_from is not None

    @property
    def left_s(self) -> float:
        total_s = self._budget.total_s
        if total_s == math.inf:
            return total_s
        return self._budget.left_s - min(WRAP_UP_S + WRAP_UP_SHARE * total_s, total_s / 2)

    async def take_slices(self) -> None:
        self._journal.note(SLICES)
        self._count_stored_rounds()
        decision = None
        if self._journal.results.cells:
            await self._runner.servers.judge_fidelity()
            decision = self._judge()
        wholes = {step.point: step for step in self._unbroken.values()}
        while point := self._next_load(decision):
            if not self._starts or self._is_time_to_restart(point):
                await self._start()
            began_s = self._budget.spent_s
            if point in wholes:
                await self._take_whole(wholes[point], self._pacer.efforts[point].rounds)
            else:
                await self._take_round(self._steps[point])
            self._count(point, 1, began_s)
            decision = self._judge()
            self._show(decision, point)

    def _next_load(self, decision: Decision | None) -> Point | None:
        for point, whole in self._unbroken.items():
            pair_s = sum(expected_s(whole, taken) for taken in self._cells_at(point))
            self._pacer.efforts[whole.point].expected_s = pair_s
        for_probes_s = SHARE * self._budget.spent_s if self._rules.agreement else 0
        return self._pacer.next_load(decision, self._budget.spent_s, self.left_s - for_probes_s)

    async def _take_whole(self, step: LoadStep, repeat: int) -> None:
        engines = self._schedule.engines
        for engine in reversed(engines) if repeat % 2 else engines:
            await self._runner.measure(PlannedCell(engine, step, repeat))

    async def _take_round(self, step: LoadStep) -> None:
        old, new = self._cells_at(step.point)
        done = whole_rounds(old, new)
        number = min(set(range(len(done) + 1)) - done.keys())
        size = slice_size(step, self._rules, done[0].baseline[0] if number else None)
        piece = cut(step, size, number)
        for side, repeat in turns(step.point, number, self._schedule.plan.seed):
            await self._runner.measure(PlannedCell(self._schedule.engines[side], piece, repeat))

    async def _start(self) -> None:
        began_s = self._budget.spent_s
        await self._runner.servers.load(self._schedule.engines)
        await self._runner.servers.judge_fidelity()
        self._starts += 1
        self._started_at_s = self._budget.spent_s
        self._start_s = self._started_at_s - began_s

    def _is_time_to_restart(self, point: Point) -> bool:
        """Restart the sides now and then, since one start may be a little faster than the next."""
        if all(engine.url for engine in self._schedule.engines):
            return False
        if any(map(is_stated, self._steps.values())):
            return False  # A restart would undo the wear that the stated load is there to show.
        turn_s = max(RESTART_AFTER_S, RESTART_AFTER_STARTS * self._start_s)
        undecided = self._pacer.efforts[point].rounds >= self._pacer.least_rounds
        return undecided and min(self._budget.spent_s - self._started_at_s, self.left_s) > turn_s

    async def take_cells(self) -> None:
        """Measure whole repeats of sides that cannot alternate, and double them if undecided."""
        schedule, pairs = self._schedule, self._schedule.plan.repeats
        undecided = set(self._pacer.efforts)
        for look in range(LOOKS):
            cells = [
                self._like_stored(cell)
                for group in schedule.groups
                for cell in schedule.cells(group, range(look * pairs, (look + 1) * pairs))
                if cell.step.point in undecided
            ]
            cells = [*self._owed_whole(look, undecided), *cells]
            self._journal.expect(cells)
            for cell in cells:
                await self._runner.servers.ready_for(cell)
                began_s = self._budget.spent_s
                await self._runner.measure(cell)
                self._count(cell.step.point, cell.engine is schedule.engines[-1], began_s)
            await self._runner.servers.judge_fidelity()
            if not (undecided := self._judge().undecided()):
                break

    def _owed_whole(self, look: int, undecided: set[Point]) -> list[PlannedCell]:
        """List the unbroken loads for the one live side, where the stored side is a gate's run."""
        return [
            PlannedCell(self._schedule.engines[0], step, repeat)
            for step in self._unbroken.values()
            if step.point in undecided
            for repeat in range(look, MIN_SAMPLES if look else 1)
        ]

    def _like_stored(self, planned: PlannedCell) -> PlannedCell:
        """Cut the live side's load into slices too, if the stored side is a gate's run."""
        step, sides = planned.step, (self._sides.baseline, self._sides.candidate)
        stored = (c for side in sides if isinstance(side, StoredRun) for c in side.results.cells)
        slices = [cell for cell in stored if cell.is_slice and cell.point == step.point]
        if not slices or slices[-1].workload_hash == step.hash:
            return planned
        size = slices[-1].requests_ok + slices[-1].requests_failed + slices[-1].requests_cancelled
        return PlannedCell(planned.engine, cut(step, size or None, planned.repeat), planned.repeat)

    async def probe(self) -> None:
        """Probe the live sides under their highest load, unless the candidate cannot pass."""
        if self._judge().outcome in (Outcome.PASS, Outcome.INCONCLUSIVE):
            seconds = min(SHARE * self._budget.spent_s, PROBING_SHARE_OF_REST * self.left_s)
            await probe_briefly(self._runner, self._schedule.engines, seconds)

    async def profile_failures(self) -> None:
        """Profile the slower loads, if the plan asks for profiles, to show which kernels grew."""
        slower = {check.point for check in self._judge().checks if check.breakdown}
        for engine in self._schedule.engines:
            for step in self._schedule.profiled(engine):
                if step.point in slower:
                    await self._runner.profile(PlannedCell(engine, step, PROFILE_REPEAT))

    def conclude(self) -> Decision:
        self._journal.change(planned_cells=None)  # The budget may have cut a plan short.
        efforts = self._pacer.efforts
        not_reached = [point for point in efforts if not all(self._cells_at(point))]
        not_reached = [point for point in not_reached if not efforts[point].rounds]
        decision = with_loads_not_reached(
            self._judge(), not_reached, everything=len(not_reached) == len(efforts)
        )
        if self._starts:
            decision = replace(decision, notes=(self._coverage_note(), *decision.notes))
        # Sides that cannot alternate stop after their repeats, however much time is left.
        if decision.undecided() and (self.alternates or self.left_s <= 0):
            return replace(
                decision, out_of_time=time_needed(decision, efforts, self._budget.spent_s)
            )
        return decision

    def _coverage_note(self) -> str:
        rounds = sum(self._pacer.efforts[point].rounds for point in self._steps)
        taken = f"{rounds * PAIRS_IN_ROUND} pairs of slices in {in_words(self._budget.spent_s)}"
        starts = "this one start" if self._starts == 1 else f"these {self._starts} starts"
        return (
            f"The sides took {taken}. The bounds cover the machine's noise for {starts} of each "
            "side, and not how another start might differ."
        )

    def _count_stored_rounds(self) -> None:
        """Count the rounds that a resumed run has already measured."""
        for point, effort in self._pacer.efforts.items():
            old, new = self._cells_at(point)
            rounds = [each.cells for each in whole_rounds(old, new).values()]
            for cells in zip(old, new, strict=False) if effort.unbroken else rounds:
                effort.rounds += 1
                effort.seconds += sum(cell.duration_s or 0 for cell in cells)

    def _count(self, point: Point, rounds: int, began_s: float) -> None:
        self._pacer.efforts[point].rounds += rounds
        self._pacer.efforts[point].seconds += self._budget.spent_s - began_s

    def _cells_at(self, point: Point) -> Sequence[list[Cell]]:
        """Return each live side's cells at this load."""
        cells = [cell for cell in self._journal.results.cells if cell.point == point]
        return [[c for c in cells if c.engine == each.label] for each in self._schedule.engines]

    def _judge(self) -> Decision:
        so_far = replace(self._journal.results, complete=True)
        baseline, candidate = (
            StoredRun(self._journal.folder, so_far, side) if isinstance(side, str) else side
            for side in (self._sides.baseline, self._sides.candidate)
        )
        return judge_runs(baseline, candidate, self._rules, 1 if self.alternates else LOOKS)

    def _show(self, decision: Decision, latest: Point) -> None:
        gauges = []
        for check in decision.checks:
            quiet = check.guard_margin and check.outcome is Outcome.PASS
            if check.point in self._steps and not quiet and (found := check.slowdown):
                low, high = found.low or 0.0, found.high or 0.0
                margin = check.guard_margin or decision.margin
                pairs = self._pacer.efforts[check.point].rounds * PAIRS_IN_ROUND
                text = (
                    f"{check.point} · {check.subject}: slowdown {found.value:+.1%} ({low:+.1%} to "
                    f"{high:+.1%}), margin {margin * 100:g}%, {pairs:,} pairs"
                )
                gauges.append(Gauge(text, low / margin, high / margin, check.outcome))
        self._journal.tell(Progress(stage=str(latest), gauges=tuple(gauges), fleeting=True))
