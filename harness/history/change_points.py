"""Finds where a series of logarithms changed its level, and whether it drifts.

Binary segmentation proposes places. Each must then pass a t test between the levels on its two
sides, corrected for the number of places where it could have been. Lone outliers are set aside
first, and the newest run is tested by itself.
"""

import math
from functools import cache, partial
from itertools import combinations, pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from harness.metrics.statistics import LogRatio

Floats = NDArray[np.float64]

# The chances of any false alarm in a whole folder, if runs are independent.
SHIFT_ALPHA = 0.004
DRIFT_ALPHA = 0.0003
SUSPECT_ALPHA = 0.001
FALLS_SHARE = 0.75  # Of those chances. A slowdown matters more than a gain.
MIN_RUNS = 5
NOISE_RUNS = 12
SUSPECT_DEGREES = 8  # At most, since one run has heavier tails than a mean of many.
OUTLIER_NOISES = 8.0  # In standard deviations.
MIN_LEVEL_RUNS = 2  # A single outlier is not a change.
MIN_CHANGE = 0.02
PROPOSAL_GAIN = 3.0  # In log likelihood. It is low, since the t tests decide afterwards.
RAMP_GAIN = 8.0  # How much better than a shift a gradual change must fit, in variances.
RAMP_REACHES = (1, 2, 3, 5, 8, 13, 21, 34)
DRIFT_KNOTS = 13
MAX_AUTOCORRELATION = 0.9
USUAL_CORRELATION = 0.1
USUAL_RUNS = 30  # The usual correlation weighs as much as this many runs.
NOISE_FLOOR = 1e-6


class LevelShift(Struct, frozen=True):
    index: int  # The first run at the new level.
    size: LogRatio


class _Fit(Struct, frozen=True):
    size: LogRatio
    squares: float  # The sum of squared residuals.


class Movements(Struct, frozen=True):
    shifts: list[LevelShift]
    drift: LogRatio | None
    suspect: LevelShift | None  # A shift at the newest runs that is not confirmed yet.


def find_movements(logs: Floats, share: float) -> Movements:
    """Find how a series, in which lower is worse, moved. `share` is its part of the alphas."""
    if len(logs) < MIN_RUNS:
        return Movements([], None, None)
    kept = _without_outliers(logs)
    shifts = find_shifts(logs[kept], SHIFT_ALPHA * share)
    drift = find_drift(logs[kept], shifts, DRIFT_ALPHA * share)
    shifts = [LevelShift(int(kept[shift.index]), shift.size) for shift in shifts]
    explained = drift and kept[-1] == len(logs) - 1
    suspect = None if explained else _find_suspect(logs, kept, shifts, SUSPECT_ALPHA * share)
    return Movements(shifts, drift, suspect)


def _without_outliers(logs: Floats) -> NDArray[np.intp]:
    """Return the places of all runs but those far from both neighbours, or at an end from one."""
    far, gaps = OUTLIER_NOISES * _noise(logs), np.diff(logs)
    spike = (gaps[:-1] * gaps[1:] < 0) & (np.minimum(abs(gaps[:-1]), abs(gaps[1:])) > far)
    kept = np.flatnonzero(~np.r_[False, spike, False])
    for end, neighbour in ((0, 1), (-1, -2), (-1, -2)):
        if len(kept) > MIN_LEVEL_RUNS and abs(logs[kept[end]] - logs[kept[neighbour]]) > far:
            kept = np.delete(kept, end)
    return kept


def _find_suspect(
    logs: Floats, kept: NDArray[np.intp], shifts: list[LevelShift], alpha: float
) -> LevelShift | None:
    """Test the newest run against the level before it, alone and with the run before it."""
    level_start, found = shifts[-1].index if shifts else 0, []
    for first in (len(logs) - 1, len(logs) - 2):
        earlier = kept[kept < first]
        if not (earlier >= level_start).any() or len(earlier) - len(shifts) < MIN_RUNS - 2:
            continue
        places = np.searchsorted(earlier, [shift.index for shift in shifts]).tolist()
        values = np.r_[logs[earlier], logs[first:]]
        size = _shift_fit(values, len(earlier), places).size
        size = LogRatio(size.mean, size.error, min(size.degrees, SUSPECT_DEGREES))
        # Each of the runs must have moved, or else one outlier could make the shift.
        moved = (logs[first:] - logs[first:].mean() + size.mean) * np.sign(size.mean)
        if moved.min() >= max(MIN_CHANGE, abs(size.mean) / 2) and _tail_chance(size) < alpha / 2:
            found.append(LevelShift(first, size))
    return min(found, key=lambda each: _tail_chance(each.size), default=None)


def find_shifts(logs: Floats, alpha: float) -> list[LevelShift]:
    """Find sudden changes of level. `alpha` bounds the chance of a false one."""
    if len(logs) < MIN_RUNS:
        return []
    edges = [0, *_proposals(logs, 0, len(logs), _noise(logs)), len(logs)]
    for at in range(len(edges) - 2):
        edges[at + 1] = _best_place(logs, edges[at], edges[at + 2])
    threshold = alpha / (len(logs) - 2 * MIN_LEVEL_RUNS + 1)
    p_value = cache(partial(_p_value, logs))
    while p_values := [p_value(*_around(edges, at)) for at in range(1, len(edges) - 1)]:
        if max(p_values) <= threshold:
            break
        weakest = p_values.index(max(p_values))
        del edges[weakest + 1]
        for at in range(max(weakest - 1, 0), min(weakest + 1, len(edges) - 2)):
            edges[at + 1] = _best_place(logs, edges[at], edges[at + 2])
    return [
        LevelShift(edges[at], _size(logs, *_around(edges, at)))
        for at in range(1, len(edges) - 1)
        if not _is_gradual(logs[edges[at - 1] : edges[at + 1]], edges[at] - edges[at - 1])
    ]


def _around(edges: list[int], at: int) -> tuple[tuple[int, ...], int]:
    """Return the edges of the levels around a shift, and its place.

    Short levels say little about the noise, so their neighbours are taken in too.
    """
    low, high = at - 1, at + 1
    while edges[high] - edges[low] < min(NOISE_RUNS, edges[-1]):
        low, high = max(low - 1, 0), min(high + 1, len(edges) - 1)
    return tuple(edges[low : high + 1]), edges[at]


def _size(logs: Floats, edges: tuple[int, ...], place: int) -> LogRatio:
    others = [edge - edges[0] for edge in edges[1:-1] if edge != place]
    return _shift_fit(logs[edges[0] : edges[-1]], place - edges[0], others).size


def find_drift(logs: Floats, shifts: list[LevelShift], alpha: float) -> LogRatio | None:
    """Find the change from the first run to the last that the shifts leave unexplained."""
    count, places = len(logs), [shift.index for shift in shifts]
    if count < MIN_RUNS + len(places):
        return None
    trend = _fit(logs, _ramp(count, 0, count - 1), places).size
    if _tail_chance(trend) > alpha:
        return None
    # A drift may begin late or end early, and then a line through all the runs overstates it.
    knots = np.unique(np.linspace(0, count - 1, DRIFT_KNOTS).round().astype(int)).tolist()
    fits = (_fit(logs, _ramp(count, *ends), places) for ends in combinations(knots, 2))
    drift = min(fits, key=lambda fit: fit.squares).size
    return drift if abs(drift.mean) >= MIN_CHANGE else None


def _noise(logs: Floats) -> float:
    # Shifts hardly affect the median difference between neighbours, which is 0.954 at sd 1.
    return max(float(np.median(np.abs(np.diff(logs)))) / 0.954, NOISE_FLOOR)


def _proposals(logs: Floats, start: int, end: int, noise: float) -> list[int]:
    """Split a span at its best place, and then each part, while that gains enough."""
    if end - start < 2 * MIN_LEVEL_RUNS:
        return []
    place = _best_place(logs, start, end)
    gap = (logs[start:place].mean() - logs[place:end].mean()) / noise
    if gap**2 * (place - start) * (end - place) / (end - start) / 2 < PROPOSAL_GAIN:
        return []
    return [*_proposals(logs, start, place, noise), place, *_proposals(logs, place, end, noise)]


def _best_place(logs: Floats, start: int, end: int) -> int:
    part = logs[start:end] - logs[start:end].mean()
    before = np.arange(MIN_LEVEL_RUNS, len(part) - MIN_LEVEL_RUNS + 1)
    gains = np.cumsum(part)[before - 1] ** 2 / (before * (len(part) - before))
    return start + int(before[gains.argmax()])


def _p_value(logs: Floats, edges: tuple[int, ...], place: int) -> float:
    """Return a shift's p-value. If one outlier could explain it, test without that run too."""
    size, at = _size(logs, edges, place), edges.index(place)
    if abs(size.mean) < MIN_CHANGE:
        return 1.0
    long, short = sorted((np.arange(*edges[n : n + 2]) for n in (at, at - 1)), key=len)[::-1]
    gaps = np.abs(logs[short] - logs[long].mean())
    if len(short) > MIN_LEVEL_RUNS and gaps.max() < 2 * np.median(gaps):
        return _tail_chance(size)
    odd = int(short[gaps.argmax()])
    moved = tuple(edge - (odd < edge) for edge in edges)
    return max(_tail_chance(size), _tail_chance(_size(np.delete(logs, odd), moved, moved[at])))


def _is_gradual(part: Floats, split: int) -> bool:
    """Return whether a ramp fits better than a shift, so that no single run is to blame."""
    shift, count = _shift_fit(part, split), len(part)
    if _fit(part, _ramp(count, 0, count - 1)).squares < shift.squares:
        return True
    ends = {
        (max(split - 1 - back, 0), min(split + on, count - 1))
        for back in RAMP_REACHES
        for on in RAMP_REACHES
    }
    best = min(_fit(part, _ramp(count, *each)).squares for each in ends)
    return shift.squares - best > RAMP_GAIN * best / (count - 2)


def _tail_chance(size: LogRatio) -> float:
    """Return the two-sided p-value, weighted so that a fall needs less evidence than a rise."""
    one_sided = LogRatio(abs(size.mean), size.error, size.degrees).p_value()
    return one_sided / (FALLS_SHARE if size.mean < 0 else 1 - FALLS_SHARE)


def _ramp(count: int, start: int, end: int) -> Floats:
    """Return a line that is 0 up to `start`, and rises to 1 at `end`."""
    return np.clip((np.arange(count) - start) / (end - start), 0.0, 1.0)


def _shift_fit(part: Floats, split: int, places: list[int] | None = None) -> _Fit:
    return _fit(part, _ramp(len(part), split - 1, split), places)


def _fit(logs: Floats, shape: Floats, places: list[int] | None = None) -> _Fit:
    """Fit the size of `shape` in the series by least squares, with a new level at each place."""
    spans = list(pairwise([0, *(places or []), len(logs)]))
    x, y = (
        np.concatenate([values[a:b] - values[a:b].mean() for a, b in spans])
        for values in (shape, logs)
    )
    if not (spread := float(x @ x)):
        return _Fit(LogRatio(0.0, math.inf, 1), math.inf)
    slope = float(x @ y) / spread
    residuals = y - slope * x
    squares, degrees = float(residuals @ residuals), len(logs) - len(spans) - 1
    # Neighbouring runs are correlated, so they count as fewer independent ones. Fitting
    # removes some of that correlation from the residuals, and the second term restores it.
    lag_one = float(residuals[1:] @ residuals[:-1]) / squares + 2 / len(logs) if squares else 0.0
    # A short series estimates it badly, so the estimate is pulled towards a usual value.
    lag_one += (USUAL_CORRELATION - lag_one) * USUAL_RUNS / (USUAL_RUNS + len(logs))
    correlation = min(max(lag_one, 0.0), MAX_AUTOCORRELATION)
    variance = squares / degrees / spread * (1 + correlation) / (1 - correlation)
    return _Fit(LogRatio(slope, math.sqrt(variance), degrees), squares)
