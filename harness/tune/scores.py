"""What the trials so far say: how good each setting is, which flags matter, and the gain."""

import math
from collections.abc import Sequence
from statistics import fmean, geometric_mean

from msgspec import Struct

from harness.engines.search_space import without
from harness.results.tuning import Contribution, Ending, Setting, Stage, Trial

# What leaving flags out may cost in all: the least on a quiet machine, the most on a noisy one.
TOLERANCE = (0.02, 0.05)


class Pruned(Struct, frozen=True):
    """The winner without the flags that do nothing for it."""

    setting: Setting
    contributions: tuple[Contribution, ...]
    in_doubt: tuple[
        Setting, ...
    ]  # Another trial of each could change this. The first matters most.


def scores(trials: Sequence[Trial]) -> dict[Setting, float]:
    """Of each setting that was measured and never failed, in the order first measured."""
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
    earlier = list(Stage)[: list(Stage).index(stage)]
    return [trial for trial in trials if trial.stage in earlier]


def baseline(trials: Sequence[Trial]) -> Setting | None:
    """The defaults, or if they do not run, the first setting that does."""
    return next(iter(_samples(trials)), None)


def leaders(trials: Sequence[Trial]) -> list[Setting]:
    """The best first, without the baseline."""
    found, base = scores(trials), baseline(trials)
    return sorted((each for each in found if each != base), key=lambda each: -found[each])


def noise(trials: Sequence[Trial]) -> float:
    """The spread of one trial's score, as a share, from the settings that have several."""
    logs = [list(map(math.log, samples)) for samples in _samples(trials).values()]
    squares = sum((log - fmean(each)) ** 2 for each in logs for log in each)
    return math.sqrt(squares / max(sum(len(each) - 1 for each in logs), 1))


def prune(trials: Sequence[Trial]) -> Pruned | None:
    """Take the winner's flags away one by one. Each stays out if it is not missed."""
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
        rest = without(setting, choice)
        if rest in failed or rest not in found:
            contributions.append(
                Contribution(flag=choice, gain=None, kept=True, needed=rest in failed)
            )
            in_doubt += [rest] * (rest not in failed and rest not in ablated)
            continue
        gain, loss = found[setting] / found[rest], math.log(best / found[rest])
        kept, nothing = loss > tolerance, any(t.setting == rest and t.value == 0 for t in trials)
        share = None if nothing else gain
        contributions.append(
            Contribution(flag=choice, gain=share, kept=kept, needed=kept and nothing)
        )
        close_call = abs(loss - tolerance) < 2 * spread / math.sqrt(len(samples[rest]))
        in_doubt += [rest] * (close_call and len(samples[rest]) < 2 and ablated.count(rest) < 2)
        if not kept:
            setting, best = rest, max(best, found[rest])
    in_doubt.sort(key=lambda each: each in found)  # A first look comes before any second one.
    return Pruned(setting, tuple(contributions), tuple(in_doubt))


def challenger(trials: Sequence[Trial]) -> Setting | None:
    """If no flag seems to matter, the best trial still gets its chance against the defaults."""
    if (pruned := prune(trials)) is None:
        return None
    if pruned.setting != baseline(trials):
        return pruned.setting
    return tuple(each.flag for each in pruned.contributions)


def pairs(trials: Sequence[Trial]) -> list[tuple[Trial, Trial]]:
    """The challenger's trial and the baseline's, for each pair in which both were measured."""
    base = baseline(trials)
    fresh = [t for t in trials if t.stage is Stage.CONFIRMATION and t.ending is Ending.MEASURED]
    theirs = {trial.repeat: trial for trial in fresh if trial.setting == base}
    return [(t, theirs[t.repeat]) for t in fresh if t.setting != base and t.repeat in theirs]
