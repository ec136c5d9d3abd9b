"""Writes reports as files, in a run's folder or wherever the user asks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from harness.results.folder import load_results, write_atomically
from reports.document import Document, charts_in
from reports.render import markdown
from reports.views.report import run_document
from tokendyno_errors import UsageError
from tokendyno_waits import waiting

MARKDOWN = "report.md"
HTML = "report.html"


def write_report(folder: Path) -> Path:
    """Write report.md, its charts and report.html from results.json. Return report.md's path."""
    document = run_document(load_results(folder))
    drawn = pictures(document)
    write_markdown(document, folder / MARKDOWN, drawn)
    write_atomically(folder / HTML, render_html(document, drawn).encode())
    return folder / MARKDOWN


def render_html(document: Document, drawn: dict[str, str] | None = None) -> str:
    from reports.render import html

    return html.render(document, drawn or pictures(document), pictures(document, narrow=True))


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
        write_atomically(folder / name, svg.encode())


def write_markdown(document: Document, path: Path, drawn: dict[str, str]) -> None:
    """Write the page, and put its charts in a folder beside it."""
    charts = "charts" if path.name == MARKDOWN else f"{path.stem}-charts"
    path.write_bytes(markdown.render(document, quote(charts)).encode())
    write_pictures(path.with_name(charts), drawn)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Create the parent folder of `path`, and turn a failure to write into a usage error."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except FileExistsError as error:  # mkdir's own message would name the wrong file.
        raise UsageError(f"Cannot write {path}: {error.filename} is not a folder.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
