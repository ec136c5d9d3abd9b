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
    routing: RoutingOption = "round-robin",
    budget: Annotated[
        str,
        typer.Option(
            "--budget", metavar="TIME", help="Time to calibrate each engine, after it starts."
        ),
    ] = "3m",
    check: Annotated[
        bool,
        typer.Option("--check", help="Only compare predictions with measurements."),
    ] = False,
) -> None:
    """Find how many replicas serve a load within an SLO, and their cost.

    It calibrates a simulator of the engine with a few probes, simulates fleets behind a router, and
    then measures one replica at its share of the load. The measurement overrules the simulator.
    Without --rate it sizes for the trace's own peaks. --duration or --requests sets the length of
    that measurement. `tokendyno predict` asks the same simulator about other loads.

    \b
    Examples:
      tokendyno size --engine vllm --workload chat --rate 100 --slo ttft.p99=500ms --gpu-price 3.5
      tokendyno size --engine http://127.0.0.1:8000 --workload trace.csv --slo e2e.p90=8s
      tokendyno size --engine ref --workload shared-prefix --concurrency 8,64 --check
    """
    from harness.results.run import Command
    from harness.size.run import is_answered, plan_sizing
    from tokendyno.commands.running import run_and_exit

    schedule, chooser = plan_sizing(options.asked, budget, routing, check)
    run_and_exit(Command.SIZE, schedule, chooser, options, is_answered)
