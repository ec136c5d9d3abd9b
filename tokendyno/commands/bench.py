"""`tokendyno bench` compares engines on the same work."""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tokendyno.commands.options import RunOptions, refuse_model_as_plan, with_run_options_but


@with_run_options_but("plan_file")
def bench(
    options: RunOptions,
    plan_file: Annotated[
        str | None,
        typer.Argument(
            metavar="URL|PLAN.toml",
            help="A running server to check, or a plan. Flags override a plan.",
            show_default=False,
        ),
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="End within this time. Default: 5m for a URL alone."),
    ] = None,
    token_limit: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most tokens to use on a URL alone. Default: 1000000."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the commands and cells, and start nothing.")
    ] = False,
    profile: Annotated[
        bool, typer.Option("--profile", help="Also profile each engine, after the timed cells.")
    ] = False,
    profile_window: Annotated[
        float | None, typer.Option(metavar="S", help="Seconds to profile.", show_default=False)
    ] = None,
) -> None:
    """Check a running server, or compare engines on the same work.

    Given only a URL, it raises the load until throughput stops growing, and names the setting that
    holds the server back.

    With no arguments it compares continuous with static batching on a small model, beside any vLLM
    or llama.cpp on PATH. It exits with 4 if a cell is invalid or the engines' answers disagree.

    \b
    Examples:
      tokendyno bench http://127.0.0.1:8000
      tokendyno bench --model synthetic:qwen3-0.6b --engine ref --engine vllm --concurrency 1,8,64
      tokendyno bench --engine vllm --engine 'tuned=vllm --api-server-count 4' --workload mixed
      tokendyno bench --engine llamacpp --engine ref --quant Q8_0,Q4_K_M,fp8,kv-q4_0
      tokendyno bench --engine http://127.0.0.1:8000 --workload chat --rate 2,4,8 --duration 60
      tokendyno bench --engine ref --workload trace.csv --replay --window 0-5m --overflow clip
      tokendyno bench plan.toml --dry-run
    """
    from harness.budget import Budget

    started = Budget()  # The imports below are part of the budget.
    from harness.bench import is_sound, plan_benchmark, ranks_all
    from harness.checkup.options import bench_options, is_url
    from harness.checkup.run import announcement
    from harness.plan.preview import preview
    from harness.plan.schedule import make_schedule
    from harness.results.run import Command
    from reports.render.terminal import show
    from reports.views.dry_run import preview_document
    from tokendyno.commands.running import run_and_exit

    if url := plan_file if is_url(plan_file) else None:
        options = replace(options, engines=[url, *(options.engines or [])])
    elif plan_file is not None:
        options = replace(options, plan_file=Path(plan_file))
        refuse_model_as_plan(options.plan_file)
    settings = {"profile": profile or None, "profile_window": profile_window}
    given = {key: value for key, value in settings.items() if value is not None}
    asked = replace(options.asked, flags=options.asked.flags | given)
    chosen = bench_options(asked, bool(url), budget, token_limit)
    chosen = replace(chosen, budget=chosen.budget.counting_from(started))
    if chosen.checkup:
        print(announcement(chosen.checkup), file=sys.stdout if dry_run else sys.stderr)
    elif dry_run:
        show(preview_document(preview(make_schedule(asked.plan()))))
    if not dry_run:
        run_and_exit(Command.BENCH, *plan_benchmark(chosen), options, is_sound, ranks_all)
