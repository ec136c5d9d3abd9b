"""Defines the settings that `tune` may try, and picks the next one.

A setting takes one choice from each dimension. The diagnosis's advice is tried first. After that, a
Gaussian process over the earlier trials picks among a few random settings and the neighbours of the
best ones so far.
"""

import itertools
import math
import random
import shlex
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec import Struct

from harness.engines.search_space import Dimension
from harness.results.tuning import Choice, Ending, Setting, Trial
from harness.tune.scores import scores

Place = tuple[int, ...]  # An index into each dimension's choices.
RANDOM_TRIALS = 5  # A grid without the defaults starts with this many random settings.
RANDOM_CANDIDATES = 4
LEADERS = 3  # The neighbours of this many best settings are candidates.
LENGTH = 1.0  # The kernel's length scale, in widths of a dimension.
ANOTHER_CHOICE = 0.4  # The distance between two unordered choices, in the same unit.
NOISE = 0.01  # The variance of a trial, as a share of the variance between settings.
OPTIMISM = 1.5  # The upper bound lies this many standard deviations above the mean.
RISK = 2.0  # The penalty for a certain failure, in standard deviations.


def words(setting: Setting) -> tuple[str, ...]:
    return tuple(word for choice in setting for word in choice)


def named(setting: Setting) -> str:
    return shlex.join(words(setting)) or "the defaults"


class Space(Struct, frozen=True):
    dimensions: tuple[Dimension, ...]

    @property
    def size(self) -> int:
        return math.prod(len(dimension.choices) for dimension in self.dimensions)

    def setting(self, place: Sequence[int]) -> Setting:
        chosen = (each.choices[index] for each, index in zip(self.dimensions, place, strict=True))
        return tuple(filter(None, chosen))

    def place(self, setting: Setting) -> Place | None:
        """Locate a setting, or return None if it omits a flag that the grid always sets."""
        place = []
        for dimension in self.dimensions:
            choice = next((each for each in setting if each in dimension.choices), ())
            if choice not in dimension.choices:
                return None
            place.append(dimension.choices.index(choice))
        return tuple(place)

    def changed(self, setting: Setting, dimension: Dimension, choice: Choice) -> Setting:
        chosen = (
            choice if each is dimension else next((c for c in setting if c in each.choices), ())
            for each in self.dimensions
        )
        return tuple(filter(None, chosen))

    def neighbours(self, place: Place) -> list[Place]:
        """Return the places that are one choice away in one dimension."""
        return [
            (*place[:axis], index, *place[axis + 1 :])
            for axis, dimension in enumerate(self.dimensions)
            for index in range(len(dimension.choices))
            if index != place[axis] and (not dimension.ordered or abs(index - place[axis]) == 1)
        ]


def propose(space: Space, trials: Sequence[Trial], seed: int) -> Setting | None:
    """Return an untried setting, or None once every setting has been tried."""
    tried = {trial.setting for trial in trials}
    return next((each for each in _candidates(space, trials, seed) if each not in tried), None)


def _candidates(space: Space, trials: Sequence[Trial], seed: int) -> Iterator[Setting]:
    found = scores(trials)
    if found:
        best = max(trials, key=lambda trial: found.get(trial.setting, 0))
        yield from _advised(space, best)
        if space.place(()):
            yield from _one_flag_each(space, trials, best.setting)
    elif len(trials) == 1:  # A server may not start without its grid's flags.
        yield space.setting([0] * len(space.dimensions))
    yield from map(space.setting, _searched(space, trials, hash((seed, len(trials))) % 2**32))
    every = itertools.product(*(range(len(each.choices)) for each in space.dimensions))
    yield from map(space.setting, every)


def _searched(space: Space, trials: Sequence[Trial], seed: int) -> Iterator[Place]:
    found = scores(trials)
    ended = {place: trial for trial in trials if (place := space.place(trial.setting))}
    guessed = {place: found.get(trial.setting, trial.score) for place, trial in ended.items()}
    failed = [place for place, trial in ended.items() if trial.ending is Ending.FAILED]
    scored = {place: score for place, score in guessed.items() if score and place not in failed}
    rng, sizes = random.Random(seed), [len(each.choices) for each in space.dimensions]
    candidates = [tuple(map(rng.randrange, sizes)) for _ in range(RANDOM_CANDIDATES)]
    if len(scored) < (1 if space.place(()) else RANDOM_TRIALS):
        yield from candidates
    leaders = sorted(found, key=found.__getitem__, reverse=True)[:LEADERS]
    for place in filter(None, map(space.place, leaders)):
        candidates += space.neighbours(place)
    if scored and (untried := [place for place in candidates if place not in ended]):
        yield _most_promising(space, scored, failed, untried)


def _advised(space: Space, best: Trial) -> Iterator[Setting]:
    for bound in best.limits:
        for dimension in space.dimensions:
            if bound in dimension.relieves:
                yield space.changed(best.setting, dimension, dimension.choices[-1])


def _one_flag_each(space: Space, trials: Sequence[Trial], best: Setting) -> Iterator[Setting]:
    """Change each flag once. Defaults are mostly good, so random settings would waste time."""
    tried = {choice for trial in trials for choice in trial.setting}
    for dimension in space.dimensions:
        if tried.isdisjoint(dimension.choices):
            yield space.changed(best, dimension, next(filter(None, reversed(dimension.choices))))


def _most_promising(
    space: Space, scores: Mapping[Place, float], failed: Sequence[Place], among: Sequence[Place]
) -> Place:
    """Pick the highest upper confidence bound, less a penalty for being near failures."""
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
    """Return the Gaussian process's mean and standard deviation at each place of `among`."""
    cross = _kernel(space, known, among, length)
    covariance = _kernel(space, known, known, length) + NOISE * np.eye(len(known))
    weights = np.linalg.solve(covariance, cross)
    return values @ weights, np.sqrt((1 - (weights * cross).sum(axis=0)).clip(0))


def _kernel(space: Space, a: Sequence[Place], b: Sequence[Place], length: float) -> np.ndarray:
    """Return the Matérn 5/2 covariances, of shape [len(a), len(b)]."""
    steps = np.abs(np.array(a)[:, None] - np.array(b)[None])
    ordered = [each.ordered for each in space.dimensions]
    widths = [max(len(each.choices) - 1, 2) for each in space.dimensions]
    apart = np.where(ordered, steps / widths, ANOTHER_CHOICE * (steps > 0))
    r = np.sqrt(5 * (apart**2).sum(axis=-1)) / length
    kernel: np.ndarray = (1 + r + r**2 / 3) * np.exp(-r)
    return kernel
