"""`tokendyno capacity` finds the highest rate that meets an SLO."""

from functools import partial
from typing import Annotated

import typer

from harness.budget import parse_budget
from tokendyno.commands.options import RunOptions, with_run_options_but


@with_run_options_but("concurrency", "replay", "requests_per_stream", "speedup", "repeats")
def capacity(
    options: RunOptions,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Each engine's time under load, for all trials. Default: 15m."
        ),
    ] = None,
) -> None:
    """Find the highest request rate at which each engine meets an SLO.

    It doubles or halves the rate until one probe passes and one fails, then bisects to within 5%.
    One long trial then confirms a rate a little below that. If it cannot, the command exits with 3.
    --rate sets where it starts, and --duration or --requests the size of every trial.

    \b
    Examples:
      tokendyno capacity --engine vllm --workload chat --slo ttft.p99=500ms,tpot.p99=50ms
      tokendyno capacity --engine http://127.0.0.1:8000 --slo e2e.p90=5s --rate 20 --duration 60
    """
    from harness.capacity import bisect_rates, capacity_schedule, is_answered, is_confirmed
    from harness.results.run import Command
    from tokendyno.commands.running import run_and_exit

    schedule = capacity_schedule(options.asked.plan())
    choose = partial(bisect_rates, budget_s=None if budget is None else parse_budget(budget))
    run_and_exit(Command.CAPACITY, schedule, choose, options, is_answered, is_confirmed)
