"""Scores the settings tried so far, and works out which of the winner's flags matter."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean

from msgspec import Struct

from harness.results.tuning import Contribution, Ending, Setting, Stage, Trial

# The share of the score that pruning may give up: on a quiet machine, and on a noisy one.
TOLERANCE = (0.02, 0.05)


class Pruned(Struct, frozen=True):
    """The winning setting, without the flags that do not help it."""

    setting: Setting
    contributions: tuple[Contribution, ...]
    in_doubt: tuple[Setting, ...]  # Settings whose next trial could change this, most urgent first.


def scores(trials: Sequence[Trial]) -> dict[Setting, float]:
    """Return the mean score of each setting that never failed, in the order first measured."""
    failed = {trial.setting for trial in trials if trial.ending is Ending.FAILED}
    return {
        setting: geometric_mean(samples)
        for setting, samples in _samples(trials).items()
        if setting not in failed
    }


def _samples(trials: Sequence[Trial]) -> dict[Setting, list[float]]:
    samples: dict[Setting, list[float]] = {}
    for trial in trials:
        if trial.ending is Ending.MEASURED:
            samples.setdefault(trial.setting, []).append(trial.score)
    return samples


def before(stage: Stage, trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials of the stages that come before `stage`."""
    earlier = list(Stage)[: list(Stage).index(stage)]
    return [trial for trial in trials if trial.stage in earlier]


def baseline(trials: Sequence[Trial]) -> Setting | None:
    """Return the defaults or, if they do not run, the first setting that does."""
    return next(iter(_samples(trials)), None)


def leaders(trials: Sequence[Trial]) -> list[Setting]:
    """Return the settings other than the baseline, best first."""
    found, base = scores(trials), baseline(trials)
    return sorted((each for each in found if each != base), key=lambda each: -found[each])


def noise(trials: Sequence[Trial]) -> float:
    """Estimate one trial's relative standard deviation, from the settings that were repeated."""
    logs = [list(map(math.log, samples)) for samples in _samples(trials).values()]
    squares = sum((log - fmean(each)) ** 2 for each in logs for log in each)
    return math.sqrt(squares / max(sum(len(each) - 1 for each in logs), 1))


def prune(trials: Sequence[Trial]) -> Pruned | None:
    """Remove the winner's flags one by one, and keep out each whose removal costs little."""
    chosen_by = before(Stage.ABLATION, trials)
    rerun = {trial.setting for trial in chosen_by if trial.stage is Stage.RERUN}
    ranked = sorted(leaders(chosen_by), key=lambda setting: setting not in rerun)
    if not ranked:
        return None
    trials = before(Stage.CONFIRMATION, trials)
    found, samples, spread = scores(chosen_by) | scores(trials), _samples(trials), noise(chosen_by)
    failed = {trial.setting for trial in trials if trial.ending is Ending.FAILED}
    ablated = [trial.setting for trial in trials if trial.stage is Stage.ABLATION]
    tolerance = min(max(2 * spread, TOLERANCE[0]), TOLERANCE[1])
    setting, best = ranked[0], found[ranked[0]]
    contributions, in_doubt = [], []
    for choice in ranked[0]:
        rest = tuple(each for each in setting if each != choice)
        if rest in failed or rest not in found:
            contributions.append(
                Contribution(flag=choice, gain=None, kept=True, needed=rest in failed)
            )
            if rest not in failed and rest not in ablated:
                in_doubt.append(rest)
            continue
        gain, loss = found[setting] / found[rest], math.log(best / found[rest])
        kept, zero = loss > tolerance, any(t.setting == rest and t.value == 0 for t in trials)
        share = None if zero else gain
        contributions.append(Contribution(flag=choice, gain=share, kept=kept, needed=kept and zero))
        close_call = abs(loss - tolerance) < 2 * spread / math.sqrt(len(samples[rest]))
        if close_call and len(samples[rest]) < 2 and ablated.count(rest) < 2:
            in_doubt.append(rest)
        if not kept:
            setting, best = rest, max(best, found[rest])
    in_doubt.sort(key=lambda each: each in found)  # Unmeasured settings come first.
    return Pruned(setting, tuple(contributions), tuple(in_doubt))


def challenger(trials: Sequence[Trial]) -> Setting | None:
    """Return the setting to confirm: the pruned winner, or all of it if no flag matters."""
    if (pruned := prune(trials)) is None:
        return None
    if pruned.setting != baseline(trials):
        return pruned.setting
    return tuple(each.flag for each in pruned.contributions)


def pairs(trials: Sequence[Trial]) -> list[tuple[Trial, Trial]]:
    """Return (challenger, baseline) for each confirmation pair with both trials measured."""
    base = baseline(trials)
    fresh = [t for t in trials if t.stage is Stage.CONFIRMATION and t.ending is Ending.MEASURED]
    theirs = {trial.repeat: trial for trial in fresh if trial.setting == base}
    return [(t, theirs[t.repeat]) for t in fresh if t.setting != base and t.repeat in theirs]
