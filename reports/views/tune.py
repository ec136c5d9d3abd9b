"""The view of `tune`: the best command, its gain, the effect of each flag, and the trials."""

import shlex
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from harness.budget import in_words
from harness.metrics import statistics
from harness.results.metrics import Estimate
from harness.results.run import Cell, Results
from harness.results.tuning import Contribution, Ending, SloOutcome, Stage, Trial, Tuning
from harness.tune.objective import CAPACITY, Objective
from harness.tune.space import named
from reports.charts.chart import Chart, Line, Lines
from reports.document import (
    Block,
    Code,
    Details,
    Entry,
    Note,
    Paragraph,
    Summary,
    Table,
    Text,
    Tone,
    section,
)
from reports.grouping import grouped
from reports.numbers import MISSING, clock, counted, listed, number, with_interval
from reports.views.bench import bottlenecks, columns, findings, measurements, throughput
from reports.views.bench.grid import Grid
from reports.views.bench.setup import shell_line

MOST_LEADERS = 5
BEST, OTHER, BASE, RIVAL, LOST = NAMES = (
    "best so far",
    "other settings",
    "defaults",
    "best other setting",
    "dropped or failed",
)
TONES = {Ending.DROPPED: Tone.MUTED, Ending.FAILED: Tone.WARN}


def unit(tuning: Tuning) -> str:
    if tuning.objective == CAPACITY:
        return "req/s within the SLO"
    return columns.metric(tuning.objective).heading_with_unit


def evidence(tuning: Tuning, label: str | None) -> list[Trial]:
    """Return a setting's confirmation trials, or all its trials if none were paired."""
    measured = [each for each in tuning.trials if each.engine == label and each.value is not None]
    return [each for each in measured if each.stage is Stage.CONFIRMATION or not tuning.pairs]


def chosen(tuning: Tuning) -> list[Trial]:
    label = next((each.engine for each in tuning.trials if each.setting == tuning.setting), None)
    return evidence(tuning, label)


def cells_of(results: Results, trials: Sequence[Trial]) -> list[Cell]:
    keys = {(trial.engine, trial.repeat) for trial in trials}
    return [
        cell
        for cell in results.cells
        if (cell.engine, cell.repeat) in keys and cell.workload == results.workloads[0].name
    ]


def finalists(results: Results) -> Results:
    """Keep only each engine's baseline and best other setting. The rest would swamp the tables."""
    trials = [
        trial
        for tuning in results.tuning
        for label in (tuning.baseline, tuning.challenger)
        for trial in evidence(tuning, label)
    ]
    probes = results.tuning[0].objective == CAPACITY  # Its trials run at different loads.
    labels = {trial.engine for trial in trials}
    labels |= {tuning.engine for tuning in results.tuning if tuning.baseline != tuning.engine}
    environment = results.environment
    engines = tuple(each for each in environment.engines if each.label in labels)
    return replace(
        results,
        environment=replace(environment, engines=engines, alternated=len(results.tuning) == 1),
        cells=() if probes else tuple(cells_of(results, trials)),
        agreement=tuple(each for each in results.agreement if each.engine in labels),
        verification=tuple(each for each in results.verification if each.engine in labels),
    )


def blocks(results: Results, final: Results, grid: Grid) -> list[Block]:
    """Build the whole report. `final` and `grid` hold only what `finalists` keeps."""
    figures = [*throughput.tables_by_kind(grid), *measurements.latency(grid)]
    return [
        *_answer(results),
        *findings.handicaps(final),
        *findings.caveat(final),
        *section("The effect of each flag", contributions(results.tuning)),
        *section("Trials", _trial_blocks(results)),
        *section("The defaults and the best other setting", figures),
        *section("Other metrics", measurements.other_metrics(grid)),
        *section("What limits the speed", bottlenecks.blocks(grid)),
        *section("Findings", findings.trust(final, grid)),
    ]


def _answer(results: Results) -> list[Block]:
    blocks: list[Block] = []
    for tuning in results.tuning:
        blocks += _verdict(tuning)
        blocks += [Paragraph(text, Tone.WARN) for text in _caveats(results, tuning)]
    plan = "The run folder's tuned.toml is a plan that compares these settings with the defaults."
    return [*blocks, *_at_their_best(results.tuning), Paragraph(plan, Tone.MUTED)]


def summary(results: Results, grid: Grid) -> Summary:
    tunings = results.tuning
    searched = [each for each in tunings if each.trials]
    return Summary(
        answer=[block for tuning in tunings for block in _verdict(tuning)],
        tables=_at_their_best(tunings)
        or contributions(tunings)
        or list(map(leaders, searched[:1])),
        alarms=[Note(trial_counts(each), tone=Tone.MUTED) for each in searched],
        limits=bottlenecks.in_brief(grid),
        findings=[
            Note(f"{tuning.engine}: {text}" if len(tunings) > 1 else text, tone=Tone.WARN)
            for tuning in tunings
            for text in _caveats(results, tuning)
        ],
        rest=["the trials", "the other tables"],
    )


def _verdict(tuning: Tuning) -> list[Block]:
    if tuning.baseline is None:
        return [Paragraph(_nothing_ran(tuning), Tone.BAD)]
    slo = [_slo_outcome(tuning.slo)] if tuning.slo else []
    return [Code(shell_line(tuning.command)), Paragraph(_gain(tuning), Tone.STRONG), *slo]


def _slo_outcome(outcome: SloOutcome) -> Paragraph:
    at = f"at {number(outcome.rate)} req/s" if outcome.rate else "at this load"
    seen = f"{counted(outcome.requests, 'request')} in {in_words(outcome.duration_s or 0)}"
    if outcome.met:
        return Paragraph(f"This command meets the SLO {at}: confirmed on {seen}.", Tone.STRONG)
    if outcome.met is False:
        return Paragraph(f"This command misses the SLO {at}: {outcome.reason}.", Tone.WARN)
    text = f"It is unconfirmed that this command meets the SLO {at}. {outcome.reason}"
    if outcome.confirming_s:
        text += f" Confirming takes a trial of at least {in_words(outcome.confirming_s)}."
    return Paragraph(text, Tone.WARN)


def _nothing_ran(tuning: Tuning) -> str:
    if not tuning.trials:
        return f"No trial of {tuning.engine} has finished."
    tried = counted(len({trial.setting for trial in tuning.trials}), "setting")
    return (
        f"{tuning.engine} failed with each of {tried}. With its defaults: {tuning.trials[0].reason}"
    )


def _mean(trials: Sequence[Trial]) -> Estimate:
    return statistics.mean([trial.value or 0.0 for trial in trials])


def _ratio(gain: Estimate) -> str:
    interval = f" (95% interval {gain.low:.2f} to {gain.high:.2f})" if gain.low else ""
    return f"{gain.value:.2f}×{interval}"


def _gain(tuning: Tuning) -> str:
    base = _mean(evidence(tuning, tuning.baseline)).value
    theirs = "the defaults" if tuning.baseline == tuning.engine else "the first setting that ran"
    level = f"{theirs} are" if theirs == "the defaults" else f"{theirs} is"
    as_good = f"{tuning.engine}: {level} as good as anything tried"
    as_good += "" if tuning.finished else " so far (unconfirmed)"
    as_good += f", with {number(base)} {unit(tuning)}."
    if tuning.gain is None:
        return as_good
    rival = evidence(tuning, tuning.challenger)
    flags, ours = named(rival[0].setting), _mean(rival).value
    gain = f"{_ratio(tuning.gain)} {theirs}" if base else f"more than {theirs}"
    figures = f"{gain}: {number(ours)} {unit(tuning)} against {number(base)}"
    pairs = counted(tuning.pairs, "new pair") + " of trials"
    if tuning.confirmed:
        return f"{tuning.engine} with {flags} gives {figures}. Confirmed in {pairs}."
    if rival[0].setting == tuning.setting:
        why = "Too few pairs could be measured" if tuning.finished else "The search was stopped"
        return (
            f"Unconfirmed: the best so far is {tuning.engine} with {flags}, at {figures}. "
            f"{why}, and the best of many trials usually overstates the gain."
        )
    if tuning.pairs:
        return f"{as_good} In {pairs}, the best other setting ({flags}) gave {figures}."
    return as_good


def _caveats(results: Results, tuning: Tuning) -> list[str]:
    if tuning.baseline is None:
        return []
    texts, trials = [], chosen(tuning)
    if tuning.baseline != tuning.engine:
        base = named(evidence(tuning, tuning.baseline)[0].setting)
        reason = tuning.trials[0].reason
        texts.append(f"The defaults could not be measured, so the baseline is {base}. {reason}")
    if tuning.pairs and not tuning.restarted:
        texts.append(
            "The budget was too small to restart the engine for each pair, so the interval does "
            "not include the variation between starts."
        )
    if tuning.slo is None and results.workloads[0].slo:
        texts.append("No confirming trial has checked that these settings meet the SLO.")
    records = {record.label: record for record in results.environment.engines}
    ours, theirs = (records.get(label or "") for label in (trials[0].engine, tuning.baseline))
    if ours and theirs and ours.precision != theirs.precision:
        alike = {label for label, each in records.items() if each.precision == ours.precision}
        kls = [each.kl.value for each in results.fidelity if each.engine in alike and each.kl]
        cost = f"Its KL is {kls[0]:.2g} nats per token" if kls else "--max-kl limits the loss"
        texts.append(f"These settings use a different precision from the defaults. {cost}.")
    return texts


def _at_their_best(tunings: Sequence[Tuning]) -> list[Table]:
    ran = [(tuning, chosen(tuning)) for tuning in tunings if tuning.baseline]
    if len(ran) < 2:
        return []
    higher = Objective(tunings[0].objective).higher_is_better
    ran.sort(key=lambda side: _mean(side[1]).value, reverse=higher)
    values = [[trial.value for trial in trials if trial.value] for _, trials in ran]
    rows: list[list[Entry]] = []
    for (tuning, trials), ours in zip(ran, values, strict=True):
        level, comparable = _mean(trials), ours and values[0] and ours is not values[0]
        share = _ratio(statistics.ratio(ours, values[0], paired=False)) if comparable else MISSING
        rows.append([tuning.engine, with_interval(level), share])
    headings = ["tuned engine", unit(tunings[0]), f"÷ {ran[0][0].engine}"]
    caption = "They were tuned one after another, so a change in the machine can affect the ratio."
    return [Table(headings, rows, caption=caption)]


def contributions(tunings: Sequence[Tuning]) -> list[Table]:
    rows = [
        [tuning.engine, shlex.join(each.flag), *_effect(each)]
        for tuning in tunings
        for each in tuning.contributions
    ]
    caption = "From trials that left the flags out one by one. These figures have no interval."
    headings = ["engine", "flag", "with ÷ without", "kept in the command"]
    return [Table(headings, rows, keys=2, prose=[3], caption=caption)] if rows else []


def _effect(contribution: Contribution) -> list[Entry]:
    gain = MISSING if contribution.gain is None else f"{contribution.gain:.2f}×"
    if not contribution.kept:
        return [gain, Text("no: it contributes nothing", Tone.MUTED)]
    if contribution.needed:
        return [gain, "yes: without it the engine fails, or never meets the SLO"]
    return [gain, "yes" if contribution.gain else "yes: there was no time to try without it"]


def _trial_blocks(results: Results) -> list[Block]:
    found: list[Block] = []
    for tuning in (each for each in results.tuning if each.trials):
        found += [
            Paragraph(trial_counts(tuning)),
            leaders(tuning),
            *([_chart(results, tuning)] if tuning.baseline else []),
            Details(f"Every trial of {tuning.engine}", [_table(tuning, tuning.trials)]),
        ]
    return found


def leaders(tuning: Tuning) -> Table:
    searched = [trial for trial in tuning.trials if trial.stage is Stage.SEARCH]
    best = sorted(searched, key=lambda trial: (trial.value is None, -trial.score))
    return _table(tuning, best[:MOST_LEADERS], "The best settings, measured once each.")


def trial_counts(tuning: Tuning) -> str:
    trials = tuning.trials
    endings = Counter(trial.ending for trial in trials)
    counts = listed([f"{endings[ending]} {ending}" for ending in Ending if endings[ending]])
    return (
        f"{tuning.engine}: {counted(len(trials), 'trial')} in {clock(trials[-1].ended_s)}, "
        f"{counts}. The search space has {counted(tuning.settings, 'setting')}."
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
    headings = ["label", "ended", "stage", "flags", unit(tuning), ""]
    width = len(headings) - (not any(trial.reason for trial in trials))
    return Table(headings[:width], [row[:width] for row in rows], prose=[2, 3, 5], caption=caption)


def _chart(results: Results, tuning: Tuning) -> Chart:
    roles = {tuning.baseline: BASE, tuning.challenger: RIVAL}
    groups = grouped(
        tuning.trials, lambda t: LOST if t.value is None else roles.get(t.engine, OTHER)
    )
    groups = {name: groups[name] for name in NAMES if name in groups}
    minutes = tuning.trials[-1].ended_s > 600
    per_s = 1 / 60 if minutes else 1
    over_time = [_best_so_far(tuning, per_s)] + [
        _dots(name, [(trial.ended_s * per_s, trial.value or 0) for trial in trials])
        for name, trials in groups.items()
    ]
    latency = columns.metric("e2e.p99")
    against = [
        _dots(name, [(latency.figure(c), c.headline_rate) for c in cells_of(results, trials)])
        for name, trials in groups.items()
        if name != LOST
    ]
    rate = columns.INPUT if any(cell.inputs_per_s for cell in results.cells) else columns.OUTPUT

    panels = [
        Lines("minutes" if minutes else "seconds", unit(tuning), over_time),
        Lines(latency.heading_with_unit, rate.heading, against),
    ]
    caption = "Each mark is a trial. Dropped and failed trials are drawn at zero."
    return Chart(
        f"trials {tuning.engine}", f"The trials of {tuning.engine}", panels, caption, NAMES
    )


def _dots(name: str, points: Sequence[tuple[float | None, float | None]]) -> Line:
    known = [(x, y) for x, y in points if x is not None]
    return Line(name, [x for x, _ in known], [y for _, y in known], joined=False)


def _best_so_far(tuning: Tuning, per_s: float) -> Line:
    """Plot the best value so far as a staircase."""
    x, y, best = list[float](), list[float | None](), None
    for trial in (each for each in tuning.trials if each.value is not None):
        before = best or trial
        best = max(before, trial, key=lambda each: each.score)
        x += [trial.ended_s * per_s] * 2
        y += [before.value, best.value]
    return Line(BEST, x, y, marked=False)
