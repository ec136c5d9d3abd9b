"""`tokendyno recommend` finds the cheapest deployment that meets an SLO."""

from typing import Annotated

import typer

from harness.budget import Budget
from tokendyno.commands.options import RunOptions, with_run_options_but


@with_run_options_but("repeats", "fidelity", "requests_per_stream", "accept_length")
def recommend(
    options: RunOptions,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="End within this, start-up included. Default: 30m."),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="X", help="Also try lower precisions, up to this KL in nats per token: 0.02."
        ),
    ] = None,
) -> None:
    """Find the cheapest deployment that meets an SLO with right answers.

    It screens the engines, tunes the best, then verifies and sizes the winner. It prints the
    command that it measured, the replicas and the cost, and leaves a plan for `gate`. Without
    --rate it takes the rate from a trace's peak, or from a watch run given as --workload. It
    exits with 3 unless a deployment is confirmed, and with 4 if no engine runs with right answers.

    \b
    Examples:
      tokendyno recommend --model M --engine vllm --engine sglang --workload log.jsonl --rate 100 --slo ttft.p99=500ms --gpu-price 3.5
      tokendyno recommend --engine llamacpp --workload trace.csv --slo e2e.p90=8s --max-kl 0.02
      tokendyno recommend --engine vllm --workload chat --rate 20 --slo tpot.p99=50ms
    """  # noqa: E501
    clock = Budget.of(budget)

    from functools import partial

    from harness.recommend.options import plan_brief
    from harness.recommend.run import choose, has_a_sound_engine, is_confirmed
    from harness.results.run import Command
    from tokendyno.commands.running import run_and_exit

    brief = plan_brief(options.asked, clock, max_kl)
    chooser = partial(choose, brief)
    run_and_exit(
        Command.RECOMMEND, brief.schedule, chooser, options, has_a_sound_engine, is_confirmed
    )
