"""Shows a run's progress on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from harness.progress import Gauge, Progress, Watcher
from reports.document import one_line, printable
from reports.numbers import clock, counted, number, percent
from reports.render.waits import waits_shown

MIN_SECONDS_TO_ESTIMATE = 2.0
LONG_SILENCE_S = 30.0  # After this long without a line, the cell's progress is logged.
SCALE_CELLS = 31
SCALE_LIMITS = 3  # A gauge reaches this many times its limit to either side of it.


class Board:
    """The dashboard: the latest progress, the time taken and the time left."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.now = now
        self.started = now()
        self.progress = Progress(stage="starting")
        self.first_load: tuple[float, float] | None = None  # When, and the cells done by then.
        self.gauges: tuple[Gauge, ...] = ()
        self.best: str | None = None
        self.deadline: float | None = None

    @property
    def cells_done(self) -> float:
        return self.progress.cells_done + (self.progress.cell_share or 0.0)

    def update(self, progress: Progress) -> None:
        self.progress = progress
        self.gauges = progress.gauges or self.gauges
        self.best = progress.best or self.best
        if progress.left_s is not None:
            self.deadline = self.now() + progress.left_s
        if self.first_load is None and progress.cell_share is not None:
            self.first_load = (self.now(), self.cells_done)

    def seconds_left(self) -> float | None:
        """Estimate from the pace since the first load, ignoring start-up and resumed cells."""
        if self.deadline is not None:
            return max(self.deadline - self.now(), 0.0)
        if self.first_load is None:
            return None
        since, done_before = self.first_load
        elapsed, done = self.now() - since, self.cells_done - done_before
        remaining = self.progress.cells_total - self.cells_done
        if elapsed < MIN_SECONDS_TO_ESTIMATE or done <= 0 or remaining <= 0:
            return None
        return elapsed / done * remaining

    def __rich__(self) -> RenderableType:
        progress = self.progress
        times = [clock(self.now() - self.started)]
        if progress.cells_total:
            times.insert(0, f"{progress.cells_done}/{progress.cells_total} cells")
        if (left := self.seconds_left()) is not None:
            times.append(f"about {clock(left)} left")
        bar = Table.grid(padding=(0, 2))
        total: float | None = progress.cells_total or None
        done = self.cells_done
        if self.deadline is not None:
            total, done = self.deadline - self.started, self.now() - self.started
        bar.add_row(
            ProgressBar(total, done, 30, complete_style="cyan"),
            Text(" · ".join(times), "dim"),
        )
        checks = Table.grid(padding=(0, 2))
        for each in self.gauges:
            checks.add_row(_scale(each), Text(one_line(each.text)))
        if self.best:
            checks.add_row(Text(one_line(self.best), "green"))
        figures = [line] if (line := self._figures()) else []
        return Group(Text(one_line(progress.stage), "bold"), bar, *figures, checks)

    def _figures(self) -> Text:
        progress = self.progress
        figures = [
            (progress.output_tokens_per_s, f"{number(progress.output_tokens_per_s)} tok/s"),
            (progress.ttft_ms, f"TTFT {number(progress.ttft_ms)} ms"),
            (progress.tpot_ms, f"TPOT {number(progress.tpot_ms)} ms"),
            (progress.gpu_utilisation, f"GPU {percent(progress.gpu_utilisation)}"),
        ]
        parts = [Text(text) for value, text in figures if value is not None]
        if parts or progress.errors:
            parts.append(
                Text(counted(progress.errors, "error"), "red" if progress.errors else "dim")
            )
        return Text("   ").join(parts)


def _scale(gauge: Gauge) -> Text:
    """Draw an interval as a bar, on a line with its limit in the middle."""
    middle = SCALE_CELLS // 2

    def place(limits: float) -> int:
        away = (limits - 1) / SCALE_LIMITS
        return middle + round(middle * min(max(away, -1), 1))

    covered = range(place(gauge.low), place(gauge.high) + 1)
    cells = ["━" if at in covered else "·" for at in range(SCALE_CELLS)]
    cells[middle] = "╋" if middle in covered else "┃"
    return Text("".join(cells), {"pass": "green", "fail": "red"}.get(gauge.outcome, "yellow"))


def _log_lines(progress: Progress, board: Board, silent_s: float) -> list[str]:
    logged = {gauge.text for gauge in board.gauges}
    lines = [one_line(gauge.text) for gauge in progress.gauges if gauge.text not in logged]
    if progress.stage != board.progress.stage and not (progress.note or progress.fleeting):
        lines.append(one_line(progress.stage))
    elif progress.cell_share is not None and silent_s > LONG_SILENCE_S:
        lines.append(f"{one_line(progress.stage)}: {percent(progress.cell_share)} done")
    return lines


@contextmanager
def live_view(console: Console | None = None) -> Iterator[Watcher]:
    """Show a small dashboard on a terminal. In a log, write a line per stage and note."""
    board = Board()
    with waits_shown(console, board) as view:

        def watch(progress: Progress) -> None:
            for line in () if view.drawn else _log_lines(progress, board, view.silent_s):
                view.log(line)
            if progress.note:
                view.console.print(Text(printable(progress.note)), soft_wrap=True)
            board.update(progress)

        yield watch
