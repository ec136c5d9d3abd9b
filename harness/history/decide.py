"""Builds a series for each engine, load and metric, and finds its changes and breaks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import asdict, replace

from harness.conditions import Aspect, Difference, conditions_of, differences
from harness.history.change_points import LevelShift, find_movements
from harness.history.timeline import Break, Change, Drift, History, PastRun, Series, Skipped
from harness.metrics.catalog import GOODPUT, find_metric, metrics_for, spoiled_by
from harness.metrics.statistics import LogRatio
from harness.results.engines import Conditions
from harness.results.findings import Verdict
from harness.results.metrics import CONFIDENCE, Estimate
from harness.results.run import Cell, Point, Results

METRICS = ("output_tokens_per_s", "ttft_ms.p50", "tpot_ms.p50")
SAME_SHIFT_RUNS = 2  # One more run may move a shift's place by this much.


@dataclass(frozen=True)
class Reading:
    """A reading holds one run's figures for one engine at one load."""

    engine: str
    point: Point
    conditions: Conditions  # Only this load's requests and SLO, and no engine settings.
    settings: dict[str, str]  # Kept apart, since a changed setting must not break a series.
    figures: dict[str, float]


@dataclass(frozen=True)
class Digest:
    """A digest is all that history keeps of a run, since whole runs would fill the memory."""

    run: PastRun
    readings: list[Reading]
    notes: list[str]


@dataclass(frozen=True)
class _Examined:
    series: Series
    changes: list[Change]
    suspect: Change | None
    drift: Drift | None


@dataclass
class _Track:
    """A track holds the readings of one engine and load that share the same conditions."""

    conditions: list[Conditions] = field(default_factory=list)  # Some may have unknown parts.
    readings: list[tuple[PastRun, Reading]] = field(default_factory=list)

    def unlike(self, reading: Reading) -> list[Difference]:
        if reading.conditions in self.conditions:
            return []
        found = (each for old in self.conditions for each in differences(old, reading.conditions))
        ignored = None if GOODPUT in reading.figures else Aspect.SLO
        return [each for each in found if each.certain and each.aspect is not ignored]

    def add(self, run: PastRun, reading: Reading) -> None:
        self.readings.append((run, reading))
        if reading.conditions not in self.conditions:
            self.conditions.append(reading.conditions)


def digest(name: str, results: Results, metrics: Sequence[str]) -> Digest:
    run = PastRun(run=name, started=results.environment.started, tags=results.tags)
    usable = [cell for cell in results.cells if cell.verdict is not Verdict.INVALID]
    groups: dict[tuple[str, Point], list[Cell]] = {}
    for cell in usable:
        groups.setdefault((cell.engine, cell.point), []).append(cell)
    conditions = {label: conditions_of(results, label) for label in {key[0] for key in groups}}
    readings = [_reading(cells, conditions[cells[0].engine], metrics) for cells in groups.values()]
    notes = [f"{name} is incomplete: {results.shortfall}."] if results.shortfall else []
    if invalid := len(results.cells) - len(usable):
        notes.append(
            f"{name}: {invalid} of its {len(results.cells)} cells are invalid and left out."
        )
    return Digest(run, readings, notes)


def _reading(cells: list[Cell], conditions: Conditions, metrics: Sequence[str]) -> Reading:
    point, figures = cells[0].point, {}
    for metric in metrics_for(cells[0], metrics):
        read = (find_metric(metric).read(cell) for cell in cells if not spoiled_by([cell], metric))
        if values := [value for value in read if value and 0 < value < math.inf]:
            figures[metric] = fmean(values)
    own = replace(
        conditions,
        settings={},
        requests={str(point): conditions.requests[str(point)]},
        slo={point.workload: conditions.slo[point.workload]},
    )
    return Reading(cells[0].engine, point, own, conditions.settings, figures)


def trace_history(digests: Sequence[Digest], skipped: Sequence[Skipped] = ()) -> History:
    """Build the history of these runs, which must be in the order of their measurement."""
    tracks, breaks = _tracks(digests)
    followed = [
        (metric, [(run, reading) for run, reading in track.readings if metric in reading.figures])
        for track in tracks
        for metric in dict.fromkeys(name for _, each in track.readings for name in each.figures)
    ]
    found = [_examine(*each, 1 / len(followed), digests[-1].run) for each in followed]
    order = {each.run.run: place for place, each in enumerate(digests)}
    changes = [change for each in found for change in each.changes]
    return History(
        changes=tuple(sorted(changes, key=lambda change: order[change.run])),
        suspects=tuple(each.suspect for each in found if each.suspect),
        drifts=tuple(each.drift for each in found if each.drift),
        breaks=breaks,
        skipped=tuple(skipped),
        notes=tuple(note for each in digests for note in each.notes),
        runs=tuple(each.run for each in digests),
        series=tuple(each.series for each in found),
    )


def _tracks(digests: Sequence[Digest]) -> tuple[list[_Track], tuple[Break, ...]]:
    """Put each reading in the latest track that matches it, so two machines may alternate."""
    latest_first: dict[tuple[str, Point], list[_Track]] = {}
    tracks: list[_Track] = []
    breaks: dict[tuple[str, str], Break] = {}
    for run, reading in ((each.run, reading) for each in digests for reading in each.readings):
        known = latest_first.setdefault((reading.engine, reading.point), [])
        place = next((at for at, track in enumerate(known) if not track.unlike(reading)), None)
        if place is None and known:
            blank = Break(engine=reading.engine, run=run.run, tags=run.tags, differences=())
            so_far = breaks.get((run.run, reading.engine), blank)
            words = (*so_far.differences, *map(_in_words, known[0].unlike(reading)))
            breaks[run.run, reading.engine] = replace(
                blank, differences=tuple(dict.fromkeys(words))
            )
        if place is None:
            tracks.append(_Track())
        known.insert(0, tracks[-1] if place is None else known.pop(place))
        known[0].add(run, reading)
    return tracks, tuple(breaks.values())


def _examine(
    metric: str, readings: list[tuple[PastRun, Reading]], share: float, newest: PastRun
) -> _Examined:
    runs = [run for run, _ in readings]
    values = tuple(reading.figures[metric] for _, reading in readings)
    first = readings[0][1]
    key: dict[str, Any] = {"metric": metric, "engine": first.engine, **asdict(first.point)}
    logs, is_current = _direction(metric) * np.log(values), runs[-1] == newest
    now = find_movements(logs, share)
    known = find_movements(logs[:-1], share) if is_current and (now.shifts or now.drift) else now

    def change_at(shift: LevelShift, new: bool) -> Change:
        (previous, before), (run, after) = readings[shift.index - 1 : shift.index + 1]
        found = differences(*(Conditions(settings=each.settings) for each in (before, after)))
        return Change(
            **key,
            **_change_fields(shift.size, metric),
            run=run.run,
            tags=run.tags,
            previous_run=previous.run,
            new=new,
            settings=tuple(_in_words(each) for each in found if each.certain),
        )

    new = list(now.shifts)
    for old in known.shifts:
        nearest = min(new, key=lambda shift: abs(shift.index - old.index), default=None)
        if nearest and abs(nearest.index - old.index) <= SAME_SHIFT_RUNS:
            new.remove(nearest)
    drift = None
    if now.drift:
        span: dict[str, Any] = {"first_run": runs[0].run, "last_run": runs[-1].run}
        drift = Drift(**key, **_change_fields(now.drift, metric), **span, new=not known.drift)
    return _Examined(
        Series(**key, runs=tuple(run.run for run in runs), values=values),
        [change_at(shift, shift in new) for shift in now.shifts],
        change_at(now.suspect, is_current) if now.suspect else None,
        drift,
    )


def _change_fields(size: LogRatio, metric: str) -> dict[str, Any]:
    reach = size.reach((1 - CONFIDENCE) / 2)
    centre = _direction(metric) * size.mean
    change = Estimate(*(math.expm1(centre + step) for step in (0, -reach, reach)))
    return {"change": change, "worse": size.mean < 0}


def _direction(metric: str) -> int:
    return 1 if find_metric(metric).higher_is_better else -1


def _in_words(found: Difference) -> str:
    if found.aspect is Aspect.REQUESTS:
        return f"other requests at {found.part}"
    return f"{found.name} from {found.before} to {found.after}"
