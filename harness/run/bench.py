"""The chooser of `bench` and `profile`, which measures every cell of the schedule in order."""

from harness.plan.schedule import PlannedCell
from harness.results.findings import Verdict
from harness.results.run import Results
from harness.run.ray.placement import run_on_nodes
from harness.run.runner import Runner

PROFILE_REPEAT = -1  # Its warm-up must share no prompt with a timed cell's.


async def enumerate_cells(runner: Runner, timed: bool = True) -> None:
    """Measure each cell that the run folder lacks, then take any profiles."""
    schedule, journal = runner.schedule, runner.journal
    repeats = range(schedule.plan.repeats if timed else 0)
    journal.expect(schedule.cells(schedule.engines, repeats))
    if schedule.plan.placed:
        await run_on_nodes(schedule, journal, timed)
        return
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
        for cell in profiles:
            await runner.profile(cell)


def is_sound(results: Results) -> bool:
    """Return whether no cell is invalid, and no engine failed or gave wrong answers."""
    valid = all(cell.verdict is not Verdict.INVALID for cell in results.cells)
    return valid and not results.has_faulty_engine
