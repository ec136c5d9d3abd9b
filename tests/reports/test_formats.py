"""The files that a run becomes, and text that must stay text in each of them."""

import csv
import io
import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from harness.results.folder import load_results, save_results
from harness.results.metrics import Failure
from reports import formats
from reports.charts.drawing import draw
from reports.charts.hover import without_targets
from reports.document import Code, Document, Note, Notes, Paragraph, charts_in
from reports.render import junit, markdown, spreadsheet, terminal
from reports.views.report import run_document
from tests.reports.samples import cell, engine, full_run, observed, results
from tokendyno import Run
from tokendyno.cli import main

AWKWARD = ["a|b", "<script>x</script>", "[red]c[/red]", "=1+1", "_$x^$ *y* `z`"]
ERROR = "bad | <img src=x> [bold]\x1b[31mrequest\x1b]0;title\x07\n# &amp;"
PLAIN_ERROR = "bad | <img src=x> [bold]request"


class Page(HTMLParser):
    """What a browser would make of some HTML."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.addresses = set(), [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data)


def from_markdown(source):
    return Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(source))


@pytest.fixture(scope="module")
def awkward():
    failures = (Failure(cause="HTTP 500", count=1, sample=ERROR),)
    cells = [
        cell(label, load, 100.0 * load, failures=failures, **observed(load, 100))
        for label in [*AWKWARD, "\x1b[2Jwiped"]
        for load in (1, 8)
    ]
    return results(cells)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    save_results(folder, full_run())
    formats.write_report(folder)
    return folder


def run(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    return stop.value.code, *capsys.readouterr()


def test_text_stays_text_in_a_terminal(awkward):
    text = terminal.render(run_document(awkward))
    assert all(label in text for label in [*AWKWARD, PLAIN_ERROR])
    assert "\x1b" not in text


def test_text_stays_text_in_markdown(awkward):
    source = markdown.render(run_document(awkward))
    page = from_markdown(source)
    assert set(AWKWARD) <= set(page.texts)
    assert f"{PLAIN_ERROR} # &amp;" in "".join(page.texts)
    assert not page.tags & {"script", "img", "em"}
    assert "\x1b" not in source


@pytest.mark.parametrize("text", ["# a", "- a", "1. a", "---", "> a", "```", "![a](b)", "    a"])
def test_no_text_starts_a_markdown_block(text):
    document = Document("t", [Paragraph(text), Notes([Note(text)]), Code(f"{text}\n<b>")])
    page = from_markdown(markdown.render(document))
    assert page.tags == {"h1", "p", "ul", "li", "pre", "code"}
    assert page.texts.count(text.strip()) == 2


def test_text_stays_text_in_html_and_its_charts(awkward):
    document = run_document(awkward)
    pictures = formats.pictures(document)
    source = formats.render_html(document, pictures)
    page = Page(source)
    assert set(AWKWARD) <= set(page.texts)
    assert not page.tags & {"script", "img"}
    assert "\x1b" not in source
    assert set(AWKWARD) <= set(ElementTree.fromstring(pictures["latency.svg"]).itertext())


def test_text_is_no_formula_in_csv(awkward):
    rows = list(csv.DictReader(io.StringIO(spreadsheet.render(awkward))))
    assert {row["engine"] for row in rows} == {*AWKWARD, "'=1+1", "wiped"} - {"=1+1"}


def test_text_stays_text_in_junit():
    cases = [junit.Case(AWKWARD[1], "failure", ERROR), junit.Case("fine", "passed")]
    (suite,) = ElementTree.fromstring(junit.render("gate", cases))
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert suite[0].get("name") == AWKWARD[1]
    assert suite[0][0].get("message").startswith(PLAIN_ERROR)


def test_a_label_cannot_add_a_command_to_those_that_reproduce_a_run():
    label = "a\nrm -r ."
    source = markdown.render(run_document(results([cell(label, 1, 1.0)], [engine(label)])))
    assert "\nrm" not in source


def test_markdown_finds_its_charts_and_they_are_small(folder):
    addresses = from_markdown((folder / "report.md").read_text()).addresses
    kinds = {re.sub(r"charts/|(-\d)?\.svg", "", address) for address in addresses}
    assert kinds == {"throughput", "latency", "timeline", "kernel-classes"}
    assert all((folder / address).stat().st_size < 30_000 for address in addresses)


def test_html_needs_no_other_file(folder):
    source = (folder / "report.html").read_text()
    assert source.count("<svg") == 2 * 4
    assert all(address.startswith("#") for address in Page(source).addresses)


def test_a_chart_is_drawn_the_same_every_time(folder):
    chart = next(charts_in(run_document(load_results(folder)).blocks))
    assert without_targets(draw(chart)) == (folder / "charts" / chart.file_name).read_text()


def test_csv_has_a_row_a_cell_and_leaves_what_was_not_measured_empty(folder, capsys):
    _, out, _ = run(capsys, "report", folder, "--format", "csv")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert len(rows) == 36
    wanted = {"engine": "ref", "output_tokens_per_s": "891.0", "gpu.power_w": "480.0", "rate": ""}
    assert rows[0].items() >= wanted.items()


def test_json_is_the_results_file(folder, capsys):
    _, out, _ = run(capsys, "report", folder, "--format", "json")
    assert json.loads(out) == json.loads((folder / "results.json").read_text())


def test_the_output_files_suffix_picks_the_format(tmp_path, capsys):
    save_results(tmp_path, results([cell("a", 1, 100.0)]))
    page = tmp_path / "new" / "my page.md"
    assert run(capsys, "report", tmp_path, "--output", page)[0] == 0
    (address,) = from_markdown(page.read_text()).addresses
    assert address == "my%20page-charts/latency.svg"
    assert (tmp_path / "new" / "my page-charts" / "latency.svg").exists()


def test_a_run_that_was_killed_gets_its_report_back(tmp_path, capsys):
    save_results(tmp_path, results([cell("a", 1, 100.0)]))
    assert "a gives 100 output tok/s" in run(capsys, "report", tmp_path)[1]
    assert "a gives 100 output tok/s" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("page.pdf", "Add --format"),
        ("results.json", "another name"),
        ("results.json/a.md", "results.json is not a folder"),
    ],
)
def test_a_bad_output_is_refused_and_nothing_is_lost(folder, capsys, output, message):
    before = (folder / "results.json").read_bytes()
    code, _, error = run(capsys, "report", folder, "--output", folder / output)
    assert (code, message in error) == (2, True)
    assert (folder / "results.json").read_bytes() == before


@pytest.mark.parametrize("command", ["report", "compare"])
def test_a_file_that_was_read_is_not_written_over(folder, tmp_path, capsys, command):
    theirs = tmp_path / "theirs.json"
    run(capsys, "report", folder, "--format", "vllm", "--output", theirs)
    before = theirs.read_bytes()
    runs = [theirs] if command == "report" else [folder, theirs]
    code, _, error = run(capsys, command, *runs, "--output", theirs)
    assert (code, "another name" in error) == (2, True)
    assert theirs.read_bytes() == before


def test_a_runs_report_in_place_of_the_run_leads_to_its_folder(tmp_path, capsys):
    save_results(tmp_path, results([cell("a", 1, 100.0)]))
    (tmp_path / "report.md").write_text("# A report")
    code, _, error = run(capsys, "report", tmp_path / "report.md")
    assert (code, error.endswith(f"Give the run's folder: {tmp_path}\n")) == (2, True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:500], "cut short"),
        (lambda text: text.replace('"format":1', '"format":2'), "Upgrade tokendyno"),
    ],
)
def test_a_cut_or_newer_file_gets_one_clear_message(folder, tmp_path, capsys, damage, message):
    (tmp_path / "results.json").write_text(damage((folder / "results.json").read_text()))
    code, out, error = run(capsys, "report", tmp_path / "results.json")
    assert (code, out, error.count("\n")) == (2, "", 1)
    assert message in error


def test_a_run_gives_flat_rows_that_all_have_the_same_columns():
    run = full_run(("a",), loads=(8,))
    bare = replace(run.cells[0], engine="=b", telemetry=None, ceiling=None)
    rows = Run(Path(), replace(run, cells=(bare, *run.cells))).rows()
    assert len(rows) == 4 and all(list(row) == list(rows[0]) for row in rows)
    kinds = {type(value) for row in rows for value in row.values()}
    assert kinds <= {str, int, float, bool, type(None)}
    assert [(row["engine"], row["gpu.power_w"]) for row in rows[:2]] == [("=b", None), ("a", 480.0)]
