"""What the commands that measure have in common: the live view, Ctrl-C and the report."""

import shlex
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import typer

from harness.folder import RESULTS, load_results
from harness.run.interrupts import run_to_end
from harness.run.journal import new_folder
from harness.run.rig import Setup
from reports.figures import counted
from reports.files import write_report
from reports.live import live_view
from reports.run import run_document
from reports.terminal import show
from tokendyno.exits import ExitCode

Result = TypeVar("Result")


def run_watched(
    work: Callable[[Setup], Coroutine[Any, Any, Result]], out: Path | None, resume: bool = False
) -> tuple[Result, Path]:
    folder = out or new_folder()
    try:
        with live_view() as watcher:
            setup = Setup(folder, watcher, command=("tokendyno", *sys.argv[1:]), resume=resume)
            return run_to_end(work(setup)), folder
    except KeyboardInterrupt:
        _say("Stopped, and so are the engines.")
        if (folder / RESULTS).exists() and (cells := load_results(folder).cells):
            where = shlex.quote(str(folder))
            _say(f"`tokendyno report {where}` shows the {counted(len(cells), 'finished cell')}.")
            if sys.argv[1:2] == ["bench"]:
                _say(f"`tokendyno bench --resume --out {where}` measures the rest.")
        raise typer.Exit(ExitCode.INTERRUPTED) from None


def show_run(folder: Path) -> None:
    show(run_document(load_results(folder)))
    save_report(folder)


def save_report(folder: Path) -> None:
    try:
        _say(f"The report is {write_report(folder)}")
    except Exception as error:  # The results are on disk, and their exit code must not be lost.
        _say(f"The results are in {folder}, but writing their report failed: {error!r}")


def _say(line: str) -> None:
    print(line, file=sys.stderr)
