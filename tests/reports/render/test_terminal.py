"""Documents and the live view on a terminal, a pipe and a log."""

import io
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from harness.progress import Gauge, Progress
from reports.document import Document, Table
from reports.render import terminal
from reports.render.live import Board, live_view
from reports.views.report import run_document
from tests.reports.samples import full_run

FIGURE = re.compile(r"\d[\d,]*\.\d+|\d+,\d+")


class Tty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def ordinary_terminal(monkeypatch):
    for name in ("COLUMNS", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize("engines", [1, 3, 10])
def test_a_report_fits_and_loses_no_figure(width, engines):
    labels = [f"a-rather-long-label-{n}" for n in range(engines)]
    document = run_document(full_run(labels, (1, 256), ("chat", "code")))
    text = terminal.render(document, width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert Counter(FIGURE.findall(text)) == Counter(FIGURE.findall(terminal.render(document)))


@given(
    st.lists(
        st.lists(st.text("ab 界", max_size=70), min_size=4, max_size=4), min_size=1, max_size=3
    ),
    st.integers(30, 120),
)
def test_any_table_fits_and_keeps_its_text(rows, width):
    text = terminal.render(Document("", [Table(["k", "x y z", "", "z"], rows, prose=[3])]), width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert text.count("界") >= sum(entry.count("界") for row in rows for entry in row)


def test_figures_line_up_whatever_follows_them():
    table = Table(["n", "speed"], [["1", "900 ± 7"], ["16 !", "3,134 ± 178 !"]])
    assert terminal.render(Document("", [table])).splitlines()[-2:] == [
        " 1       900 ± 7",
        "16 !   3,134 ± 178 !",
    ]


@pytest.mark.parametrize(
    ("file", "no_colour", "coloured"),
    [(Tty, "", True), (Tty, "1", False), (io.StringIO, "", False)],
)
def test_only_a_willing_terminal_gets_escape_codes(monkeypatch, file, no_colour, coloured):
    if no_colour:
        monkeypatch.setenv("NO_COLOR", no_colour)
    terminal.show(run_document(full_run()), screen := file())
    assert ("\x1b" in screen.getvalue()) == coloured


def test_a_stream_without_unicode_gets_ascii():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
    terminal.show(run_document(full_run()), stream)
    assert b"2.00x vllm" in stream.buffer.getvalue()


def test_time_left_follows_the_pace_of_the_loads_alone():
    now = [0.0]
    board = Board(lambda: now[0])
    now[0] = 180  # A slow start, of a run that resumes after two cells.
    board.update(Progress(stage="a", cells_done=2, cells_total=6, cell_share=0.0))
    assert board.seconds_left() is None
    now[0] = 195
    board.update(Progress(stage="b", cells_done=3, cells_total=6, cell_share=0.5))
    assert board.seconds_left() == 25


def test_the_live_view_shows_what_was_measured():
    screen = Tty()
    figures = {"output_tokens_per_s": 1234.5, "ttft_ms": 50.0, "gpu_utilisation": 0.9, "errors": 2}
    with live_view(Console(file=screen, width=80, no_color=True)) as watch:
        watch(Progress(stage="[red]ref\x1b[2J", cells_done=1, cells_total=4, **figures))
    for text in ("[red]ref", "1/4 cells", "1,234 tok/s", "TTFT 50.0 ms", "GPU 90%", "2 errors"):
        assert text in screen.getvalue()
    assert "TPOT" not in screen.getvalue()
    assert "\x1b[2J" not in screen.getvalue()


def test_a_gauge_is_drawn_against_its_limit_and_logged_once():
    screen, log = Tty(), io.StringIO()
    progress = Progress(stage="", gauges=(Gauge("slowdown +1%", -0.2, 0.6, "pass"),), fleeting=True)
    for file in (screen, log):
        with live_view(Console(file=file, width=80, no_color=True)) as watch:
            watch(progress)
            watch(progress)
    assert "·━━━━━·┃·" in screen.getvalue()
    assert log.getvalue().count("slowdown +1%") == 1


def test_a_log_gets_a_line_for_each_stage_and_note():
    log = io.StringIO()
    with live_view(Console(file=log)) as watch:
        for share in (0.1, 0.5, 0.9):
            watch(Progress(stage="ref", cell_share=share))
        watch(Progress(stage="ref", note="ref: 100 tok/s"))
    assert re.fullmatch(r"\[\d+:\d\d\] ref\nref: 100 tok/s\n", log.getvalue())
