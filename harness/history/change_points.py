"""Finds where a series of logarithms changed its level, and whether it drifts.

changeforest proposes places. Each must then pass a t test between the levels on its two sides,
corrected for the number of places where it could have been.
"""

import math
from itertools import combinations, pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from harness.metrics.statistics import LogRatio

Floats = NDArray[np.float64]

MIN_RUNS = 5
MIN_LEVEL_RUNS = 2  # A single outlier is not a change.
MIN_CHANGE = 0.02
PROPOSAL_GAIN = 3.0  # In log likelihood. It is low, since the t tests decide afterwards.
RAMP_GAIN = 8.0  # How much better than a shift a gradual change must fit, in variances.
RAMP_REACHES = (1, 2, 3, 5, 8, 13, 21, 34)
DRIFT_KNOTS = 13
MAX_AUTOCORRELATION = 0.9
NOISE_FLOOR = 1e-6


class LevelShift(Struct, frozen=True):
    index: int  # The first run at the new level.
    size: LogRatio


class _Fit(Struct, frozen=True):
    size: LogRatio
    squares: float  # The sum of squared residuals.


def find_shifts(logs: Floats, alpha: float) -> list[LevelShift]:
    """Find sudden changes of level. `alpha` bounds the chance of a false one."""
    if len(logs) < MIN_RUNS:
        return []
    edges = [0, *_proposals(logs), len(logs)]
    for at in range(len(edges) - 2):
        edges[at + 1] = _best_place(logs, edges[at], edges[at + 2])
    p_values = [_p_value(logs, *edges[at : at + 3]) for at in range(len(edges) - 2)]
    # Each place is tested in both directions.
    threshold = alpha / 2 / (len(logs) - 2 * MIN_LEVEL_RUNS + 1)
    while p_values and max(p_values) > threshold:
        weakest = p_values.index(max(p_values))
        del edges[weakest + 1], p_values[weakest]
        for at in range(max(weakest - 1, 0), min(weakest + 1, len(p_values))):
            edges[at + 1] = _best_place(logs, edges[at], edges[at + 2])
        for at in range(max(weakest - 2, 0), min(weakest + 2, len(p_values))):
            p_values[at] = _p_value(logs, *edges[at : at + 3])
    return [
        LevelShift(place, _shift_fit(logs[start:end], place - start).size)
        for start, place, end in zip(edges, edges[1:], edges[2:], strict=False)
        if not _is_gradual(logs[start:end], place - start)
    ]


def find_drift(logs: Floats, shifts: list[LevelShift], alpha: float) -> LogRatio | None:
    """Find the change from the first run to the last that the shifts leave unexplained."""
    count, places = len(logs), [shift.index for shift in shifts]
    if count < MIN_RUNS + len(places):
        return None
    trend = _fit(logs, _ramp(count, 0, count - 1), places).size
    if _tail_chance(trend) > alpha / 2:
        return None
    # A drift may begin late or end early, and then a line through all the runs overstates it.
    knots = np.unique(np.linspace(0, count - 1, DRIFT_KNOTS).round().astype(int)).tolist()
    fits = (_fit(logs, _ramp(count, *ends), places) for ends in combinations(knots, 2))
    drift = min(fits, key=lambda fit: fit.squares).size
    return drift if abs(drift.mean) >= MIN_CHANGE else None


def _proposals(logs: Floats) -> list[int]:
    from changeforest import Control, changeforest  # It loads matplotlib.

    # Shifts hardly affect the median difference between neighbours, which is 0.954 at sd 1.
    noise = max(float(np.median(np.abs(np.diff(logs)))) / 0.954, NOISE_FLOOR)
    control = Control(
        minimal_relative_segment_length=(MIN_LEVEL_RUNS - 0.5) / len(logs),
        minimal_gain_to_split=PROPOSAL_GAIN,
    )
    scaled = ((logs - logs.mean()) / noise).reshape(-1, 1)
    return sorted(changeforest(scaled, "change_in_mean", "bs", control).split_points())


def _best_place(logs: Floats, start: int, end: int) -> int:
    part = logs[start:end] - logs[start:end].mean()
    before = np.arange(MIN_LEVEL_RUNS, len(part) - MIN_LEVEL_RUNS + 1)
    gains = np.cumsum(part)[before - 1] ** 2 / (before * (len(part) - before))
    return start + int(before[gains.argmax()])


def _p_value(logs: Floats, start: int, place: int, end: int) -> float:
    """Return a shift's p-value. If one outlier could explain it, test without that run too."""
    part, split = logs[start:end], place - start
    size = _shift_fit(part, split).size
    if abs(size.mean) < MIN_CHANGE:
        return 1.0
    short = np.arange(split) if split < len(part) - split else np.arange(split, len(part))
    gaps = np.abs(part[short] - np.delete(part, short).mean())
    if len(short) > MIN_LEVEL_RUNS and gaps.max() < 2 * np.median(gaps):
        return _tail_chance(size)
    odd = int(short[gaps.argmax()])
    without = _shift_fit(np.delete(part, odd), split - (odd < split)).size
    return max(_tail_chance(size), _tail_chance(without))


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
    return LogRatio(abs(size.mean), size.error, size.degrees).p_value()


def _ramp(count: int, start: int, end: int) -> Floats:
    """Return a line that is 0 up to `start`, and rises to 1 at `end`."""
    return np.clip((np.arange(count) - start) / (end - start), 0.0, 1.0)


def _shift_fit(part: Floats, split: int) -> _Fit:
    return _fit(part, _ramp(len(part), split - 1, split))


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
    correlation = min(max(lag_one, 0.0), MAX_AUTOCORRELATION)
    variance = squares / degrees / spread * (1 + correlation) / (1 - correlation)
    return _Fit(LogRatio(slope, math.sqrt(variance), degrees), squares)
