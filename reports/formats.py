"""Chooses a report's format, and writes it to the terminal, a file or a run's folder."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

import msgspec

from harness.results.folder import PLAN, RESULTS, is_vllm_result, load_results, write_atomically
from harness.results.run import Results
from reports.charts.hover import without_targets
from reports.document import Document, charts_in
from reports.render import markdown, spreadsheet, terminal, vllm_result
from reports.render.screen import COLUMNS, one_screen
from reports.views import summary_export
from reports.views.report import run_document
from tokendyno_errors import UsageError
from tokendyno_waits import waiting
from workloads.text import open_text, read_head

Exports = Mapping[str, Callable[[], str]]  # The formats that come from data, not a document.

SUFFIXES = {
    ".md": "markdown",
    ".html": "html",
    ".htm": "html",
    ".csv": "csv",
    ".json": "json",
    ".txt": "terminal",
}

MARKDOWN = "report.md"
HTML = "report.html"


def render_html(document: Document, drawn: dict[str, str] | None = None) -> str:
    from reports.render import html

    return html.render(document, drawn or pictures(document), pictures(document, narrow=True))


RENDERERS: dict[str, Callable[[Document], str]] = {
    "terminal": terminal.render,
    "markdown": markdown.render,
    "html": render_html,
}


def render_json(value: object) -> str:
    """Write a value as JSON, for `--format json` and every command's `--json`."""
    return json.dumps(msgspec.to_builtins(value), indent=2) + "\n"


def read_run(path: Path) -> Results:
    """Read a run folder, its results.json, or a result file of `vllm bench serve`."""
    if path.name in (MARKDOWN, HTML, PLAN) and path.with_name(RESULTS).is_file():
        raise UsageError(f"{path} is only one file of a run. Give the run's folder: {path.parent}")
    if os.path.isfile(path) and is_vllm_result(read_head(path)):
        with open_text(path) as file:
            return vllm_result.read(path, file.read())
    return load_results(path)


def restore_report(folder: Path) -> None:
    """Write the missing report of a run that was killed. A read-only folder is left as it is."""
    if (folder / RESULTS).is_file() and not (folder / MARKDOWN).exists():
        with suppress(OSError):
            write_report(folder)


def refuse_to_overwrite(output: Path | None, runs: Sequence[Path]) -> None:
    """Refuse an output path that holds measurements, since they cannot be made again."""
    if output and output.is_file() and (output.name == RESULTS or any(map(output.samefile, runs))):
        raise UsageError(f"{output} holds a run's results. Give --output another name.")


def emit(
    document: Document,
    results: Results,
    form: str | None,
    output: Path | None,
    summary: bool | None = None,
) -> None:
    if not results.complete and (output or form) and form != "terminal":
        print("The run is incomplete, and so is this export.", file=sys.stderr)
    deliver(document, run_exports(document, results, bool(summary)), form, output, summary)


def run_exports(document: Document, results: Results, summary: bool) -> Exports:
    def as_csv() -> str:
        if summary:
            return spreadsheet.render_rows(summary_export.rows(results), summary_export.LEADING)
        return spreadsheet.render(results)

    return {
        "csv": as_csv,
        "json": lambda: render_json(
            summary_export.of_run(document, results) if summary else results
        ),
        "vllm": lambda: vllm_result.render(
            summary_export.typical_cells(results) if summary else results
        ),
    }


def render(document: Document, exports: Exports, form: str, summary: bool | None = None) -> str:
    """Render in the format `form`. By default, only the terminal format is a summary."""
    if form in exports:
        return exports[form]()
    if form not in RENDERERS:
        raise UsageError(f"There is no format {form!r}. Give {', '.join([*RENDERERS, *exports])}.")
    short = form == "terminal" if summary is None else summary
    return RENDERERS[form](one_screen(document) if short else document)


def show(document: Document, summary: bool | None = None) -> None:
    """Print the one-screen summary, or the whole document if `summary` is False."""
    width = min(shutil.get_terminal_size((COLUMNS, 0)).columns, COLUMNS)
    terminal.show(document if summary is False else one_screen(document, width))


def deliver(
    document: Document,
    exports: Exports,
    form: str | None,
    output: Path | None,
    summary: bool | None = None,
) -> None:
    """Write to `output`, or to standard output. Without `form`, the file's suffix picks it."""
    if output is None and form in (None, "terminal"):
        show(document, summary)
    elif output is None:
        sys.stdout.buffer.write(render(document, exports, str(form), summary).encode())
    else:
        form = form or SUFFIXES.get(output.suffix.lower())
        if form is None:
            raise UsageError(f"Cannot tell a format from the name {output}. Add --format.")
        with _writing(output):
            if form == "markdown" and not summary:
                write_markdown(document, output, pictures(document))
            else:
                output.write_bytes(render(document, exports, form, bool(summary)).encode())


def write_report(folder: Path) -> Path:
    """Write report.md, its charts and report.html from results.json. Return report.md's path."""
    document = run_document(load_results(folder))
    drawn = pictures(document)
    write_markdown(document, folder / MARKDOWN, drawn)
    write_atomically(folder / HTML, render_html(document, drawn).encode())
    return folder / MARKDOWN


def pictures(document: Document, narrow: bool = False) -> dict[str, str]:
    """Draw each chart as SVG, keyed by its file name."""
    charts = list(charts_in(document.blocks))
    if not charts:
        return {}
    drawn: dict[str, str] = {}
    with waiting("drawing the charts", lambda: f"{len(drawn)} of {len(charts)}"):
        from reports.charts.drawing import draw

        for chart in charts:
            drawn[chart.file_name] = draw(replace(chart, narrow=narrow))
    return drawn


def write_pictures(folder: Path, drawn: dict[str, str]) -> None:
    for name, svg in drawn.items():
        folder.mkdir(exist_ok=True)
        write_atomically(folder / name, without_targets(svg).encode())


def write_markdown(document: Document, path: Path, drawn: dict[str, str]) -> None:
    """Write the page, and put its charts in a folder beside it."""
    charts = "charts" if path.name == MARKDOWN else f"{path.stem}-charts"
    path.write_bytes(markdown.render(document, quote(charts)).encode())
    write_pictures(path.with_name(charts), drawn)


def write_text(path: Path, text: str, mode: str = "w") -> None:
    with _writing(path), path.open(mode, encoding="utf-8") as file:
        file.write(text)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Create the parent folder of `path`, and turn a failure to write into a usage error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except FileExistsError as error:  # mkdir's own message would name the wrong file.
        raise UsageError(f"Cannot write {path}: {error.filename} is not a folder.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
