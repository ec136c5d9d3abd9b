"""`tokendyno history` finds when a figure changed, over many stored runs."""

from pathlib import Path
from typing import Annotated

import typer

from tokendyno.commands.options import (
    HistoryFormat,
    HistoryFormatOption,
    OutputOption,
    SummaryOption,
)
from tokendyno.exits import ExitCode
from tokendyno_errors import UsageError


def history(
    folder: Annotated[
        Path, typer.Argument(metavar="FOLDER", help="A folder with runs under it, at any depth.")
    ],
    metric: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Follow this, in place of output_tokens_per_s, ttft_ms.p50 and tpot_ms.p50.",
            show_default=False,
        ),
    ] = None,
    form: HistoryFormatOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Short for --format json.")] = False,
    output: OutputOption = None,
    summary: SummaryOption = None,
) -> None:
    """Find the run at which an engine got slower or faster.

    Exit codes: 1 if the newest run confirms a slowdown, 3 if it suggests one or has invalid
    or missing cells, and otherwise 0.

    \b
    Examples:
      tokendyno bench --tag commit=abc123
      tokendyno history runs
      tokendyno history runs --metric ttft_ms.p99 --output history.html
    """
    from harness.history.run import read_history
    from reports.formats import deliver, refuse_to_overwrite
    from reports.views.history import history_document, history_exports

    if as_json and form not in (None, HistoryFormat.JSON):
        raise UsageError(f"Give --json or --format {form}, not both.")
    refuse_to_overwrite(output, [])
    found = read_history(folder, metric or ())
    document = history_document(found, folder)
    exports = history_exports(found, document, bool(summary))
    deliver(document, exports, HistoryFormat.JSON if as_json else form, output, summary)
    if any(each.new and each.worse for each in found.changes) or any(
        each.new and each.worse for each in found.drifts
    ):
        raise typer.Exit(ExitCode.REGRESSION)
    if found.unjudged or any(each.new and each.worse for each in found.suspects):
        raise typer.Exit(ExitCode.INCONCLUSIVE)
