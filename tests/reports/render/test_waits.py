"""A wait that lasts is named, with how far it has come."""

import asyncio
import io
import sys
import time

import pytest
from rich.console import Console

from harness.engines.process import ServerProcess
from harness.models.resolve import download
from harness.models.staging import make_once
from harness.progress import Progress
from reports.render.live import live_view
from reports.render.waits import waits_shown
from tokendyno.cli import main
from tokendyno_errors import UsageError
from tokendyno_waits import waiting
from workloads.text import open_text


@pytest.fixture(params=["log", "terminal"])
def console(request, monkeypatch):
    monkeypatch.setattr("reports.render.waits.UNNOTICED_S", 0.01)
    monkeypatch.setattr("reports.render.waits.LOG_EVERY_S", 0.01)
    monkeypatch.setattr("reports.render.waits.REFRESHES_PER_S", 100)
    monkeypatch.setenv("TERM", "xterm")
    return Console(file=io.StringIO(), force_terminal=request.param == "terminal", width=100)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def until_shown(console, text):
    until(lambda: text in console.file.getvalue())


def test_a_short_wait_is_not_mentioned(console, monkeypatch):
    monkeypatch.setattr("reports.render.waits.UNNOTICED_S", 600)
    with waits_shown(console), waiting("blinking"):
        time.sleep(0.05)
    assert console.file.getvalue() == ""


def test_a_wait_stays_text_and_has_left_the_screen_when_it_ends(console):
    with waits_shown(console):
        with waiting("[red]x\x1b[2J", lambda: "1\nof 2"):
            until_shown(console, "[red]x: 1 of 2")
        shown = console.file.getvalue()
        time.sleep(0.05)
    assert console.file.getvalue() == shown


def test_two_waits_for_one_thing_are_one_line(console):
    with waits_shown(console), waiting("fetching", lambda: "1 MB"), waiting("fetching"):
        until(lambda: console.file.getvalue().count("fetching") > 3)
    assert console.file.getvalue().count("fetching") == console.file.getvalue().count(": 1 MB")


def test_a_run_shows_its_waits_in_its_own_view(console):
    outer = Console(file=io.StringIO())
    with waits_shown(outer):
        with live_view(console) as watch, waiting("compiling"):
            watch(Progress(stage="starting ref"))
            until_shown(console, "starting ref")
            until_shown(console, "compiling")
        with waiting("drawing"):
            until_shown(outer, "drawing")
    assert "compiling" not in outer.file.getvalue()


def test_a_log_hears_how_far_a_long_cell_has_come(monkeypatch):
    monkeypatch.setattr("reports.render.live.LONG_SILENCE_S", -1)
    log = io.StringIO()
    with live_view(Console(file=log)) as watch:
        for share in (0.0, 0.4):
            watch(Progress(stage="ref", cell_share=share))
    assert log.getvalue().endswith("] ref: 40% done\n")


def test_writing_and_reading_a_file_say_how_far_they_are(console, tmp_path):
    def write(path):
        path.write_bytes(b"line\n" * 600_000)
        until_shown(console, "exporting: 3 of 9 MB")

    with waits_shown(console):
        path = make_once(tmp_path / "log.txt", write, 9_000_000, "exporting")
        with open_text(path) as file:
            file.read(2_000_000)
            until_shown(console, "reading log.txt: 2 of 3 MB")


def test_a_download_says_how_far_it_is_and_draws_no_bar_of_its_own(console, monkeypatch, capfd):
    def snapshot_download(name, tqdm_class, **options):
        tqdm_class(total=5).update(4)
        tqdm_class(total=270e6, unit="B").update(100e6)
        until_shown(console, "fetching the weights of a/b from the Hub: 100 of 270 MB")
        return "folder"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    with waits_shown(console):
        download("a/b", weights=True)
    assert capfd.readouterr().err == ""


def test_an_engines_latest_line_is_whole_and_holds_no_key(tmp_path):
    key = "sk-0123456789abcdef"
    says = f"print('loading\\rcompiling 40% {key}\\rcompiling 5', end='')"
    process = ServerProcess([sys.executable, "-c", says], {}, tmp_path / "log", [key])
    until(process.ending)
    line = process.latest_line()
    asyncio.run(process.stop())
    assert line.startswith("compiling 40%") and key not in line


def test_a_command_that_measures_nothing_names_its_waits_too(monkeypatch, capsys, tmp_path):
    def read_slowly(path):
        until(lambda: "reading runs: 0 of 1" in capsys.readouterr().err)
        raise UsageError("It was named.")

    (tmp_path / "results.json").touch()
    monkeypatch.setattr("reports.render.waits.UNNOTICED_S", 0.01)
    monkeypatch.setattr("harness.history.run.load_results", read_slowly)
    with pytest.raises(SystemExit):
        main(["history", str(tmp_path)])
    assert "It was named." in capsys.readouterr().err
