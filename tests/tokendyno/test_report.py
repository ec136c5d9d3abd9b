"""The short form and the whole, from the command line and from Python."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

import tokendyno
from reports.render.screen import LINES

RUN = Path(__file__).parents[2] / "docs/results/make-bench"


@pytest.fixture
def run(cli):
    shutil.copytree(RUN, "my run")
    return "my run"


@pytest.mark.parametrize(
    "words",
    [
        ("report", "my run"),
        ("compare", "my run", RUN),
        ("gate", "--baseline", "my run:ref", "--candidate", "my run:static"),
        ("history", RUN.parent),
    ],
    ids=lambda words: words[0],
)
def test_a_terminal_gets_one_screen_unless_it_asks_for_more(cli, run, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "100")
    short, whole = cli(*words).out, cli(*words, "--full").out
    assert short.count("\n") <= LINES < whole.count("\n")
    assert "# Next: " in short and "--full adds" in short and "--full adds" not in whole


@pytest.mark.parametrize("form", ["markdown", "csv", "json", "vllm"])
def test_other_formats_are_whole_unless_a_summary_is_asked_for(cli, run, form):
    whole, short = (cli("report", run, "--format", form, *more).out for more in ([], ["--summary"]))
    assert len(short) < len(whole) / 2
    assert tokendyno.report(run, format=form) == whole
    assert tokendyno.report(tokendyno.load(run), format=form, summary=True) == short


def test_a_summary_goes_to_the_named_file_and_not_to_the_folders(cli, run):
    cli("report", run, "--summary", "--output", "pr.html")
    assert "--full adds" in Path("pr.html").read_text()
    sides = "--baseline", f"{run}:ref", "--candidate", f"{run}:static"
    cli("gate", *sides, "--summary", "--markdown", "pr.md", "--out", "gate")
    assert "Where the time went" in Path("gate/gate.md").read_text()
    assert "Where the time went" not in Path("pr.md").read_text()


def test_the_next_command_can_be_run_as_it_is_printed(cli):
    shutil.copytree(Path(__file__).with_name("format-1"), "my run")
    words = shlex.split(json.loads(tokendyno.report("my run", format="json", summary=True))["next"])
    assert words[:3] == ["tokendyno", "bench", "my run/plan.toml"]
    assert cli(*words[1:], "--dry-run").code == 0


def test_python_compares_runs_and_refuses_an_unknown_format(run):
    assert tokendyno.report(run, RUN, summary=True).startswith("# my run against make-bench")
    with pytest.raises(tokendyno.UsageError, match="no format 'pdf'"):
        tokendyno.report(run, format="pdf")
