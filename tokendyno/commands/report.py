"""`tokendyno report` shows a stored run, in any format."""

from pathlib import Path
from typing import Annotated

import typer

from tokendyno.commands.options import OutputOption, RunFormatOption, SummaryOption


def report(
    run: Annotated[
        Path,
        typer.Argument(
            metavar="RUN", help="A run folder, its results.json, or a result of `vllm bench serve`."
        ),
    ],
    form: RunFormatOption = None,
    output: OutputOption = None,
    summary: SummaryOption = None,
) -> None:
    """Show a stored run, or export it.

    \b
    Examples:
      tokendyno report runs/NAME
      tokendyno report runs/NAME --full
      tokendyno report runs/NAME --summary --format markdown
      tokendyno report runs/NAME --output report.html
      tokendyno report runs/NAME --format csv > cells.csv
    """
    from reports.formats import emit, read_run, refuse_to_overwrite, restore_report
    from reports.views.report import run_document

    results = read_run(run)
    refuse_to_overwrite(output, [run])
    emit(run_document(results, run), results, form, output, summary)
    if form is None and output is None:
        restore_report(run)
