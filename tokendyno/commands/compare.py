"""`tokendyno compare` shows stored runs side by side."""

from pathlib import Path
from typing import Annotated

import typer

from tokendyno.commands.options import AllowDifferent, OutputOption, RunFormatOption, SummaryOption


def compare(
    runs: Annotated[
        list[Path],
        typer.Argument(
            metavar="RUN",
            help="Run folders, or results of `vllm bench serve`. Ratios are to the first.",
        ),
    ],
    form: RunFormatOption = None,
    output: OutputOption = None,
    allow_different: AllowDifferent = None,
    summary: SummaryOption = None,
) -> None:
    """Show runs side by side, and list what differs between them.

    \b
    Examples:
      tokendyno compare runs/before runs/after
      tokendyno compare runs/h100 runs/h200 --allow-different hardware --output cards.md
      tokendyno compare runs/NAME vllm-result.json
    """
    from harness.conditions import parse_aspects
    from reports.formats import emit, read_run, refuse_to_overwrite
    from reports.views.compare import comparison_document, merged, run_names

    allowed = parse_aspects(allow_different or [])
    named = dict(zip(run_names(runs), map(read_run, runs), strict=True))
    refuse_to_overwrite(output, runs)
    emit(comparison_document(named, allowed, runs), merged(named), form, output, summary)
