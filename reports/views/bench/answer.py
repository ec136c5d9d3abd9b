"""Writes the opening sentence: which engine is fastest, where, by how much and how surely."""

from collections.abc import Collection, Sequence

from harness.results.findings import Verdict
from reports.document import Block, Note, Notes, Paragraph, Tone
from reports.grouping import grouped
from reports.numbers import listed, number
from reports.views.bench import columns, findings
from reports.views.bench.grid import Figure, Grid, Level, Point, is_tie, name_levels, token_rate

Rankings = dict[Level, list[Point]]  # The points at each load, lightest load and fastest first.

EQUAL_RATIO = 1.1  # A tie is called "about the same" only up to this ratio.
MOST_NAMED = 3
SUSPECT = "No winner is named, because the figures are suspect (!): "


def blocks(grid: Grid, unranked: Collection[str] = ()) -> list[Block]:
    """Write a sentence per workload. `unranked` engines gave different answers and cannot win."""
    sentences = {name: _sentence(grid, _ranked(grid, name, unranked)) for name in grid.workloads}
    if len(sentences) == 1:
        return [Paragraph(sentences[grid.workloads[0]], Tone.STRONG)]
    notes = [Note(f"{name} — {sentence}") for name, sentence in sentences.items()]
    return [Notes(notes)]


def in_brief(grid: Grid, unranked: Collection[str] = ()) -> list[Block]:
    """Write the first workload's sentence, and only name the leaders of the other workloads."""
    first, *others = grid.workloads
    text = _sentence(grid, _ranked(grid, first, unranked))
    if others:
        outcomes = grouped(others, lambda name: _outcome(grid, _ranked(grid, name, unranked)))
        outcomes.pop("", None)
        rest = [f"{said} on {listed(names, MOST_NAMED)}" for said, names in outcomes.items()]
        text = f"{first} — {text}"
        if rest:
            text += f" Other workloads: {'; '.join(rest)}."
    return [Paragraph(text, Tone.STRONG)]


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
        return _comparison(grid, rankings) + _undecided_note(grid, rankings)
    return _alone(closed) if closed else _open_loop(grid, points)


def _rankings(points: Sequence[Point]) -> Rankings:
    """Rank the engines at each concurrency that more than one of them ran."""
    closed = [point for point in points if point.level.unit == "stream"]
    by_level = grouped(sorted(closed, key=_rate, reverse=True), lambda point: point.level)
    levels = sorted(by_level, key=lambda level: level.value)
    return {level: by_level[level] for level in levels if len(by_level[level]) > 1}


def _outcome(grid: Grid, points: Sequence[Point]) -> str:
    """Say who leads at the heaviest load, or by goodput. Return "" if only one engine ran."""
    figure = columns.ranking(points).figure
    if columns.ranking(points) is columns.GOODPUT:
        ranked = _at_their_best(points)
    else:
        ranked = next(reversed(_rankings(points).values()), [])
    if len(ranked) < 2:
        return ""
    if _are_suspect(ranked[:2]):
        return "the figures are suspect"
    best, second, *_ = ranked
    return "it is a tie" if _ties(grid, best, second, figure) else f"{best.engine} leads"


def _are_suspect(points: Sequence[Point]) -> bool:
    return any(point.verdict == Verdict.SUSPECT for point in points)


def _qualifier(points: Sequence[Point]) -> str:
    """Return the words that open a comparison whose evidence is weak, or ""."""
    if _are_suspect(points):
        return "Based on suspect figures (!), "
    return "Based on one repeat, " if any(len(point.usable) < 2 for point in points) else ""


def _alone(points: Sequence[Point]) -> str:
    best = max(points, key=_rate)
    lightest = next(point for point in points if point.engine == best.engine)
    opening = _qualifier([best, lightest]) if _are_suspect([best, lightest]) else ""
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
        + (" (within noise)" if _ties(grid, other, best, column.figure) else "")
        for other in others
    ]
    opening = _qualifier([best, *others]) if others or _are_suspect([best]) else ""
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
    if _ties(grid, best, others[0], figure):
        return f"A tie for the most goodput: {best.engine} serves {result}"
    return f"{_qualifier(ranked[:2])}{best.engine} has the most goodput: {result}"


def _rivals_to_name(grid: Grid, best: Point, others: Sequence[Point]) -> list[Point]:
    """Pick the runner-up and the best of each other kind, or the slowest if all are one kind."""
    kinds = grouped(others, lambda point: grid.kinds.get(point.engine, point.engine))
    kinds.pop(grid.kinds.get(best.engine, best.engine), None)
    best_of_each = [group[0] for group in kinds.values()] if grid.kinds and kinds else others[-1:]
    return [other for other in others if other is others[0] or other in best_of_each]


def _ties(grid: Grid, a: Point, b: Point, figure: Figure = token_rate) -> bool:
    ours, theirs = a.samples(figure), b.samples(figure)
    if not all([*ours, *theirs]):  # A zero has no logarithm, and so the ratio has no interval.
        return min(ours) <= max(theirs)
    ratio = grid.ratio(a, b, figure)
    return ratio is None or is_tie(ratio)


def _undecided_note(grid: Grid, rankings: Rankings) -> str:
    """Ask for more repeats if a tie may come from noise and not from equal speed."""
    *_, (best, *others) = rankings.values()
    pairs = [(first, second) for first, second, *_ in rankings.values()]
    pairs += [(best, other) for other in _rivals_to_name(grid, best, others)]
    wide = [
        findings.repeats_for_ratio(ratio, min(len(a.usable), len(b.usable)))
        for a, b in pairs
        if (ratio := grid.ratio(a, b)) and is_tie(ratio)
        if ratio.high and ratio.high > 1 + findings.WIDE
    ]
    if not wide:
        return ""
    return (
        f" A tie here is undecided: the repeats vary too much. {findings.repeats_advice(max(wide))}"
    )


def _margin(grid: Grid, best: Point, other: Point, figure: Figure = token_rate) -> str:
    ratio, tie = grid.ratio(best, other, figure), _ties(grid, best, other, figure)
    if ratio is None or (tie and ratio.value <= EQUAL_RATIO):
        return f"about the same as {other.engine}"
    return f"{number(ratio.value)}× {other.engine}{' (within noise)' if tie else ''}"


def _comparison(grid: Grid, rankings: Rankings) -> str:
    level, (best, *others) = list(rankings.items())[-1]
    named = _rivals_to_name(grid, best, others)
    result = f"{_speed(best)} {_at(level)}, {listed([_margin(grid, best, o) for o in named])}"
    if _are_suspect([best, *named]):
        return f"{SUSPECT}{best.engine} gives {result}."
    leads: dict[str, list[Level]] = {}
    undecided: dict[str, list[Level]] = {}
    for level, ranked in rankings.items():
        if said := _no_lead(grid, ranked, best.engine):
            undecided.setdefault(said, []).append(level)
        else:
            leads.setdefault(ranked[0].engine, []).append(level)
    if not leads:
        return f"A tie for the lead: {best.engine} gives {result}."
    opening = _qualifier([p for won in leads.values() for at in won for p in rankings[at][:2]])
    if list(leads) == [best.engine] and not undecided:
        everywhere = " at every load" if len(rankings) > 1 else ""
        return f"{opening}{best.engine} is fastest{everywhere}: {result}."
    leaders = [f"{engine} leads at {name_levels(levels)}" for engine, levels in leads.items()]
    leaders += [f"{said} at {name_levels(levels)}" for said, levels in undecided.items()]
    return f"{opening}{'; '.join(leaders)}. {best.engine} gives {result}."


def _no_lead(grid: Grid, ranked: Sequence[Point], winner: str) -> str:
    """Say why no engine leads at a load, or "" if one does. Name a tie that excludes `winner`."""
    first, second, *_ = ranked
    if _are_suspect([first, second]):
        return "the figures are suspect (!)"
    if not _ties(grid, first, second):
        return ""
    tied = sorted(p.engine for p in ranked if p is first or _ties(grid, first, p))
    return "it is a tie" if winner in tied else f"{listed(tied)} tie"
