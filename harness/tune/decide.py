"""Decides which setting to recommend, and whether the confirmation pairs showed a gain."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness.metrics.statistics import ratio
from harness.results.metrics import Estimate
from harness.results.tuning import Contribution, Setting, Trial
from harness.tune import scores
from harness.tune.objective import Objective
from harness.tune.search import MIN_PAIRS, has_failed

# Pairs without restarts cannot show how two starts of an engine differ, so a gain must exceed this.
START_TO_START = 0.05


class Conclusion(Struct, frozen=True, kw_only=True):
    setting: Setting = ()  # The setting to recommend.
    baseline: Setting | None = None
    challenger: Setting | None = None
    gain: Estimate | None = None
    confirmed: bool = False
    pairs: int = 0
    restarted: bool = True
    contributions: tuple[Contribution, ...] = ()


def conclude(objective: Objective, trials: Sequence[Trial], finished: bool) -> Conclusion:
    """Pick the setting to run. It is unconfirmed until the search ends with enough pairs."""
    base, rival, pruned = scores.baseline(trials), scores.challenger(trials), scores.prune(trials)
    if base is None or rival is None or pruned is None:
        return Conclusion(setting=base or (), baseline=base)
    pairs, restarted = scores.pairs(trials), all(trial.fresh_start for trial in trials)
    failed = has_failed(rival, trials)
    judged = finished and len(pairs) >= MIN_PAIRS
    if judged:
        gain = ratio([a.score for a, _ in pairs], [b.score for _, b in pairs], paired=True)
    else:
        gain = ratio(_scores_of(rival, trials), _scores_of(base, trials), paired=False)
        gain = Estimate(gain.value)  # The best of many trials is biased, so give no interval.
    margin = max(objective.resolution, 0 if restarted else START_TO_START)
    is_clear = (gain.low or 0) > 1 + margin and all(ours.value for ours, _ in pairs)
    confirmed = judged and is_clear and not failed
    promising = not judged and not failed and gain.value > 1 + margin
    contributions = pruned.contributions
    if pruned.setting != rival:
        contributions = tuple(replace(each, kept=True) for each in contributions)
    if not objective.higher_is_better:
        gain = Estimate(1 / gain.value, gain.high and 1 / gain.high, gain.low and 1 / gain.low)
        contributions = tuple(replace(c, gain=c.gain and 1 / c.gain) for c in contributions)
    return Conclusion(
        setting=rival if confirmed or promising else base,
        baseline=base,
        challenger=rival,
        gain=gain,
        confirmed=confirmed,
        pairs=len(pairs) if judged else 0,
        restarted=restarted,
        contributions=contributions if confirmed or promising else (),
    )


def _scores_of(setting: Setting, trials: Sequence[Trial]) -> list[float]:
    return [trial.score for trial in trials if trial.setting == setting and trial.value is not None]
