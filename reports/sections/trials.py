"""The trials of `tune`: over time, as throughput against latency, and one by one."""

from collections import Counter
from collections.abc import Sequence

from harness.engines.search_space import named
from harness.results.run import Results
from harness.results.tuning import Ending, Stage, Trial, Tuning
from reports.chart import Chart, Line, Lines
from reports.document import Block, Details, Entry, Paragraph, Table, Text, Tone
from reports.figures import clock, counted, listed, number
from reports.sections.tuning import cells_of, unit

MOST_LEADERS = 5
BEST, OTHER, BASE, RIVAL, LOST = NAMES = (
    "best so far",
    "other settings",
    "defaults",
    "challenger",
    "dropped or failed",
)
TONES = {Ending.DROPPED: Tone.MUTED, Ending.FAILED: Tone.WARN}


def blocks(results: Results) -> list[Block]:
    found: list[Block] = []
    for tuning in (each for each in results.tuning if each.trials):
        found += [
            Paragraph(tally(tuning)),
            leaders(tuning),
            *([_chart(results, tuning)] if tuning.baseline else []),
            Details(f"Every trial of {tuning.engine}", [_table(tuning, tuning.trials)]),
        ]
    return found


def leaders(tuning: Tuning) -> Table:
    searched = [trial for trial in tuning.trials if trial.stage is Stage.SEARCH]
    best = sorted(searched, key=lambda trial: (trial.value is None, -trial.score))
    return _table(tuning, best[:MOST_LEADERS], "The best of the search, by one trial each.")


def tally(tuning: Tuning) -> str:
    trials = tuning.trials
    endings = Counter(trial.ending for trial in trials)
    fates = listed([f"{endings[ending]} {ending}" for ending in Ending if endings[ending]])
    return (
        f"{tuning.engine}: {counted(len(trials), 'trial')} in {clock(trials[-1].ended_s)}, "
        f"{fates}. The space has {counted(tuning.settings, 'setting')}."
    )


def _table(tuning: Tuning, trials: Sequence[Trial], caption: str = "") -> Table:
    rows: list[list[Entry]] = [
        [
            trial.engine,
            clock(trial.ended_s),
            trial.stage,
            named(trial.setting),
            number(trial.value),
            Text(f"{trial.ending}. {trial.reason}", TONES[trial.ending]) if trial.reason else "",
        ]
        for trial in trials
    ]
    headings = ["label", "at", "stage", "flags", unit(tuning), ""]
    width = len(headings) - (not any(trial.reason for trial in trials))
    return Table(headings[:width], [row[:width] for row in rows], prose=[2, 3, 5], caption=caption)


def _chart(results: Results, tuning: Tuning) -> Chart:
    roles = {tuning.baseline: BASE, tuning.challenger: RIVAL}
    groups = {name: list[Trial]() for name in (OTHER, BASE, RIVAL, LOST)}
    for trial in tuning.trials:
        groups[LOST if trial.value is None else roles.get(trial.engine, OTHER)].append(trial)
    groups = {name: trials for name, trials in groups.items() if trials}
    minutes = tuning.trials[-1].ended_s > 600
    per_s = 1 / 60 if minutes else 1
    over_time = [_best_so_far(tuning, per_s)] + [
        _dots(name, [(trial.ended_s * per_s, trial.value or 0) for trial in trials])
        for name, trials in groups.items()
    ]
    against = [
        _dots(name, [(c.e2e_ms.p99, c.headline_rate) for c in cells_of(results, trials)])
        for name, trials in groups.items()
        if name != LOST
    ]
    rate = "input tok/s" if any(cell.inputs_per_s for cell in results.cells) else "output tok/s"
    panels = [
        Lines("minutes" if minutes else "seconds", unit(tuning), over_time),
        Lines("latency of a request, p99, ms", rate, against),
    ]
    caption = "Each mark is a trial. Those without a figure lie on the axis."
    return Chart(
        f"trials {tuning.engine}", f"The trials of {tuning.engine}", panels, caption, NAMES
    )


def _dots(name: str, points: Sequence[tuple[float | None, float | None]]) -> Line:
    known = [(x, y) for x, y in points if x is not None]
    return Line(name, [x for x, _ in known], [y for _, y in known], joined=False)


def _best_so_far(tuning: Tuning, per_s: float) -> Line:
    """As stairs."""
    x, y, best = list[float](), list[float | None](), None
    for trial in (each for each in tuning.trials if each.value is not None):
        before = best or trial
        best = max(before, trial, key=lambda each: each.score)
        x += [trial.ended_s * per_s] * 2
        y += [before.value, best.value]
    return Line(BEST, x, y, marked=False)
