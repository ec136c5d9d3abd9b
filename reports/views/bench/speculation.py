"""Shows what speculative decoding gains at each load, and the load at which it stops paying."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness.metrics.standing import Figure, Standing
from harness.results.engines import EngineRecord
from harness.results.run import Cell, Results
from reports.document import Block, Note, Notes, Table
from reports.grouping import grouped
from reports.numbers import listed
from reports.views.bench import columns
from reports.views.bench.grid import Grid, Level, Point, name_levels, token_rate
from reports.views.bench.tables import figure_entry, ratio_between

FLAG = re.compile(r"--?[a-zA-Z]")
# The flags that may differ between an engine with speculation and the same one without.
MAY_DIFFER = re.compile(r"spec|draft|accept|^-(sc|md|hfd)\b|^--(port|profile)")
MOST_FLAGS = 3
NO_GAIN = (Standing.BEHIND, Standing.TIE)
CAPTION = (
    "Gain: output tok/s with speculation ÷ without. At a set rate it is the median E2E without ÷ "
    "with."
)


@dataclass(frozen=True)
class Sweep:
    """One engine with and without speculation, on one workload, from the lightest load up."""

    speculating: EngineRecord
    plain: EngineRecord
    pairs: Sequence[tuple[Point, Point]]


def blocks(results: Results, grid: Grid) -> list[Block]:
    per_step = columns.metric("tokens_per_step")
    rows = [
        [
            f"{ours.engine} ÷ {plain.engine}",
            grid.place([ours]).removeprefix("at "),
            ratio_between(grid, ours, plain, _speed(ours.level)),
            figure_entry(ours, per_step),
        ]
        for sweep in _sweeps(results, grid)
        for ours, plain in sweep.pairs
    ]
    if not rows:
        return []
    table = Table(["engines", "load", "gain", per_step.heading], rows, keys=2, caption=CAPTION)
    return [Notes(in_brief(results, grid)), table]


def in_brief(results: Results, grid: Grid) -> list[Note]:
    return [Note(_summary(sweep, grid)) for sweep in _sweeps(results, grid)]


def turning_point(outcomes: Sequence[tuple[Level, Standing]]) -> str:
    """Say where speculation stops paying, from its standing at each load, lightest first."""
    levels = [level for level, _ in outcomes]
    leads = [at for at, (_, standing) in enumerate(outcomes) if standing is Standing.LEAD]
    after = leads[-1] + 1 if leads else 0
    stops = [at for at in range(after, len(levels)) if outcomes[at][1] in NO_GAIN]
    if after == len(levels):
        return f"It still pays at {levels[-1]}, the heaviest load measured."
    if not stops:
        unclear = name_levels(levels[after:])
        return f"Where it stops paying is undecided: the repeats at {unclear} do not tell."
    if not leads:
        if stops[0]:
            return f"It does not pay at {levels[stops[0]]}. Lighter loads are undecided."
        return f"It does not pay even at {levels[0]}, the lightest load measured."
    if stops[0] == after:
        return f"It pays at {levels[after - 1]}, and stops paying by {levels[after]}."
    return (
        f"It pays at {levels[after - 1]}, and has stopped by {levels[stops[0]]}. "
        "The loads between are undecided."
    )


def _summary(sweep: Sweep, grid: Grid) -> str:
    ours, plain = sweep.speculating, sweep.plain
    contests = [(a.level, grid.contest(a, b, _speed(a.level))) for a, b in sweep.pairs]
    gains = [
        f"{ratio.value:.2f}× at {level}{' (undecided)' if standing is Standing.UNDECIDED else ''}"
        for level, (ratio, standing) in contests
        if ratio
    ]
    workload = f" on {sweep.pairs[0][0].workload}" if grid.workloads[1:] else ""
    sentences = [
        f"The gain from speculation{workload}, {ours.label} ÷ {plain.label}, is "
        f"{listed(gains) or 'not measured'}.",
        turning_point([(level, contest.standing) for level, contest in contests]),
    ]
    if ours.accept_length:
        sentences.append(f"Its accepted length was pinned at {ours.accept_length:g}.")
    if others := _other_differences(ours, plain):
        sentences.append(f"The two also differ in {listed(others, MOST_FLAGS)}.")
    return " ".join(sentences)


def _speed(level: Level) -> Figure:
    """Pick a figure that can move. At a set rate, throughput only repeats the rate."""
    return token_rate if level.unit == "stream" else _replies_per_ms


def _replies_per_ms(cell: Cell) -> float | None:
    return 1 / cell.e2e_ms.p50 if cell.e2e_ms.p50 else None


def _sweeps(results: Results, grid: Grid) -> Iterator[Sweep]:
    records = [each for each in results.environment.engines if each.label in grid.engines]
    drafting = {cell.engine for cell in results.cells if cell.acceptance_rate is not None}
    drafting |= {each.label for each in records if each.speculates}
    # A running server shows that it does not speculate only through its metrics.
    watched = {c.engine for c in results.cells if c.telemetry and c.telemetry.server.batch}
    plain = [e for e in records if e.label not in drafting and (e.command or e.label in watched)]
    points = {(point.engine, point.workload, point.level): point for point in grid.points}
    for ours in (each for each in records if each.label in drafting):
        alike = [each for each in plain if _identity(each) == _identity(ours)]
        if not alike:
            continue
        twin = min(alike, key=lambda each: len(_other_differences(ours, each)))
        pairs = [
            (point, other)
            for point in grid.points
            if point.engine == ours.label and not point.embeds
            if (other := points.get((twin.label, point.workload, point.level)))
        ]
        for part in grouped(pairs, lambda pair: (pair[0].workload, pair[0].level.unit)).values():
            yield Sweep(ours, twin, part)


def _identity(record: EngineRecord) -> tuple[object, ...]:
    return record.kind, record.version, record.model, record.precision, record.node


def _other_differences(one: EngineRecord, other: EngineRecord) -> list[str]:
    """Name the flags that differ between two commands, apart from those of speculation."""
    ours, theirs = _flags(one.command), _flags(other.command)
    differing = (name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return [name for name in differing if not MAY_DIFFER.search(name)]


def _flags(command: Sequence[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    values: list[str] = []
    for word in command:
        if FLAG.match(word):
            name, *values = word.split("=", 1)
            flags[name] = values
        else:
            values.append(word)
    return flags
