"""Picks the trials of `size`: a search for the fleet, and then one trial that may confirm it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.metrics.slo import (
    QUEUE_S,
    SloStatus,
    check_limit,
    failure_tally,
    least_duration_s,
    screen_slo,
)
from harness.plan.schema import PlannedWorkload
from harness.results.run import Cell
from harness.results.sizing import Comparison, Routing, Tails
from harness.run.slo_trials import (
    admitted_per_s,
    can_confirm,
    cost_s,
    is_promising,
    least_confirming_s,
    missed_at_any_load,
    reserved_s,
    stated_s,
    wanted_confirming_s,
    window_trial_s,
)
from harness.size.fleets import FleetSearch, can_predict, tightest

MOST_SEARCHED = 5
PESSIMISTIC = 1.25  # A prediction this far above the measurement may have asked for too many.
LONGEST_SHORT_TRIAL_S = 90.0
# An idle trial aims to see this many slow requests, within these counts and this share of the time.
IDLE_SLOW_REQUESTS, IDLE_REQUESTS, IDLE_SHARE = 30, (4, 1500), 1 / 3


class Move(NamedTuple):
    replicas: int | None  # None: an idle server, with one request at a time.
    requests: int
    confirming: bool = False


class Measured(NamedTuple):
    """A trial that has been measured."""

    replicas: int | None
    confirming: bool
    cell: Cell
    comparison: Comparison
    tails: Tails = Tails()


def short_trial_s(rate: float, latency_s: float) -> float:
    return min(least_duration_s(rate, latency_s), LONGEST_SHORT_TRIAL_S)


@dataclass(frozen=True)
class TrialPlanner:
    search: FleetSearch
    routing: Routing
    predicted: int | None
    planned: PlannedWorkload
    budget_s: float

    def next_move(self, done: Sequence[Measured]) -> Move | None:
        """Pick the next trial, or None at the end. No fleet is tried after the confirming trial."""
        slo, left_s = self.search.slo, self.budget_s - sum(cost_s(each.cell) for each in done)
        if done and screen_slo(slo, done[-1].cell).status is SloStatus.UNKNOWN:
            return None
        if self.why_no_fleet(done):
            return None
        if slow_share := self._share_to_check_idle(done):
            return self._idle(slow_share, left_s, is_first=not done)
        if any(each.confirming for each in done):
            return None
        searched = [each for each in done if each.replicas]
        following = self._next_to_search(searched)
        if following and (move := self._searching(following, left_s, searched)):
            return move
        replicas = self.best(searched) or following
        return self._confirming(replicas, left_s) if replicas else None

    def why_no_fleet(self, done: Sequence[Measured]) -> str | None:
        loads = [(self._rate(each.replicas) if each.replicas else 0.0, each.cell) for each in done]
        return missed_at_any_load(self.search.slo, loads)

    def passes(self, trial: Measured) -> bool:
        """Return whether a trial's fleet is worth a confirming trial."""
        assert trial.replicas is not None
        slo, rate = self.search.slo, self._rate(trial.replicas)
        return is_promising(slo, trial.cell, rate * wanted_confirming_s(slo, rate, self.budget_s))

    def best(self, searched: Sequence[Measured]) -> int | None:
        """Return the fewest replicas that passed a search trial, other than by luck."""
        passed = (each for each in searched if self.passes(each) and not self._was_lucky(each))
        return min((each.replicas or 0 for each in passed), default=None)

    def _rate(self, replicas: int) -> float:
        return self.search.demand.rate / replicas

    def _was_lucky(self, trial: Measured) -> bool:
        """Return whether a pass with fewer replicas than predicted would not last.

        It lasts if the simulator expected this trial to miss, or if a long simulation passes once
        it is scaled by measured ÷ predicted.
        """
        if not trial.replicas or trial.replicas >= (self.predicted or 0):
            return False
        steady = self.search.outcome(trial.replicas, self.routing).fleet.predicted
        figures = trial.comparison.predicted, trial.comparison.measured, steady
        predicted, measured, lasting = (tightest(each, self.search.slo)[1] for each in figures)
        return predicted <= 1 and lasting * measured > predicted

    def _next_to_search(self, searched: Sequence[Measured]) -> int | None:
        """Pick more replicas after a miss, fewer after an easy pass, or None once it is settled."""
        if not searched:
            return self.predicted or self.search.least
        if len(searched) >= MOST_SEARCHED:
            return None
        last, slo = searched[-1], self.search.slo
        failed = max((each.replicas or 0 for each in searched if not self.passes(each)), default=0)
        passed = min((each.replicas or 0 for each in searched if self.passes(each)), default=0)
        if not passed:
            served = max(1 - failure_tally(last.cell).share, 1 / 4)
            step = math.ceil(failed / 8) * (1 << (len(searched) - 1))
            needed = failed / served
            if (last.cell.duration_s or 0) >= window_trial_s() / 2 and (
                most := admitted_per_s(last.cell)
            ):
                needed = max(needed, self.search.demand.rate / most)
            return max(failed + step, math.ceil(needed))
        if failed:
            return (failed + passed) // 2 if passed - failed > 1 else None
        figures = last.comparison.predicted, last.comparison.measured
        predicted, measured = (tightest(each, slo)[1] for each in figures)
        fewer = max(passed - math.ceil(passed / 8), self.search.least)
        is_gloomy = can_predict(slo) and predicted > PESSIMISTIC * measured
        return fewer if is_gloomy and fewer < passed else None

    def _searching(self, replicas: int, left_s: float, searched: Sequence[Measured]) -> Move | None:
        """Size a search trial, or return None if its time is better spent on confirming."""
        slo, rate = self.search.slo, self._rate(replicas)
        short_s = short_trial_s(rate, self.search.latency_s)
        if any(admitted_per_s(each.cell) for each in searched):
            short_s = max(short_s, window_trial_s())  # A shorter trial would miss the rate limit.
        if stated := stated_s(self.planned, rate):
            lengths_s = [stated]
        elif left_s >= least_confirming_s(slo, rate):
            spare_s = left_s - reserved_s(slo, rate, self.budget_s)
            lengths_s = [s for s in (max(window_trial_s(), short_s), short_s) if s <= spare_s]
        else:
            lengths_s = [min(short_s, left_s)] if not searched or left_s >= QUEUE_S else []
        return Move(replicas, max(round(rate * lengths_s[0]), 2)) if lengths_s else None

    def _confirming(self, replicas: int, left_s: float) -> Move | None:
        slo, rate = self.search.slo, self._rate(replicas)
        if not (seconds := stated_s(self.planned, rate)):
            if left_s < least_confirming_s(slo, rate):
                return None
            seconds = min(wanted_confirming_s(slo, rate, self.budget_s), left_s)
        move = Move(replicas, round(rate * seconds), confirming=True)
        return move if can_confirm(slo, rate, seconds) else None

    def _share_to_check_idle(self, done: Sequence[Measured]) -> float | None:
        """Return the share of requests that are slow, if an idle server may be that slow too."""
        if not done:
            return None if self.predicted else max(self.search.idle_slow_share, 1e-3)
        cell = done[-1].cell
        out_of_time = sum(cost_s(each.cell) for each in done) >= self.budget_s
        stated = self.planned.requests or self.planned.duration
        if (out_of_time and not stated) or any(each.replicas is None for each in done):
            return None
        missed = [each for each in self.search.slo.limits if check_limit(each, cell).missed]
        if self.passes(done[-1]) or cell.requests_failed:
            return None
        if len(done) == 1:  # A first, narrow miss is more likely a queue.
            missed = [
                each for each in missed if each.tally(cell).is_surely_over(each.allowed_share)
            ]
        return max((each.tally(cell).share or 1.0 for each in missed), default=None)

    def _idle(self, slow_share: float, left_s: float, is_first: bool) -> Move:
        # An idle trial that comes first may be the only one, so it gets more of the time.
        seconds = self.planned.duration or left_s * IDLE_SHARE * (2 if is_first else 1)
        fitting = self.planned.requests or seconds / max(self.search.latency_s, 1e-3)
        count = min(fitting, IDLE_SLOW_REQUESTS / slow_share, IDLE_REQUESTS[1])
        return Move(None, max(round(count), IDLE_REQUESTS[0]))
