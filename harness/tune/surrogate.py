"""A Gaussian process over the settings tried, to pick among the candidates for the next trial.

Optuna's own needs torch and scipy, which a plain install lacks.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from harness.engines.search_space import Place, Space

LENGTH = 1.0  # In widths of a dimension.
ANOTHER_CHOICE = 0.4  # How far apart two choices that have no order are, in the same unit.
NOISE = 0.01  # As a share of the variance between settings.
OPTIMISM = 1.5  # In standard deviations.
RISK = 2.0  # What a certain failure takes off, in the same unit.


def most_promising(
    space: Space, scores: Mapping[Place, float], failed: Sequence[Place], among: Sequence[Place]
) -> Place:
    """The highest upper bound on its score, less the chance that it fails as its neighbours did."""
    logs = np.log(list(scores.values()))
    logs = np.maximum(logs, np.median(logs) - 2 * logs.std())
    known = list(scores)
    mean, deviation = _predict(
        space, known, (logs - logs.mean()) / (logs.std() or 1), among, LENGTH
    )
    failures = np.array([0.0] * len(known) + [1.0] * len(failed))
    risk, _ = _predict(space, [*known, *failed], failures, among, LENGTH / 2)
    return among[int(np.argmax(mean + OPTIMISM * deviation - RISK * risk.clip(0, 1) ** 2))]


def _predict(
    space: Space, known: Sequence[Place], values: np.ndarray, among: Sequence[Place], length: float
) -> tuple[np.ndarray, np.ndarray]:
    cross = _kernel(space, known, among, length)
    covariance = _kernel(space, known, known, length) + NOISE * np.eye(len(known))
    weights = np.linalg.solve(covariance, cross)
    return values @ weights, np.sqrt((1 - (weights * cross).sum(axis=0)).clip(0))


def _kernel(space: Space, a: Sequence[Place], b: Sequence[Place], length: float) -> np.ndarray:
    """Matérn 5/2, [len(a), len(b)]."""
    steps = np.abs(np.array(a)[:, None] - np.array(b)[None])
    ordered = [each.ordered for each in space.dimensions]
    widths = [max(len(each.choices) - 1, 2) for each in space.dimensions]
    apart = np.where(ordered, steps / widths, ANOTHER_CHOICE * (steps > 0))
    r = np.sqrt(5 * (apart**2).sum(axis=-1)) / length
    kernel: np.ndarray = (1 + r + r**2 / 3) * np.exp(-r)
    return kernel
