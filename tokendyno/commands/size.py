"""`tokendyno size` finds how many replicas a load needs."""

from typing import Annotated

import typer

from tokendyno.commands.options import RunOptions, with_run_options_but

RoutingOption = Annotated[
    str,
    typer.Option("--routing", metavar="KIND", help="round-robin, least-loaded or prefix-aware."),
]


@with_run_options_but("repeats")
def size(
    options: RunOptions,
    routing: Annotated[
        str | None,
        typer.Option(
            metavar="KIND", help="round-robin (the default), least-loaded or prefix-aware."
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Each engine's time under load, for all trials. Default: 15m."
        ),
    ] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Only compare predictions with measurements."),
    ] = False,
) -> None:
    """Find how many replicas serve a load within an SLO, and their cost.

    It calibrates a simulator of the engine, simulates fleets behind a router, and measures one
    replica at its share of the load. One long trial then confirms the answer. If it cannot, the
    command gives a range and exits with 3. Without --rate it sizes for the trace's own peaks.
    `tokendyno predict` asks the same simulator about other loads.

    \b
    Examples:
      tokendyno size --engine vllm --workload chat --rate 100 --slo ttft.p99=500ms --gpu-price 3.5
      tokendyno size --engine http://127.0.0.1:8000 --workload trace.csv --slo e2e.p90=8s
      tokendyno size --engine ref --workload shared-prefix --concurrency 8,64 --check
    """
    from harness.results.run import Command
    from harness.size.run import is_answered, is_confirmed, plan_sizing
    from tokendyno.commands.running import run_and_exit

    schedule, chooser = plan_sizing(options.asked, budget, routing, check)
    run_and_exit(Command.SIZE, schedule, chooser, options, is_answered, is_confirmed)
