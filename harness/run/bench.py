"""Measures every cell of the schedule in order, for `bench` and `profile`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from harness.answers.acceptance import unranked
from harness.plan.schedule import PlannedCell
from harness.plan.schema import PlannedEngine
from harness.plan.steps import LoadStep
from harness.results.run import Addition
from harness.run import extra_cells
from harness.run.ray.placement import run_on_nodes
from harness.run.runner import Runner
from harness.run.served_by_all import served_by_all

PROFILE_REPEAT = -1  # Its warm-up must share no prompt with a timed cell's.


async def enumerate_cells(
    runner: Runner,
    timed: bool = True,
    after_group: Callable[[Sequence[PlannedEngine]], Awaitable[None]] | None = None,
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
    for group in schedule.groups:
        pending = [cell for cell in schedule.cells(group, repeats) if not journal.find(cell)]
        profiles = [
            PlannedCell(engine, step, PROFILE_REPEAT)
            for engine in group
            for step in schedule.profiled(engine)
        ]
        if busy := {cell.engine.label for cell in pending + profiles}:
            await runner.servers.load([engine for engine in group if engine.label in busy])
        for cell in pending:
            await runner.measure(cell)
        if timed:
            await _retake_stalled(runner, group)
            await _repeat_undecided(runner)
            await _retake_stalled(runner, group)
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


async def _retake_stalled(runner: Runner, group: Sequence[PlannedEngine]) -> None:
    """Measure an engine once more at each load where it stalled."""
    plan, journal = runner.schedule.plan, runner.journal
    for planned in runner.schedule.cells(group, range(1)):
        cells = [cell for cell in journal.results.cells if cell.key[:2] == planned.key[:2]]
        if extra_cells.needs_retake(cells):
            # Its number is past those of any extra repeats, which must pair up between engines.
            after = plan.repeats + journal.results.extra_repeats
            repeat = max(after, *(cell.repeat + 1 for cell in cells))
            await _measure_extra(runner, [replace(planned, repeat=repeat)], Addition.STALL)


async def _repeat_undecided(runner: Runner) -> None:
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
    await _measure_extra(runner, chosen, Addition.UNDECIDED)


async def _measure_extra(runner: Runner, cells: Sequence[PlannedCell], why: Addition) -> None:
    runner.journal.expect(cells)
    for cell in cells:
        await runner.measure(replace(cell, added_for=why))
