"""Shows the watched servers' latest figures on standard error."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from harness.results.watch import Moment
from reports.document import one_line
from reports.numbers import clock
from reports.render.live import LONG_SILENCE_S
from reports.render.terminal import fitted_tables
from reports.render.waits import waits_shown
from reports.views.watch import FIGURES, means_table


class WatchBoard:
    """A row per server, and a line for each one whose scrapes cannot be used."""

    def __init__(self, duration_s: float) -> None:
        self.duration_s = duration_s
        self.began: float | None = None
        # Each is replaced whole, since rich's thread reads it.
        self.moments: dict[str, Moment] = {}
        self.troubles: dict[str, str | None] = {}

    def update(self, label: str, moment: Moment, trouble: str | None) -> None:
        self.began = self.began or time.monotonic()
        self.moments = self.moments | {label: moment}
        self.troubles = self.troubles | {label: trouble}

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.began is None:
            return
        end = f" of {clock(self.duration_s)}" if self.duration_s < math.inf else ""
        heading = Text(f"Watching, {clock(time.monotonic() - self.began)}{end}", "bold")
        yield heading + Text(" · recent means · Ctrl-C ends it and reports", "not bold dim")
        yield from fitted_tables(means_table(self.moments), options.max_width)
        for label, trouble in self.troubles.items():
            if trouble:
                yield Text(one_line(f"{label}: {trouble}"), "yellow")


def _figures(moment: Moment) -> str:
    known = [
        f"{heading} {written(value)}"
        for name, (heading, written) in FIGURES.items()
        if (value := getattr(moment, name)) is not None
    ]
    return ", ".join(known) or "watching"


@contextmanager
def watch_view(
    duration_s: float, console: Console | None = None
) -> Iterator[Callable[[str, Moment, str | None], None]]:
    """Show a table on a terminal. In a log, write a line per server now and then."""
    board = WatchBoard(duration_s)
    logged_s: dict[str, float] = {}
    with waits_shown(console, board) as view:

        def show(label: str, moment: Moment, trouble: str | None) -> None:
            is_due = moment.time_s - logged_s.get(label, -math.inf) >= LONG_SILENCE_S
            if not view.drawn and (is_due or trouble != board.troubles[label]):
                logged_s[label] = moment.time_s
                view.log(one_line(f"{label}: {trouble or _figures(moment)}"))
            board.update(label, moment, trouble)

        yield show
