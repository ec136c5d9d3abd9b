"""`tokendyno profile` captures and compares profiler traces."""

from functools import partial
from typing import Annotated

import typer

from tokendyno.commands.options import RunOptions, with_run_options_but


@with_run_options_but("fidelity", "reference")
def profile(
    options: RunOptions,
    profile_window: Annotated[
        float | None,
        typer.Option(metavar="S", help="Seconds to profile. Default: 1 on a GPU, 3 on a CPU."),
    ] = None,
) -> None:
    """Profile engines under steady load, and compare their kernels.

    It times nothing, because a profiler slows what it watches; `bench --profile` does both. The
    traces go to the run folder's traces/, for Perfetto and TensorBoard. It refuses an engine that
    cannot be profiled here, and exits with 4 if a capture fails.

    \b
    Examples:
      tokendyno profile --model synthetic:qwen3-0.6b --engine ref --engine vllm --concurrency 64
      tokendyno profile --engine ref --engine 'eager=ref --no-graphs' --concurrency 1
    """
    from msgspec.structs import replace

    from harness.plan.schedule import make_schedule
    from harness.profiling.capture import default_streams, refuse_unprofilable, why_unprofilable
    from harness.results.run import Command
    from harness.run.bench import enumerate_cells
    from tokendyno.commands.running import run_and_exit

    settings = {"profile": True, "profile_window": profile_window, "fidelity": False}
    if not (options.asked.plan_file or options.concurrency or options.rate or options.replay):
        settings["concurrency"] = default_streams()
    plan = options.asked.plan(**settings)
    if not (options.asked.plan_file or options.engines):  # These are the default engines.
        able = tuple(engine for engine in plan.engines if not why_unprofilable(engine))
        plan = replace(plan, engines=able)
    schedule = make_schedule(plan)
    if not schedule.plan.placed:  # Only a node knows its own device.
        refuse_unprofilable(schedule.engines)
    wanted = len(list(schedule.cells(schedule.engines, range(1))))
    choose = partial(enumerate_cells, timed=False)
    run_and_exit(
        Command.PROFILE, schedule, choose, options, lambda run: len(run.profiles) == wanted
    )
