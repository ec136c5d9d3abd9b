"""Suggests the command to run next: one that fixes the run, or else one that builds on it."""

from pathlib import Path

from harness.answers.acceptance import unranked
from harness.paths import private
from harness.results.findings import Verdict
from harness.results.folder import PLAN, RESULTS
from harness.results.run import Command, Results
from reports.document import NextCommand
from reports.views.bench import answer, findings
from reports.views.bench.grid import Grid
from reports.views.bench.setup import shell_line, without_output

EXAMPLE_SLO = "ttft.p99=500ms,tpot.p99=50ms"
FLEET = 10  # The suggested `size` command asks for this many times one replica's capacity.


def step(purpose: str, *words: object) -> NextCommand:
    return NextCommand(purpose, shell_line(["tokendyno", *(private(str(word)) for word in words)]))


def after(results: Results, grid: Grid, run: Path | None) -> NextCommand | None:
    """Suggest a command for the results read from `run`. Without that path, suggest none."""
    if run is None:
        return None
    folder = run if run.is_dir() else run.parent
    if results.made_by is Command.GATE or not (folder / PLAN).is_file():
        return _see_more(run, folder)
    if not results.complete:
        return resume(results, folder)
    if _has_faults(results):
        return step("read what went wrong", "report", run, "--full")
    return _next_question(results, grid, folder)


def _see_more(run: Path, folder: Path) -> NextCommand:
    """Suggest making the page of charts, unless it is a run's own folder, which holds one."""
    if (folder / RESULTS).is_file() and (run.is_dir() or run.name == RESULTS):
        return step(
            "see every table (report.html in that folder has the charts)", "report", run, "--full"
        )
    return step("see the charts", "report", run, "--output", "report.html")


def resume(results: Results, folder: Path) -> NextCommand:
    return step("measure the rest", *_resuming(results, folder))


def _resuming(results: Results, folder: Path) -> list[object]:
    """Return the arguments that resume a run. Only `bench` finds all of them in its plan."""
    if results.made_by is Command.BENCH:
        return ["bench", "--resume", "--out", folder]
    typed = without_output(results.environment.command)[1:]  # Empty for a run made from Python.
    return [*(typed or [results.made_by]), "--resume", "--out", folder]


def _has_faults(results: Results) -> bool:
    """Tell whether the run went wrong. A search expects failures, so it only needs an answer."""
    if results.made_by is Command.TUNE:
        return not all(tuning.baseline for tuning in results.tuning)
    if results.made_by is Command.CAPACITY:
        return not any(search.rate for search in results.capacity)
    invalid = any(cell.verdict == Verdict.INVALID for cell in results.cells)
    failed = any(engine.error for engine in results.environment.engines)
    return invalid or failed or bool(unranked(results))


def _next_question(results: Results, grid: Grid, folder: Path) -> NextCommand:
    plan = folder / PLAN
    if results.made_by is Command.TUNE:
        return step("compare the tuned settings with the defaults", "bench", folder / "tuned.toml")
    if results.made_by is Command.SIZE:
        return step("predict another load", "predict", folder, "--concurrency", "8,32")
    if results.made_by is Command.CAPACITY:
        best = max(results.capacity, key=lambda search: search.rate or 0)
        flags = "--engine", best.engine, "--rate", f"{FLEET * (best.rate or 0):.3g}"
        return step("find how many replicas your own rate needs", "size", plan, *flags)
    if not grid.points:
        return step("measure the speed without the profiler", "bench", plan)
    if any(point.verdict == Verdict.SUSPECT for point in grid.points):
        return step("fix what made the figures suspect, then measure again", "bench", plan)
    if repeats := answer.repeats_to_decide(grid, unranked(results)):
        return step("run more repeats, to decide the lead", "bench", plan, "--repeats", repeats)
    if repeats := findings.repeats_wanted(grid):
        return step("run more repeats, to reduce the noise", "bench", plan, "--repeats", repeats)
    leader = answer.leader(grid)
    started = {engine.label for engine in results.environment.engines if engine.command}
    if leader is None or len(grid.workloads) > 1:
        return _see_more(folder, folder)
    if leader.engine in started and (streams := leader.level.concurrency):
        flags = "--engine", leader.engine, "--concurrency", str(streams)
        return step(f"search for {leader.engine}'s best settings", "tune", plan, *flags)
    slo = next((each.slo for each in results.workloads if each.slo), EXAMPLE_SLO)
    return step("find the highest rate within an SLO", "capacity", plan, "--slo", slo)
