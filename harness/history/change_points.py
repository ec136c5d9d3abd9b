"""Where a series of runs changed its level, and whether it drifts. The series are logarithms.

changeforest proposes places. Each must then stand a t test between its neighbours, corrected for
every place that it could have been.
"""

import math
from itertools import combinations, pairwise

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from harness.metrics.statistics import LogRatio

Floats = NDArray[np.float64]

MIN_RUNS = 5
MIN_LEVEL_RUNS = 2  # One odd run is no change.
MIN_CHANGE = 0.02
PROPOSAL_GAIN = 3.0  # In log likelihood, and generous: the tests that follow decide.
RAMP_GAIN = 8.0  # How much better than a step a gradual change must fit, in variances.
RAMP_REACHES = (1, 2, 3, 5, 8, 13, 21, 34)
DRIFT_KNOTS = 13
MOST_ALIKE = 0.9
NOISE_FLOOR = 1e-6


class Step(Struct, frozen=True):
    index: int  # Of the first run after it.
    size: LogRatio


class _Fit(Struct, frozen=True):
    size: LogRatio
    squares: float  # Of the residuals.


def find_steps(logs: Floats, alpha: float) -> list[Step]:
    """`alpha` bounds the chance that a series with no change is given one."""
    if len(logs) < MIN_RUNS:
        return []
    edges = [0, *_proposals(logs), len(logs)]
    for at in range(len(edges) - 2):
        edges[at + 1] = _best_place(logs, edges[at], edges[at + 2])
    strengths = [_strength(logs, *edges[at : at + 3]) for at in range(len(edges) - 2)]
    # Each place is tested in both directions.
    threshold = alpha / 2 / (len(logs) - 2 * MIN_LEVEL_RUNS + 1)
    while strengths and max(strengths) > threshold:
        weakest = strengths.index(max(strengths))
        del edges[weakest + 1], strengths[weakest]
        for at in range(max(weakest - 1, 0), min(weakest + 1, len(strengths))):
            edges[at + 1] = _best_place(logs, edges[at], edges[at + 2])
        for at in range(max(weakest - 2, 0), min(weakest + 2, len(strengths))):
            strengths[at] = _strength(logs, *edges[at : at + 3])
    return [
        Step(place, _step_fit(logs[start:end], place - start).size)
        for start, place, end in zip(edges, edges[1:], edges[2:], strict=False)
        if not _is_gradual(logs[start:end], place - start)
    ]


def find_drift(logs: Floats, steps: list[Step], alpha: float) -> LogRatio | None:
    """The change from the first run to the last that the steps leave unexplained."""
    count, places = len(logs), [step.index for step in steps]
    if count < MIN_RUNS + len(places):
        return None
    trend = _fit(logs, _ramp(count, 0, count - 1), places).size
    if _either_way(trend) > alpha / 2:
        return None
    # It may have begun late or ended early, and a line through all the runs would overstate that.
    knots = np.unique(np.linspace(0, count - 1, DRIFT_KNOTS).round().astype(int)).tolist()
    fits = (_fit(logs, _ramp(count, *ends), places) for ends in combinations(knots, 2))
    drift = min(fits, key=lambda fit: fit.squares).size
    return drift if abs(drift.mean) >= MIN_CHANGE else None


def _proposals(logs: Floats) -> list[int]:
    from changeforest import Control, changeforest  # It loads matplotlib.

    # From neighbours' differences, which a few steps hardly move. 0.954 is their median for sd 1.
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


def _strength(logs: Floats, start: int, place: int, end: int) -> float:
    """The step's p-value. The shorter level must not owe it to one odd run."""
    part, split = logs[start:end], place - start
    size = _step_fit(part, split).size
    if abs(size.mean) < MIN_CHANGE:
        return 1.0
    short = np.arange(split) if split < len(part) - split else np.arange(split, len(part))
    gaps = np.abs(part[short] - np.delete(part, short).mean())
    if len(short) > MIN_LEVEL_RUNS and gaps.max() < 2 * np.median(gaps):
        return _either_way(size)
    odd = int(short[gaps.argmax()])
    without = _step_fit(np.delete(part, odd), split - (odd < split)).size
    return max(_either_way(size), _either_way(without))


def _is_gradual(part: Floats, split: int) -> bool:
    """Many small losses in a row look like a step from afar, and no one run is to blame."""
    step, count = _step_fit(part, split), len(part)
    if _fit(part, _ramp(count, 0, count - 1)).squares < step.squares:
        return True
    ends = {
        (max(split - 1 - back, 0), min(split + on, count - 1))
        for back in RAMP_REACHES
        for on in RAMP_REACHES
    }
    best = min(_fit(part, _ramp(count, *each)).squares for each in ends)
    return step.squares - best > RAMP_GAIN * best / (count - 2)


def _either_way(size: LogRatio) -> float:
    return LogRatio(abs(size.mean), size.error, size.degrees).p_value()


def _ramp(count: int, start: int, end: int) -> Floats:
    """0 up to `start`, and 1 from `end` on."""
    return np.clip((np.arange(count) - start) / (end - start), 0.0, 1.0)


def _step_fit(part: Floats, split: int) -> _Fit:
    return _fit(part, _ramp(len(part), split - 1, split))


def _fit(logs: Floats, shape: Floats, places: list[int] | None = None) -> _Fit:
    """Least squares for how much of `shape` the series holds, with a new level at each place."""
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
    # A machine's slow weeks make neighbouring runs alike, and so worth fewer independent ones.
    # Fitting takes some of that likeness out of the residuals, which the second term puts back.
    alike = float(residuals[1:] @ residuals[:-1]) / squares + 2 / len(logs) if squares else 0.0
    alike = min(max(alike, 0.0), MOST_ALIKE)
    variance = squares / degrees / spread * (1 + alike) / (1 - alike)
    return _Fit(LogRatio(slope, math.sqrt(variance), degrees), squares)
