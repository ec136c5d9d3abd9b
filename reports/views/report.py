"""Builds the report of a run: first the answer, then the evidence, then how to run it again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from harness.answers.acceptance import unranked
from harness.results.run import Addition, Command, Environment, Results
from harness.verdict.diagnosis import with_current_advice
from harness.verdict.stored_ceilings import with_sound_ceilings
from reports.document import (
    Block,
    Document,
    FileOnly,
    Note,
    Paragraph,
    Summary,
    section,
    with_cell_defined,
)
from reports.numbers import counted, listed
from reports.views import capacity, checkup, recommend, size, tune, verify, watch
from reports.views.bench import (
    answer,
    bottlenecks,
    causes,
    columns,
    fidelity,
    findings,
    measurements,
    next_step,
    profiles,
    ranking,
    setup,
    speculation,
)
from reports.views.bench.grid import Grid, grid_of

MOST_PRECISIONS = 4


def run_document(results: Results, run: Path | None = None) -> Document:
    """Build a run's report. `run` is where the results are, for the suggested command."""
    results = with_current_advice(with_sound_ceilings(results))
    shown, grid = results, grid_of(results)
    if results.made_by is Command.VERIFY and results.verification:  # It measures no cell.
        return verify.document(results, run, title(results), subtitle(results, grid))
    if results.made_by is Command.RECOMMEND and results.selection:
        return recommend.document(results, run, title(results))
    if results.watch:
        return watch.document(results, run, title(results))
    # A command that stopped before it had an answer is shown as a plain benchmark.
    match results.made_by:
        case Command.TUNE if results.tuning:
            grid = grid_of(shown := tune.finalists(results))
            blocks, own = tune.blocks(results, shown, grid), tune.summary(results, grid)
        case Command.SIZE if results.calibration:
            grid = grid_of(shown := size.without_probes(results))
            blocks, own = size.blocks(results, shown, grid), size.summary(results)
        case Command.CAPACITY if results.capacity:
            own = capacity.summary(results)
            blocks = _blocks(results, grid, own.answer)
        case Command.PROFILE if results.profiles and not results.cells:
            own = profiles.summary(results.profiles)
            blocks = _blocks(results, grid, own.answer)
        case Command.BENCH if results.checkup:
            own = checkup.summary(results, results.checkup, grid)
            blocks = _blocks(results, grid, checkup.opening(own))
        case _:
            opening = [
                *_answer(results, grid, answer.blocks),
                *map(Paragraph, _why_slower(results, grid)),
                *_goodput_ranking(results, grid),
            ]
            blocks, own = _blocks(results, grid, opening), _bench_summary(results, grid)
    appendix = FileOnly([*setup.definitions(), *section("Reproduce", setup.reproduction(shown))])
    caveats = [*setup.major_differences(shown), *fidelity.caveats(shown)]
    summary = replace(
        own,
        answer=[*findings.warnings(shown), *own.answer],
        alarms=[*findings.alarms(shown.environment.engines, grid), *own.alarms],
        findings=[*own.findings, *findings.in_brief(capacity.passed(shown), caveats)],
        next_step=checkup.next_step(results, run) or next_step.after(results, grid, run),
    )
    return Document(
        title(results), with_cell_defined([*blocks, appendix]), subtitle(shown, grid), summary
    )


def _blocks(results: Results, grid: Grid, opening: Sequence[Block]) -> list[Block]:
    faithful = section("Speed, memory and fidelity", fidelity.blocks(results, grid))
    early, late = (faithful, []) if fidelity.comes_first(results) else ([], faithful)
    return [
        *findings.warnings(results),
        *opening,
        *early,
        *section("Speculative decoding", speculation.blocks(results, grid)),
        *section("Capacity", capacity.blocks(results.capacity)),
        *measurements.blocks(grid),
        *section("Where the time goes", profiles.blocks(results.profiles, bool(grid.points))),
        *section("What limits the speed", [] if results.checkup else bottlenecks.blocks(grid)),
        *late,
        *section("Findings", findings.trust(results, grid, setup.differences(results))),
    ]


def _goodput_ranking(results: Results, grid: Grid) -> list[Block]:
    if len(grid.engines) < 2 or columns.ranking(grid.points) is not columns.GOODPUT:
        return []
    return section("Ranked by goodput", ranking.tables(results, grid, unranked(results))[:1])


def _answer(
    results: Results, grid: Grid, rank: Callable[[Grid, set[str]], list[Block]]
) -> list[Block]:
    if not grid.points:
        return [Paragraph("This run has no finished cell.")]
    withheld = [Paragraph("No winner is named, because the missing cells could change the result.")]
    ranked = rank(grid, unranked(results)) if results.complete else withheld
    return [*ranked, *findings.caveat(results)]


def _why_slower(results: Results, grid: Grid) -> list[str]:
    return causes.sentences(grid, results.profiles, unranked(results)) if results.complete else []


def _bench_summary(results: Results, grid: Grid) -> Summary:
    profiled = [Note(profiles.largest_classes(results.profiles))] if results.profiles else []
    return Summary(
        answer=_answer(results, grid, answer.in_brief),
        tables=ranking.tables(results, grid, unranked(results)),
        fewest_rows=ranking.fewest_rows(grid),
        spare_columns=ranking.SPARE,
        limits=[
            *map(Note, _why_slower(results, grid)),
            *speculation.in_brief(results, grid),
            *bottlenecks.in_brief(grid),
            *profiled,
        ],
        rest=["the other tables", *(["the profiles"] if results.profiles else [])],
    )


def title(results: Results) -> str:
    environment = results.environment
    models = [environment.model, *(engine.model for engine in environment.engines)]
    return next(filter(None, models), "Benchmark")


def subtitle(results: Results, grid: Grid) -> str:
    environment = results.environment
    parts = [
        _precisions(environment),
        None if setup.only_attached(environment) else setup.hardware(environment),
        _workloads(results),
        _repeats(grid),
    ]
    return " · ".join(filter(None, parts))


def _repeats(grid: Grid) -> str | None:
    def most(*kinds: Addition | None) -> int:
        return max((sum(c.added_for in kinds for c in p.cells) for p in grid.points), default=0)

    planned, extended = most(None), most(None, Addition.UNDECIDED)
    if extended > planned:
        return f"{planned} to {extended} repeats"
    return counted(planned, "repeat") if planned else None


def _precisions(environment: Environment) -> str | None:
    """Name the precisions of the engines' weights, or else the one that the plan asked for."""
    known = (engine.settings.get("dtype") for engine in environment.engines)
    names = [name for name in dict.fromkeys(known) if name] or [environment.dtype or "auto"]
    return listed([name for name in names if name != "auto"], MOST_PRECISIONS)


def _workloads(results: Results) -> str:
    names = [workload.name for workload in results.workloads]
    return counted(len(names), "workload") if len(names) > 1 else "".join(names)
