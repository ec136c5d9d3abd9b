"""`tokendyno predict` simulates other loads from a `size` run."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from tokendyno.commands.options import JsonOption, RunOptions, with_run_options_but
from tokendyno.commands.size import RoutingOption

SHAPES = ("workloads", "input_len", "output_len", "window", "speedup", "context", "overflow")
LOADS = ("concurrency", "rate", "replay", "arrival", "burstiness", "slo", "seed")
SIZES = ("requests", "requests_per_stream", "duration")
OTHERS = {field.name for field in dataclasses.fields(RunOptions)} - {*SHAPES, *LOADS, *SIZES}


@with_run_options_but(*OTHERS)
def predict(
    options: RunOptions,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run that `tokendyno size` wrote.")],
    engines: Annotated[
        list[str] | None,
        typer.Option("--engine", metavar="LABEL", help="Only this one of the run's engines."),
    ] = None,
    replicas: Annotated[
        int, typer.Option("--replicas", metavar="N", help="Replicas that share each load.")
    ] = 1,
    routing: RoutingOption = "round-robin",
    as_json: JsonOption = False,
) -> None:
    """Predict other lengths, loads and replica counts from a `size` run.

    It starts nothing and sends nothing. Options default to the run's own plan.

    \b
    Examples:
      tokendyno predict runs/sized --input-len 2000 --output-len 200 --concurrency 8,32,128
      tokendyno predict runs/sized --workload chat --rate 50,100,200 --replicas 4 --json
      tokendyno predict runs/sized --workload trace.csv --replay --replicas 8 --routing prefix-aware
    """
    from harness.size.predict import predictions
    from reports.formats import render_json
    from reports.render.terminal import show
    from reports.views.predict import predictions_document

    flags = options.flags() | {"engines": engines}
    predicted = predictions(run, flags, replicas, routing)
    if as_json:
        print(render_json({"predictions": predicted}), end="")
    else:
        show(predictions_document(predicted))
