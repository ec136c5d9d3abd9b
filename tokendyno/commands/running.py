"""Gives the commands that measure their live view, their answer to Ctrl-C and their report."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import typer

from harness.plan.schedule import Schedule
from harness.results.folder import RESULTS, load_results
from harness.results.run import Command, Results
from harness.run.journal import Setup
from harness.run.runner import Answer, Chooser, run
from reports.formats import show, write_report
from reports.numbers import counted
from reports.render.live import live_view
from reports.views.report import run_document
from tokendyno.commands.options import RunOptions
from tokendyno.exits import ExitCode
from tokendyno_errors import WriteError


def run_and_exit(
    made_by: Command,
    schedule: Schedule,
    choose: Chooser[None],
    options: RunOptions,
    succeeded: Callable[[Results], bool],
    confirmed: Callable[[Results], bool] = lambda results: True,
) -> NoReturn:
    """Measure, show the report, and exit with the code that the results call for."""
    results, _ = run_watched(made_by, schedule, choose, options)
    _show_run(options)
    if not succeeded(results):
        raise typer.Exit(ExitCode.INVALID)
    raise typer.Exit(ExitCode.GOOD if confirmed(results) else ExitCode.INCONCLUSIVE)


def run_watched(
    made_by: Command, schedule: Schedule, choose: Chooser[Answer], options: RunOptions
) -> tuple[Results, Answer]:
    """Run a chooser with a live progress display. After Ctrl-C, say how to resume."""
    folder, command = options.asked.folder, ("tokendyno", *sys.argv[1:])
    try:
        with live_view() as watcher:
            return run(schedule, choose, Setup(folder, watcher, command, options.resume, made_by))
    except WriteError as error:
        raise WriteError(f"{error} {_how_to_resume(folder)}") from error
    except KeyboardInterrupt:
        _say("The run was interrupted, and its engines have been stopped.")
        results = load_results(folder) if (folder / RESULTS).exists() else None
        if results and (cells := results.cells):
            where = shlex.quote(str(folder))
            _say(f"`tokendyno report {where}` shows the {counted(len(cells), 'finished cell')}.")
            _say(_how_to_resume(folder))
        elif made_by is Command.VERIFY and results:  # It keeps each round of probes.
            _say(_how_to_resume(folder))
        if made_by is Command.TUNE and results and any(each.trials for each in results.tuning):
            _show_run(options)  # The best setting so far is worth having.
        elif made_by is Command.RECOMMEND and results and results.recommendation:
            _show_run(options)
        raise typer.Exit(ExitCode.INTERRUPTED) from None


def _how_to_resume(folder: Path) -> str:
    return f"The same command with `--resume --out {shlex.quote(str(folder))}` measures the rest."


def _show_run(options: RunOptions) -> None:
    folder = options.asked.folder
    show(run_document(load_results(folder), folder), options.summary)
    save_report(folder)


def save_report(folder: Path) -> None:
    try:
        _say(f"The report is {write_report(folder)}")
    except Exception as error:  # The results are on disk, and their exit code must not be lost.
        _say(f"The results are in {folder}, but writing their report failed: {error!r}")


def _say(line: str) -> None:
    print(line, file=sys.stderr)
