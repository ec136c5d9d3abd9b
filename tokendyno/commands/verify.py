"""`tokendyno verify` checks that an engine's answers are right under load."""

from typing import Annotated

import typer

from tokendyno.commands.options import RunOptions, with_run_options_but


@with_run_options_but("repeats", "agreement", "fidelity", "reference", "gpu_price")
def verify(
    options: RunOptions,
    budget: Annotated[
        str, typer.Option(metavar="TIME", help="Time for all probes. Start-up is not counted.")
    ] = "5m",
    probes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Pass after this many probes under load. Default: 3000."),
    ] = None,
) -> None:
    """Check that each engine's answers are right under load.

    It plants random codes in prompts, and asks for them back: alone, then among the workload's
    requests at its highest load. It finds cross-talk, garbage, early ends, NaN logprobs and recall
    that is lost with depth. It exits with 0 for a pass, 4 for a fail and 3 for unknown.

    \b
    Examples:
      tokendyno verify --model M --engine vllm --workload chat --concurrency 64
      tokendyno verify --engine http://127.0.0.1:8000 --endpoint chat --concurrency 32 --budget 1m
      tokendyno verify plan.toml --kv-cache-gb 1
    """
    from harness.results.run import Command
    from harness.verify.run import all_pass, none_fails, plan_verifier
    from tokendyno.commands.running import run_and_exit

    verifier = plan_verifier(options.asked, budget, probes)
    run_and_exit(Command.VERIFY, verifier.schedule, verifier.choose, options, none_fails, all_pass)
