"""The chooser of `bench`, which measures the plan's cells and then probes the engines' answers."""

import asyncio
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from harness.answers.acceptance import has_faulty_engine, unranked
from harness.budget import Budget, in_words
from harness.checkup.options import BenchOptions
from harness.checkup.run import plan_checker
from harness.plan.schedule import Schedule, make_schedule
from harness.plan.schema import PlannedEngine
from harness.profiling.capture import refuse_unprofilable
from harness.progress import Progress
from harness.results.findings import Verdict
from harness.results.run import Results
from harness.run.bench import enumerate_cells
from harness.run.runner import Chooser, Runner
from harness.verify.side_dose import SHARE, probe_briefly


class Benchmark(NamedTuple):
    """A run of `bench` that is ready to start."""

    schedule: Schedule
    choose: Chooser[None]


def plan_benchmark(options: BenchOptions) -> Benchmark:
    """Plan a checkup or a stated load."""
    if options.checkup:
        checker = plan_checker(options)
        return Benchmark(checker.schedule, checker.choose)
    schedule = make_schedule(options.asked.plan())
    named = options.asked.plan_file or options.asked.flags.get("engines")
    if named and not schedule.plan.placed:  # Only a node knows its own device.
        refuse_unprofilable([engine for engine in schedule.engines if schedule.profiled(engine)])
    return Benchmark(schedule, partial(benchmark, budget=options.budget))


async def benchmark(runner: Runner, budget: Budget | None = None) -> None:
    """Measure the plan. At the end of the budget, drop the cell that is under way."""
    journal, clock, limit = runner.journal, Budget(), budget or Budget()
    bounded = limit.total_s < math.inf

    async def probe(group: Sequence[PlannedEngine]) -> None:
        nonlocal clock
        await probe_briefly(runner, group, min(SHARE * clock.spent_s, limit.for_load_s / 2))
        clock = Budget()

    for line in _tokens_to_send(runner.schedule):
        journal.tell(Progress(stage="starting", note=line))
    journal.tell(Progress(stage="starting", left_s=limit.left_s if bounded else None))
    deadline = asyncio.timeout(limit.for_load_s if bounded else None)
    try:
        async with deadline:
            await enumerate_cells(runner, after_group=probe, budget=limit)
            await runner.servers.judge_fidelity()
    except TimeoutError:
        if not deadline.expired():
            raise
        once = runner.schedule.cells(runner.schedule.engines, range(1))
        runner.cut_short = not all(map(journal.find, once))
        journal.note(f"The budget of {in_words(limit.total_s)} ran out. --resume does the rest.")
    runner.servers.forgo_fidelity()


def _tokens_to_send(schedule: Schedule) -> Iterator[str]:
    """Say how many tokens each running server may be sent, since a hosted API charges for them."""
    plan = schedule.plan
    for engine in (each for each in schedule.engines if each.url):
        steps = schedule.steps_of(engine)
        if any(step.load.duration_s for step in steps):
            yield f"{engine.label}: the load lasts for a set time, so its tokens have no set limit."
            continue
        tokens = sum(
            (each.input_tokens + each.output_tokens * step.sequences(engine))
            for step in steps
            for each in (step.workload, step.warmup(engine.body)[0])
        )
        # There may be a retake after a stall, and extra repeats where engines are compared.
        repeats = plan.repeats + 1 + (plan.extra_repeats if schedule.engines[1:] else 0)
        yield (
            f"{engine.label}: the cells and their warm-ups hold at most {tokens * repeats:,} "
            "tokens, prompts and replies together."
        )


def is_sound(results: Results) -> bool:
    """Return whether no cell is invalid, and no engine failed or gave wrong answers."""
    valid = [cell.verdict is not Verdict.INVALID for cell in results.cells]
    # A checkup overloads its server on purpose, so it needs only one figure.
    return (any if results.checkup else all)(valid) and not has_faulty_engine(results)


def ranks_all(results: Results) -> bool:
    """Return whether every load was measured, and no engine is unranked for its answers."""
    return results.complete and not unranked(results)
