"""Measures every cell of the schedule in order, for `bench` and `profile`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import groupby

from harness.answers.acceptance import unranked
from harness.budget import Budget
from harness.plan.schedule import PlannedCell
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.results.run import Addition
from harness.run import extra_cells
from harness.run.ray.placement import run_on_nodes
from harness.run.runner import Runner
from harness.run.served_by_all import served_by_all

PROFILE_REPEAT = -1  # Its warm-up must share no prompt with a timed cell's.
CELL_OVERHEAD_S = 0.5
SAFETY = 1.15  # On the time that a cell took before.


async def enumerate_cells(
    runner: Runner,
    timed: bool = True,
    after_group: Callable[[Sequence[PlannedEngine]], Awaitable[None]] | None = None,
    budget: Budget | None = None,
) -> None:
    """Measure each cell that the run folder lacks, then any extra cells, then take any profiles."""
    schedule, journal = runner.schedule, runner.journal
    repeats = range(schedule.plan.repeats if timed else 0)
    journal.expect(schedule.cells(schedule.engines, repeats))
    if schedule.plan.placed:
        await run_on_nodes(schedule, journal, timed)
        return
    # Engines that run in turn would each have to start again for an extra repeat.
    if timed and len(schedule.groups) == 1 and len(schedule.engines) > 1:
        journal.change(extra_repeats=schedule.plan.extra_repeats)
    budget = budget or Budget()
    for place, group in enumerate(schedule.groups):
        share = Budget(budget.for_load_s / (len(schedule.groups) - place))
        pending = [cell for cell in schedule.cells(group, repeats) if not journal.find(cell)]
        profiles = [
            PlannedCell(engine, step, PROFILE_REPEAT)
            for engine in group
            for step in schedule.profiled(engine)
        ]
        if busy := {cell.engine.label for cell in pending + profiles}:
            await runner.servers.load([engine for engine in group if engine.label in busy])
        for _, repeat in groupby(pending, key=lambda cell: cell.repeat):
            await _measure_if_time(runner, list(repeat), share)
        if timed:
            await _retake_stalled(runner, group, share)
            await _repeat_undecided(runner, share)
            await _retake_stalled(runner, group, share)
        for cell in profiles:
            await runner.profile(cell)
        if after_group:
            await after_group(group)
    await _compare_on_what_all_served(runner, repeats)


async def _compare_on_what_all_served(runner: Runner, repeats: range) -> None:
    """Measure each load again without the requests that some engine refused."""
    schedule, journal = runner.schedule, runner.journal
    steps: list[LoadStep] = []
    for step in schedule.steps:
        if sum(map(step.takes, schedule.engines)) > 1 and repeats:
            steps += filter(None, [served_by_all(step, journal.results.cells)])
    narrowed = replace(schedule, steps=tuple(steps))
    for group in schedule.groups if steps else ():
        journal.expect(narrowed.cells(group, repeats))
        for cell in narrowed.cells(group, repeats):
            await runner.measure(cell)


async def _retake_stalled(runner: Runner, group: Sequence[PlannedEngine], budget: Budget) -> None:
    """Measure an engine once more at each load where it stalled."""
    plan, journal = runner.schedule.plan, runner.journal
    for planned in runner.schedule.cells(group, range(1)):
        cells = [cell for cell in journal.results.cells if cell.key[:2] == planned.key[:2]]
        if extra_cells.needs_retake(cells):
            # Its number is past those of any extra repeats, which must pair up between engines.
            after = plan.repeats + journal.results.extra_repeats
            repeat = max(after, *(cell.repeat + 1 for cell in cells))
            retake = replace(planned, repeat=repeat, added_for=Addition.STALL)
            await _measure_if_time(runner, [retake], budget)


async def _repeat_undecided(runner: Runner, budget: Budget) -> None:
    """Add one batch of repeats at the undecided loads. More looks would find leads by luck."""
    schedule, results = runner.schedule, runner.journal.results
    if not results.extra_repeats or len(schedule.groups) > 1:
        return
    loads = extra_cells.undecided_loads(
        results.cells, results.extra_repeats, results.environment.alternated, unranked(results)
    )
    repeats = range(schedule.plan.repeats, schedule.plan.repeats + results.extra_repeats)
    every = schedule.cells(schedule.engines, repeats)
    chosen = [cell for cell in every if cell.engine.label in loads.get(cell.step.point, ())]
    extra = [replace(cell, added_for=Addition.UNDECIDED) for cell in chosen]
    await _measure_if_time(runner, extra, budget)


async def _measure_if_time(runner: Runner, cells: Sequence[PlannedCell], budget: Budget) -> None:
    """Measure all of these cells, or none if they only repeat others and would not end in time."""
    journal = runner.journal
    took_s = {cell.key[:2]: cell.duration_s or 0.0 for cell in journal.results.cells}
    new = [cell.key[:2] for cell in cells if not journal.find(cell)]
    needed_s = sum(SAFETY * took_s.get(key, 0.0) + CELL_OVERHEAD_S for key in new)
    if took_s.keys() >= set(new) and needed_s > budget.left_s:
        journal.note("Some repeats were left out to keep to the budget. --resume adds them.")
        return
    journal.expect(cells)
    for cell in cells:
        await runner.measure(cell)
