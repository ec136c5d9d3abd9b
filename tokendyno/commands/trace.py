"""`tokendyno trace` summarises profiler traces."""

from pathlib import Path
from typing import Annotated

import typer


def trace(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE", help="Chrome traces, gzipped or not."),
    ],
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many kernels to list.")] = 10,
    operators: Annotated[
        bool, typer.Option("--operators", help="Read the CPU's operators, not the GPU's kernels.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON: for several files, a list.")
    ] = False,
) -> None:
    """Say where the time went in a PyTorch or tokendyno trace.

    \b
    Examples:
      tokendyno trace rank0.1712.pt.trace.json.gz
      tokendyno trace before.json.gz after.json.gz
    """
    from harness.profiling.trace_summary import summarise_trace
    from reports.formats import render_json
    from reports.render.terminal import show
    from reports.views.trace import trace_document

    summaries = [summarise_trace(file, operators=operators) for file in files]
    if as_json:
        print(render_json(summaries if files[1:] else summaries[0]), end="")
    else:
        show(trace_document(files, summaries, top))
