"""Writes the opening sentence: which engine is fastest, where, by how much and how surely."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from harness.metrics.standing import MARGIN, Figure, Standing, merit, overall
from harness.results.findings import Verdict
from harness.verdict.diagnosis import SETTING_LIMITS
from reports.document import Block, Note, Notes, Paragraph, Tone
from reports.grouping import collected, grouped
from reports.numbers import listed, number
from reports.views.bench import bottlenecks, columns, findings
from reports.views.bench.grid import Grid, Level, Point, name_levels, token_rate
from reports.views.bench.tables import unless_clear

Rankings = dict[Level, list[Point]]  # The points at each load, lightest load and fastest first.

MOST_NAMED = 3
MOST_RIVALS = 5
MOST_SENTENCES = 6  # A summary with more workloads joins those whose answer is the same.
SUSPECT = "No winner is named, because the figures are suspect (!): "
TIE = f"a tie within {MARGIN:.0%}"
HELD_BACK = ", but a rival was held back"


class Outcome(NamedTuple):
    """What is said of one load, in the words that go before and after its name."""

    claim: str
    proviso: str = ""
    has_leader: bool = False

    def at(self, levels: Sequence[Level]) -> str:
        return f"{self.claim} at {name_levels(levels)}{self.proviso}"


def blocks(grid: Grid, unranked: Collection[str] = ()) -> list[Block]:
    """Write a sentence per workload. `unranked` engines gave different answers and cannot win."""
    ranked = {name: _ranked(grid, name, unranked) for name in grid.workloads}
    sentences = {
        name: _sentence(grid, points) + _provisos(grid, [points]) for name, points in ranked.items()
    }
    if len(sentences) == 1:
        return [Paragraph(sentences[grid.workloads[0]], Tone.STRONG)]
    notes = [Note(f"{name} — {sentence}") for name, sentence in sentences.items()]
    return [Notes(notes)]


def in_brief(grid: Grid, unranked: Collection[str] = ()) -> list[Block]:
    """Write every workload's answer. With several, each speaks only of its heaviest load."""
    if len(grid.workloads) == 1:
        return blocks(grid, unranked)
    quoted = {name: _quoted(_ranked(grid, name, unranked)) for name in grid.workloads}
    if len(quoted) <= MOST_SENTENCES:
        said = [f"{name} — {_sentence(grid, points)}" for name, points in quoted.items()]
    else:
        alike = grouped(quoted, lambda name: _in_a_word(grid, quoted[name]))
        said = [f"{listed(names, MOST_SENTENCES)} — {text}" for text, names in alike.items()]
    provisos = _provisos(grid, list(quoted.values())).strip()
    return [Notes([Note(text) for text in [*said, provisos] if text])]


def _quoted(points: list[Point]) -> list[Point]:
    """Keep the heaviest load that several engines ran, if they are ranked by throughput."""
    rankings = {} if columns.ranking(points) is columns.GOODPUT else _rankings(points)
    return next(reversed(rankings.values()), points)


def _in_a_word(grid: Grid, points: Sequence[Point]) -> str:
    """Give a workload's answer without its figures, if it is a ranking by throughput."""
    if columns.ranking(points) is columns.GOODPUT or not _rankings(points):
        return _sentence(grid, points)
    return f"{_outcome(grid, points, points[0].engine).at([points[0].level])}."


def repeats_to_decide(grid: Grid, unranked: Collection[str] = ()) -> int | None:
    """Return the repeats that would decide every workload's answer, or None if all are decided."""
    return _repeats_wanted(grid, [_ranked(grid, name, unranked) for name in grid.workloads])


def standing_at(grid: Grid, point: Point, unranked: Collection[str]) -> str | None:
    """Say how a point stands among the engines at its load, or None if it is not compared."""
    points = _ranked(grid, point.workload, unranked)
    ranked, figure = _by_merit([each for each in points if each.level == point.level])
    if len(ranked) < 2 or point not in ranked or _are_suspect([point, *ranked[:2]]):
        return None
    if point is ranked[0]:
        return _standing(grid, ranked, figure).value
    found = grid.contest(point, ranked[0], figure).standing
    return (Standing.UNDECIDED if found is Standing.LEAD else found).value


def leader(grid: Grid) -> Point | None:
    """Return the first workload's best point, whether or not its lead is clear."""
    points = _ranked(grid, grid.workloads[0], ())
    figure = columns.ranking(points).figure
    return max(points, key=lambda point: point.mean(figure) or 0, default=None)


def _ranked(grid: Grid, workload: str, unranked: Collection[str]) -> list[Point]:
    usable = (point for point in grid.on(workload) if point.usable and point.mean(token_rate))
    return [point for point in usable if point.engine not in unranked]


def _rate(point: Point) -> float:
    return point.mean(token_rate) or 0.0


def _goodput(point: Point) -> float:
    return point.mean(columns.GOODPUT.figure) or 0.0


def _speed(point: Point) -> str:
    return f"{number(_rate(point))} {columns.headline([point]).heading}"


def _at(level: Level) -> str:
    return "in the replay" if level.unit == "replay" else f"at {level}"


def _sentence(grid: Grid, points: Sequence[Point]) -> str:
    if not points:
        return "There is no valid throughput to report. See the findings."
    if columns.ranking(points) is columns.GOODPUT:
        return _by_goodput(grid, points)
    missed = any(point.samples(columns.GOODPUT.figure) for point in points)
    return ("No request met the SLO. " if missed else "") + _by_speed(grid, points)


def _by_speed(grid: Grid, points: Sequence[Point]) -> str:
    closed = [point for point in points if point.level.unit == "stream"]
    if rankings := _rankings(closed):
        return _comparison(grid, rankings)
    return _alone(closed) if closed else _open_loop(grid, points)


def _rankings(points: Sequence[Point]) -> Rankings:
    """Rank the engines at each concurrency that more than one of them ran."""
    closed = [point for point in points if point.level.unit == "stream"]
    by_level = grouped(sorted(closed, key=_rate, reverse=True), lambda point: point.level)
    levels = sorted(by_level, key=lambda level: level.value)
    return {level: by_level[level] for level in levels if len(by_level[level]) > 1}


def _are_suspect(points: Sequence[Point]) -> bool:
    return any(point.verdict == Verdict.SUSPECT for point in points)


def _qualifier(points: Sequence[Point]) -> str:
    return "Based on suspect figures (!), " if _are_suspect(points) else ""


def _alone(points: Sequence[Point]) -> str:
    best = max(points, key=_rate)
    lightest = next(point for point in points if point.engine == best.engine)
    opening = _qualifier([best, lightest])
    peak = f"{_speed(best)} {_at(best.level)}"
    if lightest is best:
        return f"{opening}{best.engine} gives {peak}."
    gain = number(_rate(best) / _rate(lightest))
    return f"{opening}{best.engine} peaks at {peak}, {gain}× its speed {_at(lightest.level)}."


def _open_loop(grid: Grid, points: Sequence[Point]) -> str:
    """Compare latency, since at a fixed request rate all engines have the same throughput."""
    level = points[-1].level
    rivals = [point for point in points if point.level == level]
    streamed = any(point.samples(columns.TTFT_P50.figure) for point in rivals)
    name, column = ("TTFT", columns.TTFT_P50) if streamed else ("latency", columns.E2E_P50)
    waits = {
        point.engine: wait for point in rivals if (wait := point.mean(column.figure)) is not None
    }
    if not waits:
        return _alone(rivals)
    best, *others = sorted((p for p in rivals if p.engine in waits), key=lambda p: waits[p.engine])
    others = _rivals_to_name(grid, best, others)
    against = [
        f"{number(waits[other.engine])} ms for {other.engine}"
        + unless_clear(grid.contest(other, best, column.figure).standing)
        for other in others
    ]
    opening = _qualifier([best, *others])
    text = f"{opening}{best.engine} gives {_speed(best)} {_at(level)}, with a median {name} of "
    text += f"{number(waits[best.engine])} ms"
    return f"{text}, against {listed(against)}." if others else f"{text}."


def _at_their_best(points: Sequence[Point]) -> list[Point]:
    """Return each engine's point with the most goodput, best first."""
    known = (point for point in points if point.samples(columns.GOODPUT.figure))
    sweeps = grouped(known, lambda point: point.engine).values()
    return sorted((max(sweep, key=_goodput) for sweep in sweeps), key=_goodput, reverse=True)


def _by_goodput(grid: Grid, points: Sequence[Point]) -> str:
    figure = columns.GOODPUT.figure
    best, *others = ranked = _at_their_best(points)
    named = _rivals_to_name(grid, best, others)
    margins = [
        _margin(grid, best, other, figure)
        + ("" if other.level == best.level else f" {_at(other.level)}")
        for other in named
        if _goodput(other)
    ]
    result = f"{number(_goodput(best))} req/s within the SLO {_at(best.level)}"
    result += f", {listed(margins)}." if margins else "."
    if never := [other.engine for other in others if not _goodput(other)]:
        result += f" No request to {listed(never, MOST_NAMED)} met the SLO."
    if unknown := {point.engine for point in points} - {point.engine for point in ranked}:
        result += f" The goodput of {listed(sorted(unknown), MOST_NAMED)} could not be measured."
    if _are_suspect([best, *named]):
        return f"{SUSPECT}{best.engine} has a goodput of {result}"
    if not others:
        return f"{best.engine} has a goodput of {result}"
    match _standing(grid, ranked, figure):
        case Standing.TIE:
            return f"The most goodput is {TIE}: {best.engine} serves {result}"
        case Standing.UNDECIDED:
            return f"The most goodput is undecided: {best.engine} serves {result}"
    if any(map(bottlenecks.setting_at, others)):
        return f"{best.engine} is ahead{HELD_BACK}: it serves {result}"
    return f"{best.engine} has the most goodput: {result}"


def _rivals_to_name(grid: Grid, best: Point, others: Sequence[Point]) -> list[Point]:
    """Pick the runner-up and the best of each other kind, or the slowest if all are one kind."""
    kinds = grouped(others, lambda point: grid.kinds.get(point.engine, point.engine))
    kinds.pop(grid.kinds.get(best.engine, best.engine), None)
    slowest = others[-1:] if len(grid.workloads) == 1 else []  # Several sentences must be short.
    best_of_each = [group[0] for group in kinds.values()] if grid.kinds and kinds else slowest
    named = [other for other in others if other is others[0] or other in best_of_each]
    return named[:MOST_RIVALS]


def _standing(grid: Grid, ranked: Sequence[Point], figure: Figure = token_rate) -> Standing:
    best, *others = ranked
    return overall(grid.contest(best, other, figure).standing for other in others)


def _by_merit(points: Sequence[Point]) -> tuple[list[Point], Figure]:
    figure = merit([cell for point in points for cell in point.usable])
    known = (point for point in points if point.samples(figure))
    return sorted(known, key=lambda point: point.mean(figure) or 0, reverse=True), figure


def _compared(points: Sequence[Point]) -> list[tuple[list[Point], Figure]]:
    """List the rankings that a workload's sentence speaks of. It quotes the last."""
    if not points:
        return []
    if columns.ranking(points) is columns.GOODPUT:
        return [(_at_their_best(points), columns.GOODPUT.figure)]
    if any(point.level.unit == "stream" for point in points):
        return [(ranked, token_rate) for ranked in _rankings(points).values()]
    return [_by_merit([point for point in points if point.level == points[-1].level])]


def _repeats_wanted(grid: Grid, workloads: Sequence[Sequence[Point]]) -> int | None:
    wanted = [
        findings.repeats_to_decide(found.ratio, min(len(ranked[0].usable), len(other.usable)))
        for points in workloads
        for ranked, figure in _compared(points)[-1:]
        if not _are_suspect(ranked[:2])  # More of the same figures would settle nothing.
        for other in ranked[1:]
        if (found := grid.contest(ranked[0], other, figure)).standing is Standing.UNDECIDED
    ]
    return max(wanted, default=None)


def _provisos(grid: Grid, workloads: Sequence[Sequence[Point]]) -> str:
    """Name each rival that a setting held back, with its flag, and say what would decide a lead."""
    rivals = [p for points in workloads for ranked, _ in _compared(points) for p in ranked[1:]]
    limits = collected(
        ((limit.bound, limit.advice), point)
        for point in rivals
        if (limit := bottlenecks.setting_at(point))
    )
    text = ""
    for (bound, advice), points in limits.items():
        engines = list(dict.fromkeys(point.engine for point in points))
        levels = sorted({point.level for point in points}, key=lambda at: (at.unit, at.value))
        where = _at(levels[0]) if len(levels) == 1 else f"at {name_levels(levels)}"
        who = f"{listed(engines, MOST_NAMED)} {'were' if engines[1:] else 'was'}"
        text += f" {who} bound by {SETTING_LIMITS[bound]} {where}. {advice}".rstrip()
    if repeats := _repeats_wanted(grid, workloads):
        once = all(len(point.usable) < 2 for point in rivals)
        why = "One repeat decides nothing" if once else "The repeats vary too much to decide"
        text += f" {why}. {findings.repeats_advice(repeats)}"
    return text


def _margin(grid: Grid, best: Point, other: Point, figure: Figure = token_rate) -> str:
    ratio, standing = grid.contest(best, other, figure)
    if ratio is None or standing is Standing.TIE:
        return f"about the same as {other.engine}"
    return f"{number(ratio.value)}× {other.engine}{unless_clear(standing)}"


def _comparison(grid: Grid, rankings: Rankings) -> str:
    level, heaviest = list(rankings.items())[-1]
    best, *others = heaviest
    named = _rivals_to_name(grid, best, others)
    result = f"{_speed(best)} {_at(level)}, {listed([_margin(grid, best, o) for o in named])}."
    if _are_suspect([best, *named]):
        return f"{SUSPECT}{best.engine} gives {result}"
    outcomes = grouped(rankings, lambda level: _outcome(grid, rankings[level], best.engine))
    if len(outcomes) == 1:
        (only,), everywhere = outcomes, " at every load" if len(rankings) > 1 else ""
        if only.has_leader:
            claim = only.claim if only.proviso else f"{best.engine} is fastest"
            return f"{claim}{everywhere}{only.proviso}: {result}"
        opening = only.claim.removeprefix("it is ").capitalize()
        return f"{opening}{everywhere}: {best.engine} gives {result}"
    leaders_first = sorted(outcomes, key=lambda outcome: not outcome.has_leader)
    text = "; ".join(outcome.at(outcomes[outcome]) for outcome in leaders_first)
    if not text.startswith(grid.engines):
        text = text[0].upper() + text[1:]
    return f"{text}. {best.engine} gives {result}"


def _outcome(grid: Grid, ranked: Sequence[Point], winner: str) -> Outcome:
    """Say who leads at a load, or why nobody does. Name the front runners if `winner` is none."""
    first, *others = ranked
    if _are_suspect(ranked[:2]):
        return Outcome("the figures are suspect (!)")
    standing = _standing(grid, ranked)
    if standing is Standing.LEAD:
        if any(map(bottlenecks.setting_at, others)):
            return Outcome(f"{first.engine} is ahead", HELD_BACK, has_leader=True)
        return Outcome(f"{first.engine} leads", has_leader=True)
    close = [p.engine for p in others if grid.contest(first, p).standing is not Standing.LEAD]
    close = sorted([first.engine, *close])
    names = listed(close, MOST_NAMED)
    if standing is Standing.TIE:
        return Outcome(f"it is {TIE}" if winner in close else f"{names} tie")
    return Outcome("it is undecided" + ("" if winner in close else f" between {names}"))
