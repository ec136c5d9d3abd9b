"""Spends tune's budget in four stages: search, rerun the leaders, ablate flags, and confirm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from harness.progress import Progress
from harness.results.tuning import Ending, Setting, Stage, Trial
from harness.tune import scores
from harness.tune.objective import Objective
from harness.tune.space import Space, propose

MIN_PAIRS, MAX_PAIRS = 3, 10
LEAST_TRIALS = 3  # The smallest useful search, counting the defaults.
FINALISTS = 3
MOST_FAILURES = 10  # If this many fail and none runs, the flags are not the cause.
RERUN_SHARE, ABLATION_SHARE, CONFIRM_SHARE = 0.08, 0.3, 0.2  # Of the budget.
RESTART_SHARE = 0.5  # The most of the budget that the fewest pairs may take with restarts.
CLEAR_GAIN = 1.4
SLACK = 1.1  # A factor on each estimate of a trial's time.
SHARED_START = 1.5  # Starting two engines together takes this many times as long as one.
# A start or a load has hung after this many times its usual duration, plus PATIENCE_S.
START_PATIENCE, LOAD_PATIENCE, PATIENCE_S = 4, 3, 3.0
HOPELESS_PACE = 0.6  # A trial below this share of the best trial's pace is dropped.
LEAST_LOOK_S = 1.0


class Move(Struct, frozen=True):
    """A move says which trial to run next."""

    stage: Stage
    setting: Setting
    repeat: int
    limit_s: float  # A longer trial would use time that later stages need.
    beside: Setting | None = None  # Keep this setting loaded too, and restart neither engine.


@dataclass(frozen=True)
class Search:
    space: Space
    objective: Objective
    budget_s: float
    seed: int = 0
    least_pairs: int = MIN_PAIRS
    can_share: bool = True  # Two copies of the engine fit on the device.
    confirms: bool = True  # False: the caller checks the winner itself, so there are no pairs.
    propose: Callable[[Space, Sequence[Trial], int], Setting | None] = propose

    def next_move(self, trials: Sequence[Trial], left_s: float) -> Move | None:
        """Pick the next trial, or None at the end. Each stage leaves time for the later ones."""
        if scores.baseline(trials) is None:
            return self._first_success(trials, left_s)
        cost_s, stage = self._trial_s(trials), trials[-1].stage
        spare_s = left_s - self.confirmation_s(trials)
        leader = next(iter(scores.leaders(trials)), ())
        ablation_s = min(len(leader) * cost_s, self._share_s(ABLATION_SHARE))
        finalists = self._finalists(trials)
        search_s = spare_s - ablation_s - len(finalists) * cost_s
        limit_s = min(search_s + cost_s, spare_s)
        if len(scores.scores(trials)) < LEAST_TRIALS:  # Reserve only the minimum this early.
            search_s = limit_s = left_s - self._least_confirmation_s(trials) * bool(leader)
        searching = stage is Stage.SEARCH and search_s >= cost_s
        if searching and (setting := self.propose(self.space, trials, self.seed)) is not None:
            return _move(Stage.SEARCH, setting, trials, limit_s)
        rerun = {trial.setting for trial in trials if trial.stage is Stage.RERUN}
        waiting = [setting for setting in finalists if setting not in rerun]
        if stage in (Stage.SEARCH, Stage.RERUN) and waiting and spare_s - ablation_s >= cost_s:
            return _move(Stage.RERUN, waiting[0], trials, spare_s)
        pruned = scores.prune(trials)
        if stage is not Stage.CONFIRMATION and pruned and pruned.in_doubt and spare_s >= cost_s:
            return _move(Stage.ABLATION, pruned.in_doubt[0], trials, spare_s)
        return self._next_confirmation(trials, left_s) if self.confirms else None

    def _first_success(self, trials: Sequence[Trial], left_s: float) -> Move | None:
        if len(trials) >= MOST_FAILURES or left_s <= 0:
            return None
        # Retry the defaults once if tokendyno dropped the trial and the engine did not fail.
        again = len(trials) < 2 and all(trial.ending is Ending.DROPPED for trial in trials)
        setting = () if again else self.propose(self.space, trials, self.seed)
        return None if setting is None else _move(Stage.SEARCH, setting, trials, left_s)

    def _finalists(self, trials: Sequence[Trial]) -> list[Setting]:
        affordable = int(self._share_s(RERUN_SHARE) / self._trial_s(trials))
        return scores.leaders(scores.before(Stage.RERUN, trials))[: min(FINALISTS, affordable)]

    def _next_confirmation(self, trials: Sequence[Trial], left_s: float) -> Move | None:
        """Pick the next confirmation trial. Only time ends this stage, so the interval holds."""
        base, rival = scores.baseline(trials), scores.challenger(trials)
        halves = [trial for trial in trials if trial.stage is Stage.CONFIRMATION]
        if base is None or rival is None or left_s <= 0 or has_failed(rival, halves):
            return None
        pair, second = divmod(len(halves), 2)
        fits = self.least_pairs * self._pair_costs(trials, restarts=True)[1] <= SLACK * left_s
        restarts = halves[0].fresh_start if halves else fits or not self.can_share
        if pair >= self.least_pairs and not second:
            took_s = [each.cost_s if restarts else each.load_s for each in halves[-2:]]
            if pair >= max(MAX_PAIRS, self.least_pairs) or left_s < SLACK * sum(took_s):
                return None
        ours, other = (rival, base) if (pair + second) % 2 else (base, rival)
        used = max(trial.repeat for trial in scores.before(Stage.CONFIRMATION, trials))
        return Move(Stage.CONFIRMATION, ours, used + 1 + pair, left_s, None if restarts else other)

    def _plans_restarts(self, trials: Sequence[Trial]) -> bool:
        """Decide whether each confirmation trial can have a fresh start of the engine.

        Two starts differ a little, so restarts get more of the budget when the gain is small.
        """
        found = list(scores.scores(scores.before(Stage.ABLATION, trials)).values())
        clear = max(found, default=0) >= CLEAR_GAIN * _first(trials).score
        fewest_s = 2 * self.least_pairs * _first(trials).cost_s
        return not self.can_share or fewest_s <= self._share_s(
            CONFIRM_SHARE if clear else RESTART_SHARE
        )

    def confirmation_s(self, trials: Sequence[Trial]) -> float:
        """Return the time to reserve for the confirmation pairs."""
        if not self.confirms:
            return 0.0
        once_s, pair_s = self._pair_costs(trials, self._plans_restarts(trials))
        affordable = int((self._share_s(CONFIRM_SHARE) - once_s) / pair_s)
        return once_s + pair_s * max(min(affordable, MAX_PAIRS), self.least_pairs)

    def least_budget_s(self, trials: Sequence[Trial]) -> float:
        return LEAST_TRIALS * SLACK * _first(trials).cost_s + self._least_confirmation_s(trials)

    def _least_confirmation_s(self, trials: Sequence[Trial]) -> float:
        if not self.confirms:
            return 0.0
        once_s, pair_s = self._pair_costs(trials, restarts=not self.can_share)
        return once_s + self.least_pairs * pair_s

    def _pair_costs(self, trials: Sequence[Trial], restarts: bool) -> tuple[float, float]:
        """Return the seconds that confirmation takes to set up, and the seconds per pair."""
        base, best = _first(trials), _best(trials)
        start_s, load_s = median(each.start_s for each in _whole_trials(trials)), base.load_s
        if restarts:
            return 0.0, SLACK * (2 * start_s + load_s + best.load_s)
        return SLACK * SHARED_START * max(start_s, base.start_s), SLACK * (load_s + best.load_s)

    def _trial_s(self, trials: Sequence[Trial]) -> float:
        return SLACK * median(trial.cost_s for trial in _whole_trials(trials))

    def _share_s(self, share: float) -> float:
        return share * self.budget_s

    def is_hopeless(self, trials: Sequence[Trial], elapsed_s: float, pace: float | None) -> bool:
        if not self.objective.follows_pace or scores.baseline(trials) is None:
            return False
        best_s = _best(trials).load_s
        if elapsed_s < max(best_s / 2, LEAST_LOOK_S):
            return False
        return elapsed_s > best_s / HOPELESS_PACE or (pace is not None and pace < HOPELESS_PACE)


def patience_s(trials: Sequence[Trial]) -> tuple[float, float]:
    """Return how long a start, and then a load, may take before it counts as hung."""
    if scores.baseline(trials) is None:
        return math.inf, math.inf
    slowest_s = max(_first(trials).start_s, median(each.start_s for each in _whole_trials(trials)))
    load_s = max(_first(trials).load_s, _best(trials).load_s)
    return START_PATIENCE * slowest_s + PATIENCE_S, LOAD_PATIENCE * load_s + PATIENCE_S


def pace_of(ours: Sequence[Progress], best: Sequence[Progress]) -> float | None:
    """Return a load's progress ÷ the best trial's at the same time, or None if unknown.

    The live rate counts chunks, which servers size differently, so ended requests count too.
    """
    count = min(len(ours), len(best))
    chunks = [sum(each.output_tokens_per_s or 0 for each in side[:count]) for side in (ours, best)]
    if not chunks[1] or not (ended := best[count - 1].requests_ended):
        return None
    return max(chunks[0] / chunks[1], ours[count - 1].requests_ended / ended)


def hopeless_score(best: float, pace: float | None) -> float:
    """Estimate a dropped trial's score, so that the search avoids its neighbours."""
    return best * min(pace or HOPELESS_PACE, HOPELESS_PACE)


def reopened(trials: Sequence[Trial]) -> list[Trial]:
    """Turn all trials into search trials, so that a new budget searches and confirms again."""
    return [replace(trial, stage=Stage.SEARCH) for trial in trials]


def has_failed(setting: Setting, trials: Sequence[Trial]) -> bool:
    return any(trial.setting == setting and trial.ending is Ending.FAILED for trial in trials)


def _move(stage: Stage, setting: Setting, trials: Sequence[Trial], limit_s: float) -> Move:
    repeat = max((trial.repeat + 1 for trial in trials if trial.setting == setting), default=0)
    return Move(stage, setting, repeat, limit_s)


def _whole_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Return the measured trials that started their own engine, which show a trial's cost."""
    whole = (trial for trial in trials if trial.fresh_start)
    return [trial for trial in whole if trial.ending is Ending.MEASURED]


def _first(trials: Sequence[Trial]) -> Trial:
    return _whole_trials(trials)[0]


def _best(trials: Sequence[Trial]) -> Trial:
    return max(_whole_trials(trials), key=lambda trial: trial.score)
