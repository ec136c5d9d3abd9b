"""Tells the user what a slow command is waiting for, on standard error."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from reports.document import one_line
from reports.numbers import clock
from tokendyno_waits import LOG, Wait

UNNOTICED_S = 2.0
LOG_EVERY_S = 15.0
REFRESHES_PER_S = 2  # The view shares a process with the load, so it is drawn seldom.


class WaitsView(logging.Handler):
    """A log handler that shows the open waits, below a heading such as a run's dashboard."""

    def __init__(self, console: Console, heading: RenderableType | None) -> None:
        super().__init__()
        self.console = console
        self.drawn = console.is_terminal and not console.is_dumb_terminal
        self._heading = heading
        self.began = self._logged = time.monotonic()
        self._open: list[Wait] = []
        self._lines: dict[Wait, str] = {}  # Replaced whole, since rich's thread reads it.
        self._live: Live | None = None
        self._guard = threading.Lock()
        self._left = False

    def emit(self, record: logging.LogRecord) -> None:
        wait: Wait = vars(record)["wait"]
        if wait.over.is_set():
            self._open = [each for each in self._open if each is not wait]
            self._show(wait, None)  # Clear it now: the command may print its answer next.
        else:
            self._open = [*self._open, wait]
            threading.Thread(target=self._follow, args=(wait,), daemon=True).start()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._logged

    def log(self, line: str) -> None:
        self._logged = time.monotonic()
        stamp = clock(self._logged - self.began)
        self.console.print(Text(f"[{stamp}] {line}"), soft_wrap=True)

    def _follow(self, wait: Wait) -> None:
        pause_s = UNNOTICED_S
        while not (wait.over.wait(pause_s) or self._left):
            # Engines that need one file all wait for it. Only the first wait is shown.
            alike = [each for each in self._open if each.what == wait.what]
            if alike[:1] == [wait]:
                self._show(wait, max(map(_status_line, alike), key=len))
            pause_s = 1 / REFRESHES_PER_S if self.drawn else LOG_EVERY_S

    def _show(self, wait: Wait, line: str | None) -> None:
        with self._guard:
            if line is None or wait.over.is_set():
                self._lines = {each: text for each, text in self._lines.items() if each is not wait}
            elif self.drawn:
                stamp = clock(time.monotonic() - wait.began)
                self._lines = self._lines | {wait: f"{stamp} {line}"}
            else:
                self.log(line)
            self._start_or_stop()

    def _start_or_stop(self) -> None:
        wanted = self.drawn and not self._left and (self._heading or self._lines)
        if wanted and not self._live:
            self._live = Live(
                self,
                console=self.console,
                refresh_per_second=REFRESHES_PER_S,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start(refresh=True)
        elif self._live and not wanted:
            self._live.stop()
            self._live = None

    def __rich__(self) -> RenderableType:
        lines = [Text(line, no_wrap=True, overflow="ellipsis") for line in self._lines.values()]
        return Group(*filter(None, [self._heading]), *lines)

    def __enter__(self) -> None:
        self._start_or_stop()

    def __exit__(self, *error: object) -> None:
        with self._guard:
            self._left = True
            self._start_or_stop()


def _status_line(wait: Wait) -> str:
    so_far = ""
    with suppress(OSError, ValueError):  # Its file has just been moved or closed.
        so_far = wait.so_far()
    return one_line(f"{wait.what}: {so_far}" if so_far else wait.what)


@contextmanager
def waits_shown(
    console: Console | None = None, heading: RenderableType | None = None
) -> Iterator[WaitsView]:
    """Show waits inside this context. An inner view replaces the outer one until it ends."""
    view = WaitsView(console or Console(stderr=True), heading)
    outer, level, propagate = LOG.handlers, LOG.level, LOG.propagate
    view.began = next((each.began for each in outer if isinstance(each, WaitsView)), view.began)
    LOG.handlers, LOG.propagate = [view], False
    LOG.setLevel(logging.DEBUG)
    try:
        with view:
            yield view
    finally:
        LOG.handlers, LOG.propagate = outer, propagate
        LOG.setLevel(level)
