"""The view of `compare`: runs side by side, and how their conditions differ."""

import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path, PurePath

from msgspec.structs import replace

from harness import conditions
from harness.answers.acceptance import unranked
from harness.conditions import OF_THE_SERVER, Aspect, Difference, conditions_of
from harness.results.engines import Conditions, EngineRecord
from harness.results.folder import RESULTS
from harness.results.run import Cell, Command, Environment, Results
from reports.document import (
    Block,
    Code,
    Document,
    FileOnly,
    NextCommand,
    Note,
    Paragraph,
    Summary,
    Table,
    Tone,
    one_line,
    section,
    with_cell_defined,
)
from reports.grouping import grouped
from reports.numbers import MISSING, listed
from reports.views import capacity
from reports.views.bench import answer, bottlenecks, causes, findings, measurements, ranking, setup
from reports.views.bench.grid import Grid, grid_of
from reports.views.bench.next_step import step
from reports.views.report import title
from tokendyno_errors import UsageError

Runs = Mapping[str, Results]
Facts = dict[str, str | None]

MOST_NAMED = 6
INCIDENTAL_FLAGS = {"--port", "--profile-dir"}  # They change with each start, and affect no figure.
UNSET = "not given"


def run_names(paths: Sequence[Path]) -> list[str]:
    """Name each run by the shortest end of its path that tells it from the others."""
    if len(paths) < 2:
        raise UsageError("Give two runs or more. `tokendyno report` shows a single one.")
    stems = [_stem(path.resolve()) for path in paths]
    for depth in range(1, max(len(stem.parts) for stem in stems)):
        names = ["/".join(stem.parts[-depth:]) for stem in stems]
        if len(set(names)) == len(names):
            return names
    return [f"{stem.name} ({index})" for index, stem in enumerate(stems, start=1)]


def _stem(path: Path) -> Path:
    if path.name == RESULTS:
        return path.parent
    return path.with_suffix("") if path.is_file() else path


def _engines(results: Results) -> tuple[str, ...]:
    return tuple(dict.fromkeys(cell.engine for cell in results.cells))


def _workload_names(runs: Runs) -> dict[tuple[str, str], str]:
    """Map each run's workloads to table rows. Workloads with the same hash share a row."""
    if all(len(results.workloads) == 1 for results in runs.values()):
        sole = {run: results.workloads[0].name for run, results in runs.items()}
        return dict.fromkeys(sole.items(), " or ".join(dict.fromkeys(sole.values())))
    names: dict[tuple[str, str], str] = {}
    earlier: dict[str, list[str]] = {}  # Workloads that differ only in their body share a hash.
    for run, results in runs.items():
        own = {workload.name for workload in results.workloads}
        for workload in results.workloads:
            alike = earlier.get(workload.hash, [])
            match = workload.name if workload.name in alike or not alike else alike[0]
            names[run, workload.name] = workload.name if match in own else match
        for workload in (each for each in results.workloads if each.hash):
            earlier.setdefault(workload.hash, []).append(names[run, workload.name])
    return names


def _relabelled(runs: Runs) -> list[Cell]:
    """Relabel the cells so that each run acts as an engine, matching engines by their labels."""
    rows = _workload_names(runs)
    line_ups = [set(_engines(results)) for results in runs.values()]
    alone = all(len(line_up) <= 1 for line_up in line_ups)
    alike = all(line_up == line_ups[0] for line_up in line_ups)
    cells = []
    for run, results in runs.items():
        hashes = {workload.name: workload.hash or None for workload in results.workloads}
        for cell in results.cells:
            work = cell.workload_hash or hashes.get(cell.workload)
            workload = rows.get((run, cell.workload), cell.workload)
            if alike and not alone:
                workload = f"{cell.engine} on {workload}"
            side = run if alone or alike else f"{run}: {cell.engine}"
            cells.append(replace(cell, engine=side, workload=workload, workload_hash=work))
    return cells


def merged(runs: Runs) -> Results:
    """Merge the runs into one. Their cells did not take turns, so none are paired."""
    searched = any(results.made_by is Command.CAPACITY for results in runs.values())
    return Results(
        made_by=Command.CAPACITY if searched else Command.BENCH,
        complete=all(results.complete for results in runs.values()),
        environment=Environment(started=min(run.environment.started for run in runs.values())),
        cells=tuple(_relabelled(runs)),
        capacity=tuple(
            replace(search, engine=f"{run}: {search.engine}")
            for run, results in runs.items()
            for search in results.capacity
        ),
        notes=tuple(f"{run}: {note}" for run, results in runs.items() for note in results.notes),
    )


def comparison_document(
    runs: Runs, allow_different: Collection[Aspect] = (), paths: Sequence[Path] = ()
) -> Document:
    """Build the comparison. `paths` are the runs' locations, for the suggested command."""
    if watch := next((name for name, run in runs.items() if run.watch), None):
        raise UsageError(f"{watch} is a watch, which has no cells to compare. Use `report` on it.")
    results = merged(runs)
    grid = _grid(runs, results)
    doubts = [
        *_doubts(runs, grid, allow_different),
        *findings.warnings(replace(results, complete=True)),
    ]
    intended = [
        Paragraph(f"{names} differ in {found}.", Tone.WARN)
        for names, unlike in _changed_conditions(runs).items()
        for found in unlike
        if found.aspect not in OF_THE_SERVER - set(allow_different)
    ]
    commands: list[Block] = [
        Code(f"# {one_line(run)}\n{setup.shell_line(found.environment.command)}")
        for run, found in runs.items()
        if found.environment.command
    ]
    unfair = [
        each for name, run in runs.items() for each in findings.handicaps(run, f" (in {name})")
    ]
    why = [Paragraph(sentence) for sentence in causes.sentences(grid)]
    blocks = [
        *unfair,
        *(doubts or [*answer.blocks(grid), *why, *findings.caveat(results)]),
        *intended,
        *section("What differs", differences(runs)),
        *section("Capacity", capacity.blocks(results.capacity)),
        *measurements.blocks(grid),
        *section("Findings", findings.trust(results, grid)),
        FileOnly([*setup.definitions(), *section("Reproduce", commands)]),
    ]
    models = dict.fromkeys(title(found) for found in runs.values())
    opening = doubts or [*answer.in_brief(grid), *why, *findings.caveat(results)]
    summary = _summary(
        runs,
        results,
        grid,
        [*unfair, *opening, *intended],
        _next_step(paths, runs, bool(doubts or intended)),
    )
    return Document(" against ".join(runs), with_cell_defined(blocks), " · ".join(models), summary)


def _grid(runs: Runs, results: Results) -> Grid:
    """Build the grid. Kinds of engine are told apart by run, so the answer quotes each."""
    grid = grid_of(results, noun="run")
    kinds = {
        side: f"{name}: {engine.kind}"
        for name, run in runs.items()
        for engine in run.environment.engines
        if (side := f"{name}: {engine.label}") in grid.engines
    }
    return dataclasses.replace(grid, kinds=kinds)


def _next_step(paths: Sequence[Path], runs: Runs, doubted: bool) -> NextCommand | None:
    if not paths:
        return None
    if doubted or any(results.made_by is Command.CAPACITY for results in runs.values()):
        return step("see what differs", "compare", *paths, "--full")
    sides = "--baseline", paths[0], "--candidate", paths[-1]
    return step("decide whether it got slower", "gate", *sides)


def _summary(
    runs: Runs,
    results: Results,
    grid: Grid,
    opening: Sequence[Block],
    next_step: NextCommand | None,
) -> Summary:
    engines = [
        replace(engine, label=f"{name}: {engine.label}")
        for name, run in runs.items()
        for engine in run.environment.engines
    ]
    differing = [name for name, *_ in rows_that_differ(runs)]
    unlike = [Note(f"The runs differ in {listed(differing, MOST_NAMED)}.")] if differing else []
    searches = results.capacity
    return Summary(
        answer=opening,
        tables=[capacity.brackets(searches)] if searches else ranking.tables(results, grid),
        fewest_rows=ranking.fewest_rows(grid),
        spare_columns=ranking.SPARE,
        alarms=findings.alarms(engines, grid),
        limits=capacity.limits(searches) or bottlenecks.in_brief(grid),
        findings=[*unlike, *findings.in_brief(capacity.passed(results))],
        next_step=next_step,
        rest=["what differs", "the other tables"],
    )


def _rivals(first: Results, later: Results) -> Iterator[tuple[str, str]]:
    """Pair the engines whose figures are divided by each other."""
    old, new = _engines(first), _engines(later)
    if set(old) == set(new):
        return zip(old, old, strict=True)
    return ((before, after) for before in old[:1] for after in new)


def _changed_conditions(runs: Runs) -> dict[str, list[Difference]]:
    """List how each later run's conditions differ from the first's, apart from requests."""
    (first_name, first), *others = runs.items()
    unlike = {}
    for name, later in others:
        found = (
            each
            for old, new in _rivals(first, later)
            for each in conditions.differences(conditions_of(first, old), conditions_of(later, new))
            if each.certain and each.aspect in {*OF_THE_SERVER, Aspect.SLO}
        )
        unlike[f"{first_name} and {name}"] = list(dict.fromkeys(found))
    return unlike


def _doubts(runs: Runs, grid: Grid, allowed: Collection[Aspect]) -> list[Block]:
    """List the reasons why a ratio between these runs could mislead."""
    doubts = [
        f"{run} is incomplete: {results.shortfall}."
        for run, results in runs.items()
        if not results.complete
    ]
    for names, unlike in _changed_conditions(runs).items():
        if found := [each for each in unlike if each.aspect in OF_THE_SERVER - set(allowed)]:
            doubts.append(f"{names} differ in {conditions.in_words(found)}")
    loads = grouped(grid.points, lambda point: (point.workload, point.level))
    for (workload, _), points in loads.items():
        if Aspect.REQUESTS in allowed:
            break
        hashes = {point.cells[0].workload_hash for point in points}
        if len(hashes - {None}) > 1:
            doubts.append(f"The workloads differ ({workload}): the runs did not do the same work.")
        elif len(points) > 1 and None in hashes:
            doubts.append("A workload has no hash, so the runs may not have done the same work.")
    if all(len(points) == 1 for points in loads.values()):
        doubts.append("The runs have no workload and load in common, so there are no ratios.")
    for run, results in runs.items():
        if wrong := listed(sorted(unranked(results)), MOST_NAMED):
            doubts.append(f"In {run}, the answers of {wrong} are wrong or unknown.")
    return [Paragraph(" ".join(dict.fromkeys(doubts)), Tone.BAD)] if doubts else []


def differences(runs: Runs) -> list[Block]:
    if rows := rows_that_differ(runs):
        return [Table(["", *runs], rows, prose=range(1, len(runs) + 1))]
    return [Paragraph("The runs recorded the same hardware, versions, flags and workloads.")]


def rows_that_differ(runs: Runs) -> list[list[str]]:
    """Build a row per difference. A fact that only one run recorded does not count."""
    labelled = any(len(results.environment.engines) > 1 for results in runs.values())
    engines = [
        {engine.label if labelled else "engine": engine for engine in results.environment.engines}
        for results in runs.values()
    ]
    rows = list(_rows("", [_run_facts(results) for results in runs.values()]))
    for name in dict.fromkeys(name for side in engines for name in side):
        namesakes = [side.get(name) for side in engines]
        sides = [
            conditions_of(results, engine.label) if engine else None
            for results, engine in zip(runs.values(), namesakes, strict=True)
        ]
        rows += _condition_rows(f"{name} ", sides)
        rows += _rows(
            f"{name} ", [{"URL": e.url} if e and not e.command else {} for e in namesakes]
        )
        rows += _rows(f"{name} ", _flags_of_all(namesakes))
    return rows


def _condition_rows(prefix: str, sides: Sequence[Conditions | None]) -> Iterator[list[str]]:
    """Yield a row per condition that differs, except requests, which `_run_facts` covers."""
    known = [(place, side) for place, side in enumerate(sides) if side]
    rows: dict[str, dict[int, str]] = {}
    for (one, before), (other, after) in combinations(known, 2):
        for found in conditions.differences(before, after):
            if found.certain and found.aspect is not Aspect.REQUESTS:
                named = found.aspect in (Aspect.SETTINGS, Aspect.HARDWARE)
                row = rows.setdefault(found.part if named else found.name, {})
                row |= {one: found.before, other: found.after}
    for name, row in rows.items():
        yield [prefix + name, *(row.get(place, MISSING) for place in range(len(sides)))]


def _rows(prefix: str, sides: Sequence[Facts]) -> Iterator[list[str]]:
    for key in setup.differing(sides):
        yield [prefix + key, *(side.get(key) or MISSING for side in sides)]


def _run_facts(results: Results) -> Facts:
    environment = results.environment
    workloads = [
        f"{workload.name} ({f'hash {workload.hash}' if workload.hash else workload.description})"
        for workload in results.workloads
    ]
    return {
        **{f"tag {key}": value for key, value in results.tags.items()},
        **environment.versions,
        "engines": ", ".join(engine.label for engine in environment.engines),
        "workloads": ", ".join(workloads),
    }


def _flags_of_all(engines: Sequence[EngineRecord | None]) -> list[Facts]:
    """Return each engine's flags, marking those it lacks. An attached server's are unknown."""
    sides = [_flags(engine.command) if engine and engine.command else {} for engine in engines]
    unset: Facts = dict.fromkeys((flag for side in sides for flag in side), UNSET)
    return [unset | side if side else {} for side in sides]


def _flags(command: Sequence[str]) -> Facts:
    """Map each flag of a command to the words that follow it."""
    start = _program_words(command)
    current = list(command[:start])
    words = {"command": current}
    for word in command[start:]:
        if re.match(r"--?[A-Za-z]", word):
            flag, *value = word.split("=", 1)
            current = words.setdefault(flag, [])
            current += value
        else:
            current.append(word)
    return {
        flag: " ".join(value) or "given"
        for flag, value in words.items()
        if flag not in INCIDENTAL_FLAGS
    }


def _program_words(command: Sequence[str]) -> int:
    """Count the words that name the program, such as all of `env X=1 python -P -m package`."""
    for at, word in enumerate(command):
        if PurePath(word).name.startswith("python") and "-m" in command[at + 1 : at + 3]:
            return command.index("-m", at) + 2
    return 1
