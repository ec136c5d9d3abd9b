"""`tokendyno tune` searches for an engine's best settings."""

from typing import Annotated

import typer

from harness.budget import Budget
from tokendyno.commands.options import RunOptions, with_run_options_but


@with_run_options_but("fidelity", "reference")
def tune(
    options: RunOptions,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="End within this, start-up included. Default: 30m."),
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="A metric such as ttft.p99, or capacity: the highest rate that meets --slo. "
            "Default: output tok/s, or goodput with --slo.",
        ),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Also try lower precisions, up to this KL in nats per token: 0.02."
        ),
    ] = None,
) -> None:
    """Find an engine's best settings, and confirm the gain.

    It searches the flags that matter to that kind of engine, or a plan's grid, for --budget
    (30m by default). Your own flags stay as they are. It prints the command line to run, and the
    gain over the defaults in fresh alternating pairs. It exits with 4 if no setting runs, and
    with 3 if a last, long trial does not confirm that the setting meets --slo.

    \b
    Examples:
      tokendyno tune --model M --engine vllm --workload chat --concurrency 64 --budget 30m
      tokendyno tune --engine llamacpp --concurrency 8 --slo ttft.p99=500ms --max-kl 0.01
      tokendyno tune plan.toml --objective tpot.p99 --budget 10m
    """
    clock = Budget.of(budget)

    from harness.results.run import Command
    from harness.tune.run import has_answer, meets_its_slo, plan_tuner
    from tokendyno.commands.running import run_and_exit

    tuner = plan_tuner(options.asked, clock, objective, max_kl)
    run_and_exit(Command.TUNE, tuner.schedule, tuner.choose, options, has_answer, meets_its_slo)
