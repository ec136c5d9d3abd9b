"""The view of `history`: changes, drift, changed conditions, and a chart of each series."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, geometric_mean

from msgspec.structs import asdict

from harness.history.change_points import MIN_RUNS
from harness.history.timeline import Change, Drift, History, Series, SeriesKey
from harness.paths import private
from harness.results.run import Point
from reports.charts.chart import Chart, Line, Mark, Trend
from reports.document import (
    Block,
    Document,
    Entry,
    FileOnly,
    Note,
    Notes,
    Paragraph,
    Summary,
    Table,
    Text,
    Tone,
    note_list,
    section,
)
from reports.formats import Exports, render_json
from reports.grouping import grouped
from reports.numbers import counted, listed, number
from reports.render import spreadsheet
from reports.views import summary_export
from reports.views.bench.next_step import step

SPARKS = "▁▂▃▄▅▆▇█"
SPARK_WIDTH = 24
SPARK_LEAST_RANGE = 0.2  # As a share of the highest figure. It keeps small noise looking flat.
MOST_PANELS = 3
MOST_NAMED = 3
CONFIRMED = "Each change compares the runs before and after it, up to the next change."
SUSPECTED = "A suspected change is at the newest runs, and may be noise. Another run will tell."


def history_document(history: History, folder: Path) -> Document:
    blocks = [
        _answer(history),
        *section("Suspected changes", _changes(history.suspects, SUSPECTED)),
        *section("Changes", _changes(history.changes)),
        *section("Drift", _drifts(history.drifts)),
        *section("Changed conditions", _breaks(history)),
        *section("Series", [FileOnly(list(_charts(history))), _series(history.series)]),
        *section("Not used", note_list(_unused(history))),
    ]
    first, last = (history.runs[at].started[:10] for at in (0, -1))
    dates = first if first == last else f"{first} to {last}"
    subtitle = f"{counted(len(history.runs), 'run')} under {private(str(folder))}, {dates}"
    return Document("History", blocks, subtitle, _summary(history, folder))


def _summary(history: History, folder: Path) -> Summary:
    """Summarise the changes, latest slowdown first. Without changes, show drift or the series."""
    changes = sorted((*history.changes, *history.suspects), key=lambda change: change.worse)[::-1]
    blocks = _changes(changes, SUSPECTED if history.suspects else CONFIRMED, history.suspects)
    blocks = blocks or _drifts(history.drifts) or [_series(history.series)]
    drifts = [
        Note(f"{each.engine} · {each.point}: {each.metric} drifted by {each.change.value:+.1%}.")
        for each in history.drifts
        if changes
    ]
    settings = [note for block in blocks if isinstance(block, Notes) for note in block.items]
    if changes and changes[0].worse:
        sides = folder / changes[0].previous_run, folder / changes[0].run
        next_step = step("see what differs across the latest slowdown", "compare", *sides)
    else:
        next_step = step("see the charts", "history", folder, "--output", "history.html")
    return Summary(
        answer=[_answer(history)],
        tables=[block for block in blocks if isinstance(block, Table)],
        findings=[*settings, *drifts, *_unused(history), *_new_conditions(history)],
        next_step=next_step,
    )


def _unused(history: History) -> list[Note]:
    skipped = [
        Note(f"{each.run} was skipped. {each.reason}", tone=Tone.WARN) for each in history.skipped
    ]
    return [*skipped, *map(Note, history.notes)]


def history_exports(history: History, document: Document, summary: bool) -> Exports:
    found = {"changes": history.changes, "suspects": history.suspects, "drifts": history.drifts}
    return {
        "csv": lambda: _csv(history, summary),
        "json": lambda: render_json(
            summary_export.sentences(document) | found if summary else history
        ),
    }


def _csv(history: History, summary: bool) -> str:
    """Write a row per run and series. A summary has only the changes and the latest run."""
    runs = {each.run: each for each in history.runs}
    changes = {(*_key(each), each.run): each.change for each in history.changes}
    suspects = {(*_key(each), each.run): each.change for each in history.suspects}
    rows = []
    for series in history.series:
        key = {name: getattr(series, name) for name in SeriesKey.__struct_fields__}
        for name, value in zip(series.runs, series.values, strict=True):
            change = changes.get((*_key(series), name))
            suspect = suspects.get((*_key(series), name))
            if summary and not (change or suspect) and name != series.runs[-1]:
                continue
            sized = (
                {f"change.{key}": part for key, part in asdict(change).items()} if change else {}
            )
            tags = {f"tag.{key}": text for key, text in runs[name].tags.items()}
            row = {"run": name, "started": runs[name].started, **key, "value": value}
            rows.append(row | sized | ({"suspected": suspect.value} if suspect else {}) | tags)
    leading = ("run", "started", *SeriesKey.__struct_fields__, "value")
    return spreadsheet.render_rows(rows, (*leading, "change.value", "change.low", "change.high"))


def _key(key: SeriesKey) -> tuple[str, Point, str]:
    return key.engine, key.point, key.metric


def _named(run: str, tags: dict[str, str]) -> str:
    pairs = ", ".join(f"{key}={value}" for key, value in tags.items())
    return f"{run} ({pairs})" if tags else run


def _answer(history: History) -> Paragraph:
    sentences = []
    if history.unjudged:
        sentences.append(f"The newest run, {history.unjudged}, has invalid or missing cells.")
    for worse, verb in ((True, "got worse"), (False, "got better")):
        names = list({_named(c.run, c.tags): 0 for c in history.changes if c.worse is worse})
        if len(names) > MOST_NAMED:
            names = [f"{len(names)} runs, the latest being {names[-1]}"]
        sentences += [f"Figures {verb} at {listed(names)}."] if names else []
        names = list({_named(c.run, c.tags): 0 for c in history.suspects if c.worse is worse})
        if names:
            suspicion = f"Suspected: figures {verb} at {listed(names, MOST_NAMED)}."
            sentences.append(f"{suspicion} Measure again to confirm it.")
    if history.drifts:
        sentences.append(f"{len(history.drifts)} of {len(history.series)} series drifted.")
    short = sum(len(series.runs) < MIN_RUNS for series in history.series)
    if not sentences and short < len(history.series):
        sentences.append("No change was found.")
    if short:
        sentences.append(
            f"{short} of {len(history.series)} series cannot be judged yet. "
            f"A series needs {MIN_RUNS} runs under the same conditions."
        )
    if history.skipped:
        sentences.append(f"{counted(len(history.skipped), 'run')} could not be used.")
    if history.notes:
        sentences.append("Some runs have invalid or missing cells, which were not judged.")
    worse = any(c.worse for c in history.changes) or any(drift.worse for drift in history.drifts)
    doubt = short or history.skipped or history.suspects or history.notes
    tone = Tone.BAD if worse else Tone.WARN if doubt else Tone.GOOD
    return Paragraph(" ".join(sentences), tone)


def _change_entries(found: Change | Drift, suspected: bool = False) -> list[Entry]:
    size = found.change
    verdict = f"{size.value:+.1%} {'worse' if found.worse else 'better'}"
    verdict += ", suspected" if suspected else ""
    return [
        f"{found.engine} · {found.point}",
        found.metric,
        Text(verdict, Tone.BAD if found.worse else Tone.GOOD),
        f"{size.low:+.1%} to {size.high:+.1%}",
    ]


def _changes(
    changes: Sequence[Change], caption: str = CONFIRMED, suspects: Sequence[Change] = ()
) -> list[Block]:
    if not changes:
        return []
    columns = ("first changed run", "engine and load", "metric", "change", "95% interval")
    rows = [
        [_named(each.run, each.tags), *_change_entries(each, each in suspects)] for each in changes
    ]
    settings = {
        f"At {each.run}, {each.engine} also changed its {listed(each.settings)}.": 0
        for each in changes
        if each.settings
    }
    return [Table(columns, rows, keys=3, caption=caption), *note_list(list(map(Note, settings)))]


def _drifts(drifts: Sequence[Drift]) -> list[Block]:
    columns = ("engine and load", "metric", "drift", "95% interval", "since")
    rows = [[*_change_entries(each), each.first_run] for each in drifts]
    caption = "Drift is a gradual gain or loss, not counting sudden changes."
    return [Table(columns, rows, keys=2, prose=[4], caption=caption)] if rows else []


def _new_conditions(history: History) -> list[Note]:
    return [
        Note(f"{_named(each.run, each.tags)}, {each.engine}: {'; '.join(each.differences)}.")
        for each in history.breaks
    ]


def _breaks(history: History) -> list[Block]:
    notes = _new_conditions(history)
    lead = Paragraph("When conditions change, a new series starts. That is not a regression.")
    return [lead, Notes(notes)] if notes else []


def _series(all_series: Sequence[Series]) -> Table:
    rows = [
        [
            f"{series.engine} · {series.point}",
            series.metric,
            series.runs[0],
            f"{len(series.runs):,}",
            number(series.values[0]),
            number(series.values[-1]),
            _sparkline(series.values),
        ]
        for series in all_series
    ]
    columns = ("engine and load", "metric", "since", "runs", "first", "latest", "trend")
    return Table(columns, rows, keys=2, prose=[2, 6])


def _sparkline(values: Sequence[float]) -> str:
    width = min(len(values), SPARK_WIDTH)
    edges = [len(values) * at // width for at in range(width + 1)]
    means = [fmean(values[start:end]) for start, end in pairwise(edges)]
    top = max(means)
    reach = max(top - min(means), SPARK_LEAST_RANGE * top)
    return "".join(SPARKS[-1 - round((top - mean) / reach * (len(SPARKS) - 1))] for mean in means)


def _charts(history: History) -> Iterator[Chart]:
    """Yield a chart per engine and load, with a panel per metric."""
    places = {each.run: place for place, each in enumerate(history.runs, 1)}
    loads = grouped(history.series, lambda series: (series.engine, series.point))
    for count, ((engine, point), own) in enumerate(loads.items(), 1):
        panels = [_panel(each, history, places) for each in grouped(own, _key).values()]
        for at in range(0, len(panels), MOST_PANELS):
            name = f"history {count} {at // MOST_PANELS + 1} {engine} {point}"
            yield Chart(name, f"{engine} · {point}", panels[at : at + MOST_PANELS])


def _panel(all_series: list[Series], history: History, places: dict[str, int]) -> Trend:
    lines, levels, marks = [], [], []
    own = [change for change in history.changes if _key(change) == _key(all_series[0])]
    for count, series in enumerate(all_series, 1):
        x = [places[run] for run in series.runs]
        name = f"conditions {count}" if len(all_series) > 1 else "each run"
        lines.append(Line(name, x, series.values))
        marks += [Mark(x[0], "break")] if count > 1 else []
        changes = [change for change in own if change.run in series.runs]
        marks += [Mark(places[c.run], next(iter(c.tags.values()), c.run), c.worse) for c in changes]
        suspects = (each for each in history.suspects if _key(each) == _key(series))
        marks += [
            Mark(places[c.run], "suspected", c.worse) for c in suspects if c.run in series.runs
        ]
        edges = [0, *(series.runs.index(change.run) for change in changes), len(x)]
        for start, end in pairwise(edges):
            level = geometric_mean(series.values[start:end])
            levels.append(Line("mean", [x[start], x[end - 1]], [level, level], estimate=True))
    return Trend("run, in order", all_series[0].metric, lines + levels, marks)
