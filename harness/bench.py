"""The chooser of `bench`, which measures the plan's cells and then probes the engines' answers."""

from collections.abc import Sequence

from harness.answers.acceptance import has_faulty_engine, unranked
from harness.budget import Budget
from harness.plan.schema import PlannedEngine
from harness.results.findings import Verdict
from harness.results.run import Results
from harness.run.bench import enumerate_cells
from harness.run.runner import Runner
from harness.verify.side_dose import SHARE, probe_briefly


async def benchmark(runner: Runner) -> None:
    clock = Budget()

    async def probe(group: Sequence[PlannedEngine]) -> None:
        nonlocal clock
        await probe_briefly(runner, group, SHARE * clock.spent_s)
        clock = Budget()

    await enumerate_cells(runner, after_group=probe)


def is_sound(results: Results) -> bool:
    """Return whether no cell is invalid, and no engine failed or gave wrong answers."""
    valid = all(cell.verdict is not Verdict.INVALID for cell in results.cells)
    return valid and not has_faulty_engine(results)


def ranks_all(results: Results) -> bool:
    """Return whether no engine is left out of the ranking for its answers."""
    return not unranked(results)
