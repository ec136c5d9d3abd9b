"""`tokendyno bench` compares engines on the same work."""

from typing import Annotated

import typer

from tokendyno.commands.options import RunOptions, with_run_options


@with_run_options
def bench(
    options: RunOptions,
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
    """Send engines the same work, and compare them.

    With no arguments it compares continuous with static batching on a small model, beside any vLLM
    or llama.cpp on PATH. It exits with 4 if a cell is invalid or the engines' answers disagree.

    \b
    Examples:
      tokendyno bench --model synthetic:qwen3-0.6b --engine ref --engine vllm --concurrency 1,8,64
      tokendyno bench --engine vllm --engine 'tuned=vllm --api-server-count 4' --workload mixed
      tokendyno bench --engine llamacpp --engine ref --quant Q8_0,Q4_K_M,fp8,kv-q4_0
      tokendyno bench --engine http://127.0.0.1:8000 --workload chat --rate 2,4,8 --duration 60
      tokendyno bench --engine ref --workload trace.csv --replay --window 0-5m --overflow clip
      tokendyno bench plan.toml --dry-run
    """
    from harness.bench import benchmark, is_sound, ranks_all
    from harness.plan.preview import preview
    from harness.plan.schedule import make_schedule
    from harness.results.run import Command
    from reports.render.terminal import show
    from reports.views.dry_run import preview_document
    from tokendyno.commands.running import run_and_exit

    plan = options.asked.plan(profile=profile or None, profile_window=profile_window)
    schedule = make_schedule(plan)
    if dry_run:
        show(preview_document(preview(schedule)))
    else:
        run_and_exit(Command.BENCH, schedule, benchmark, options, is_sound, ranks_all)
