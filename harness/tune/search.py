"""How a budget is spent: search, measure the leaders again, take flags away, and confirm."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from harness.engines.search_space import Space
from harness.progress import Progress
from harness.results.tuning import Ending, Setting, Stage, Trial
from harness.tune import scores
from harness.tune.objective import Objective
from harness.tune.proposals import propose

MIN_PAIRS, MAX_PAIRS = 3, 10
LEAST_TRIALS = 3  # The defaults among them. With fewer it is no search.
FINALISTS = 3
MOST_FAILURES = 10  # With no success among them, the fault is not in the flags being tried.
RERUN_SHARE, ABLATION_SHARE, CONFIRM_SHARE = 0.08, 0.3, 0.2  # Of the budget.
RESTART_SHARE = 0.5  # The most that the fewest pairs may take, if each has fresh starts.
CLEAR_GAIN = 1.4
SLACK = 1.1  # On what a trial is expected to take.
SHARED_START = 1.5  # Two engines start side by side in this many times one's start.
# A start or a load this many times as long as the defaults', and some seconds more, has hung.
START_PATIENCE, LOAD_PATIENCE, PATIENCE_S = 4, 3, 3.0
HOPELESS_PACE = 0.6  # Of the best trial's.
LEAST_LOOK_S = 1.0


class Move(Struct, frozen=True):
    """The next trial."""

    stage: Stage
    setting: Setting
    repeat: int
    limit_s: float  # Past this it would eat into what the later stages need.
    beside: Setting | None = None  # Keep this loaded too, and restart neither.


@dataclass(frozen=True)
class Search:
    space: Space
    objective: Objective
    budget_s: float
    seed: int = 0
    least_pairs: int = MIN_PAIRS
    can_share: bool = True  # Two of this engine fit on the device.
    propose: Callable[[Space, Sequence[Trial], int], Setting | None] = propose

    def next_move(self, trials: Sequence[Trial], left_s: float) -> Move | None:
        """None when it is over. The stages go one way, and each leaves time for those after it."""
        if scores.baseline(trials) is None:
            return self._first_success(trials, left_s)
        cost_s, stage = self._trial_s(trials), trials[-1].stage
        spare_s = left_s - self.confirmation_s(trials)
        leader = next(iter(scores.leaders(trials)), ())
        ablation_s = min(len(leader) * cost_s, self._of(ABLATION_SHARE))
        finalists = self._finalists(trials)
        search_s = spare_s - ablation_s - len(finalists) * cost_s
        limit_s = min(search_s + cost_s, spare_s)
        if len(scores.scores(trials)) < LEAST_TRIALS:  # There is too little yet to save time for.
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
        return self._half_pair(trials, left_s)

    def _first_success(self, trials: Sequence[Trial], left_s: float) -> Move | None:
        if len(trials) >= MOST_FAILURES or left_s <= 0:
            return None
        # The defaults get a second chance if the fault was ours.
        again = len(trials) < 2 and all(trial.ending is Ending.DROPPED for trial in trials)
        setting = () if again else self.propose(self.space, trials, self.seed)
        return None if setting is None else _move(Stage.SEARCH, setting, trials, left_s)

    def _finalists(self, trials: Sequence[Trial]) -> list[Setting]:
        affordable = int(self._of(RERUN_SHARE) / self._trial_s(trials))
        return scores.leaders(scores.before(Stage.RERUN, trials))[: min(FINALISTS, affordable)]

    def _half_pair(self, trials: Sequence[Trial], left_s: float) -> Move | None:
        """ABBA. Only the clock ends it, never the figures, so their interval holds."""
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
        """Two starts of one setting differ, and only pairs of fresh starts allow for that.

        They are worth much of the budget only while the gain is small enough to be such luck.
        """
        found = list(scores.scores(scores.before(Stage.ABLATION, trials)).values())
        clear = max(found, default=0) >= CLEAR_GAIN * _first(trials).score
        fewest_s = 2 * self.least_pairs * _first(trials).cost_s
        return not self.can_share or fewest_s <= self._of(CONFIRM_SHARE if clear else RESTART_SHARE)

    def confirmation_s(self, trials: Sequence[Trial]) -> float:
        """What to keep back for the pairs."""
        once_s, pair_s = self._pair_costs(trials, self._plans_restarts(trials))
        affordable = int((self._of(CONFIRM_SHARE) - once_s) / pair_s)
        return once_s + pair_s * max(min(affordable, MAX_PAIRS), self.least_pairs)

    def least_budget_s(self, trials: Sequence[Trial]) -> float:
        return LEAST_TRIALS * SLACK * _first(trials).cost_s + self._least_confirmation_s(trials)

    def _least_confirmation_s(self, trials: Sequence[Trial]) -> float:
        once_s, pair_s = self._pair_costs(trials, restarts=not self.can_share)
        return once_s + self.least_pairs * pair_s

    def _pair_costs(self, trials: Sequence[Trial], restarts: bool) -> tuple[float, float]:
        """What the pairs take once, and what each takes."""
        base, best = _first(trials), _best(trials)
        start_s, load_s = median(each.start_s for each in _started(trials)), base.load_s
        if restarts:
            return 0.0, SLACK * (2 * start_s + load_s + best.load_s)
        return SLACK * SHARED_START * max(start_s, base.start_s), SLACK * (load_s + best.load_s)

    def _trial_s(self, trials: Sequence[Trial]) -> float:
        return SLACK * median(trial.cost_s for trial in _started(trials))

    def _of(self, share: float) -> float:
        return share * self.budget_s

    def is_hopeless(self, trials: Sequence[Trial], elapsed_s: float, pace: float | None) -> bool:
        if not self.objective.follows_pace or scores.baseline(trials) is None:
            return False
        best_s = _best(trials).load_s
        if elapsed_s < max(best_s / 2, LEAST_LOOK_S):
            return False
        return elapsed_s > best_s / HOPELESS_PACE or (pace is not None and pace < HOPELESS_PACE)


def patience_s(trials: Sequence[Trial]) -> tuple[float, float]:
    """How long a start may take before it counts as hung, and how long a load."""
    if scores.baseline(trials) is None:
        return math.inf, math.inf
    slowest_s = max(_first(trials).start_s, median(each.start_s for each in _started(trials)))
    load_s = max(_first(trials).load_s, _best(trials).load_s)
    return START_PATIENCE * slowest_s + PATIENCE_S, LOAD_PATIENCE * load_s + PATIENCE_S


def pace_of(ours: Sequence[Progress], best: Sequence[Progress]) -> float | None:
    """How far a load has come ÷ how far the best one had by then. None if that cannot be told.

    The live rate counts chunks, so a server that sends fewer gets the credit of its requests.
    """
    count = min(len(ours), len(best))
    chunks = [sum(each.output_tokens_per_s or 0 for each in side[:count]) for side in (ours, best)]
    if not chunks[1] or not (ended := best[count - 1].requests_ended):
        return None
    return max(chunks[0] / chunks[1], ours[count - 1].requests_ended / ended)


def hopeless_score(best: float, pace: float | None) -> float:
    """A guess at what a dropped trial would have scored, for the optimiser to go by."""
    return best * min(pace or HOPELESS_PACE, HOPELESS_PACE)


def reopened(trials: Sequence[Trial]) -> list[Trial]:
    """With a new budget the search goes on, and all that was measured is only evidence for it."""
    return [replace(trial, stage=Stage.SEARCH) for trial in trials]


def has_failed(setting: Setting, trials: Sequence[Trial]) -> bool:
    return any(trial.setting == setting and trial.ending is Ending.FAILED for trial in trials)


def _move(stage: Stage, setting: Setting, trials: Sequence[Trial], limit_s: float) -> Move:
    repeat = max((trial.repeat + 1 for trial in trials if trial.setting == setting), default=0)
    return Move(stage, setting, repeat, limit_s)


def _started(trials: Sequence[Trial]) -> list[Trial]:
    """Those that show what a whole trial costs."""
    whole = (trial for trial in trials if trial.fresh_start)
    return [trial for trial in whole if trial.ending is Ending.MEASURED]


def _first(trials: Sequence[Trial]) -> Trial:
    return _started(trials)[0]


def _best(trials: Sequence[Trial]) -> Trial:
    return max(_started(trials), key=lambda trial: trial.score)
