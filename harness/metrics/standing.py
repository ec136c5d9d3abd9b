"""Decides whether one side leads another, ties with it, or the repeats leave that undecided."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from statistics import fmean
from typing import NamedTuple

from harness.metrics import catalog, statistics
from harness.results.findings import Verdict
from harness.results.metrics import CONFIDENCE, Estimate
from harness.results.run import Addition, Cell

Figure = Callable[[Cell], float | None]

MARGIN = 0.05
# A run that may add repeats looks at a ratio twice. The two looks share the chance of an error.
FIRST_LOOK_SHARE = 0.8


class Standing(StrEnum):
    LEAD = "lead"
    BEHIND = "behind"
    TIE = "tie"
    UNDECIDED = "undecided"


class Contest(NamedTuple):
    ratio: Estimate | None  # None if a side has no figure, or the second side has only zeros.
    standing: Standing


def standing_of(ratio: Estimate | None) -> Standing:
    """Judge a ratio. A tie needs its interval inside the margin, and a lead needs it outside."""
    if ratio is None or ratio.low is None or ratio.high is None:
        return Standing.UNDECIDED
    least, most = 1 / (1 + MARGIN), 1 + MARGIN
    if ratio.low > most:
        return Standing.LEAD
    if ratio.high < least:
        return Standing.BEHIND
    return Standing.TIE if least <= ratio.low and ratio.high <= most else Standing.UNDECIDED


def overall(standings: Iterable[Standing]) -> Standing:
    """Judge the front runner by its standing against every rival. A lead must be over them all."""
    close = set(standings) - {Standing.LEAD}
    if not close:
        return Standing.LEAD
    return Standing.TIE if close == {Standing.TIE} else Standing.UNDECIDED


def merit(cells: Sequence[Cell]) -> Figure:
    """Return the figure that a report ranks these cells by, turned so that more is better."""
    goodput = catalog.find_metric(catalog.GOODPUT).read
    if any(map(goodput, cells)):
        return goodput
    if all(cell.concurrency and cell.rate is None for cell in cells):
        return lambda cell: cell.headline_rate
    streamed = any(cell.ttft_ms.p50 for cell in cells)
    wait = catalog.find_metric("ttft.p50" if streamed else "e2e.p50").read
    return lambda cell: 1 / wait_ms if (wait_ms := wait(cell)) else None


def counted_repeats(cells: Iterable[Cell]) -> dict[int, Cell]:
    """Return the cells that count for one engine at one load, by the repeat that each stands for.

    Invalid cells do not count. If one cell stalled and its retake did not, the retake takes its
    place. A stall that recurs is how the server behaves, so then every cell counts.
    """
    usable = {cell.repeat: cell for cell in cells if cell.verdict is not Verdict.INVALID}
    stalled = [cell for cell in usable.values() if cell.stalled]
    retake = next((cell for cell in usable.values() if cell.added_for is Addition.STALL), None)
    if retake and len(stalled) == 1 and not retake.stalled:
        usable[stalled[0].repeat] = usable.pop(retake.repeat)
    return usable


def contest(
    a: Sequence[Cell], b: Sequence[Cell], figure: Figure, *, paired: bool, looks_twice: bool
) -> Contest:
    """Estimate a ÷ b from each side's repeats at one load, and judge it.

    `paired` says that the sides took turns within each repeat, and `looks_twice` that the run was
    allowed to add repeats where its first ones decided nothing.
    """
    above, below = (
        {n: value for n, cell in counted_repeats(s).items() if (value := figure(cell)) is not None}
        for s in (a, b)
    )
    if not above or not below:
        return Contest(None, Standing.UNDECIDED)
    alpha = 1 - CONFIDENCE
    if any(cell.added_for is Addition.UNDECIDED for cell in (*a, *b)):
        alpha *= 1 - FIRST_LOOK_SHARE
    elif looks_twice:
        alpha *= FIRST_LOOK_SHARE
    ours, theirs = list(above.values()), list(below.values())
    if not all([*ours, *theirs]):
        return _with_zeros(ours, theirs, alpha)
    pairs = sorted(above.keys() & below.keys())
    if paired := paired and len(pairs) > 1:
        ours, theirs = [above[n] for n in pairs], [below[n] for n in pairs]
    ratio = statistics.ratio(ours, theirs, paired=paired, alpha=alpha)
    return Contest(ratio, standing_of(ratio))


def _with_zeros(ours: Sequence[float], theirs: Sequence[float], alpha: float) -> Contest:
    """Judge by the two means' own intervals, since a goodput of 0 has no logarithm."""
    a, b = statistics.mean(ours, alpha), statistics.mean(theirs, alpha)
    ratio = Estimate(fmean(ours) / fmean(theirs)) if any(theirs) else None
    for ahead, behind, standing in ((a, b, Standing.LEAD), (b, a, Standing.BEHIND)):
        if ahead.low and behind.high is not None and ahead.low > (1 + MARGIN) * behind.high:
            return Contest(ratio, standing)
    return Contest(ratio, Standing.UNDECIDED)
