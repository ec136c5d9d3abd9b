"""Plans and measures the trials with which `size`, `capacity` and `tune` confirm an SLO."""

import asyncio
import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.load.spec import Load
from harness.metrics import slo as rule
from harness.metrics.evidence import Tally
from harness.metrics.slo import Limit, Slo, check_limit, doubt_about, screen_slo
from harness.plan.schedule import PlannedCell
from harness.plan.schema import PlannedEngine, PlannedWorkload
from harness.plan.steps import LoadStep, LoadStepMaker
from harness.progress import Progress
from harness.results.run import Cell
from harness.run.runner import Runner

DEFAULT_BUDGET_S = 900.0
DRAWN_REQUESTS = 2048  # Draw this many from a preset, so that a trial seldom sees a repeat.
LEAST_WINDOWS = 1.25
# Where the budget allows, a confirming trial lasts this long to meet rare stalls, and has this
# many times the fewest requests, so that a few bursts of slow ones do not spoil it.
WANTED_WINDOWS, WANTED_REQUESTS = 5, 12
WANTED_SHARE, RESERVED_SHARE = 1 / 3, 0.6  # Of the budget.
MOST_TIMES = 100  # A trial says little about one that is longer than this many of it.
POOLED_RISK = 0.01  # Trials are pooled after each new one, so one look gets little of the risk.
UNSHRUNK = 0.7  # A tail that keeps this much of its share at half the load has not shrunk.


def whole_step(maker: LoadStepMaker, planned: PlannedWorkload, load: Load) -> LoadStep:
    """Make a step with all of the workload, however few requests the load asks for."""
    drawn = DRAWN_REQUESTS if planned.spec.is_preset and not planned.spec.sessions else None
    whole = maker.make(planned, Load(rate=1.0, requests=drawn, duration_s=None if drawn else 1.0))
    own = whole.load
    load = replace(load, seed=own.seed, workers=own.workers, ray=own.ray)
    return LoadStep(planned, whole.workload, load)


def window_trial_s() -> float:
    """Return the length of a trial that outlasts a server's rate limits."""
    return LEAST_WINDOWS * rule.WINDOW_S


def least_confirming_s(slo: Slo, rate: float) -> float:
    return max(window_trial_s(), math.ceil(slo.least_requests / rate))


def needed_s(slo: Slo, rate: float, tried: Cell | None) -> float | None:
    """Return how long a trial must be to confirm an SLO, given the confirming trial, if any.

    Return None if its figures were so close to a limit that no trial is likely to.
    """
    least_s = least_confirming_s(slo, rate)
    if tried is None or not screen_slo(slo, tried).met:
        return least_s
    limits = [limit for limit in slo.limits if limit.metric.read(tried) is not None]
    if all(rule.would_confirm(limit, tried) for limit in limits):
        return least_s
    for times in range(2, MOST_TIMES):
        if all(rule.would_confirm(limit, tried, times) for limit in limits):
            return max(least_s, times * (tried.duration_s or 0))
    return None


def wanted_confirming_s(slo: Slo, rate: float, budget_s: float) -> float:
    by_count_s = WANTED_REQUESTS * slo.least_requests / rate
    return max(WANTED_WINDOWS * rule.WINDOW_S, WANTED_SHARE * budget_s, by_count_s)


def reserved_s(slo: Slo, rate: float, budget_s: float) -> float:
    """Return how much of a budget a search must leave for the confirming trial."""
    wanted_s = min(wanted_confirming_s(slo, rate, budget_s), RESERVED_SHARE * budget_s)
    return max(least_confirming_s(slo, rate), wanted_s)


def stated_s(planned: PlannedWorkload, rate: float) -> float | None:
    """Return the length that --requests or --duration gives every trial, if either was given."""
    return planned.requests / rate if planned.requests else planned.duration


def can_confirm(slo: Slo, rate: float, seconds: float) -> bool:
    return seconds > rule.WINDOW_S and round(rate * seconds) >= slo.least_requests


def is_promising(slo: Slo, cell: Cell, requests: float) -> bool:
    """Return whether a trial of this many requests at the cell's load may well confirm the SLO."""

    def may_hold(limit: Limit) -> bool:
        if limit.metric.read(cell) is None:
            return True
        excess = cell.over_limit.get(str(limit))
        if limit.statistic.startswith("p") and excess and excess.over <= 1:
            return True  # One slow request says little about a percentile.
        return rule.would_confirm(
            limit, cell, min(max(requests / cell.requests_ok, 1.0), MOST_TIMES)
        )

    check = screen_slo(Slo(()), cell)  # Without limits, it checks the failures and the queue.
    known = not any(rule.is_hidden(limit, cell) for limit in slo.limits)
    return check.met and known and all(map(may_hold, slo.limits))


def missed_at_any_load(slo: Slo, trials: Sequence[tuple[float, Cell]]) -> str | None:
    """Say why no load is light enough to meet an SLO, if the trials together show that.

    Each trial comes with its request rate, which is 0 for one request at a time.
    """
    sound = [(rate, cell) for rate, cell in trials if not doubt_about(cell, missed=True)]
    for limit in slo.limits:
        known = [
            (rate, cell)
            for rate, cell in sound
            if limit.metric.read(cell) and not rule.is_hidden(limit, cell)
        ]
        for rate, cell in known:
            if not rate and _surely_misses(limit, cell):
                return f"even on an idle server, {check_limit(limit, cell).reason}"
        if limit.statistic.startswith("p") and (reason := _unshrinking_tail(limit, known)):
            return reason
    return None


def _surely_misses(limit: Limit, cell: Cell) -> bool:
    if not check_limit(limit, cell).missed:
        return False
    if limit.statistic == "mean":
        return limit.read(cell, "mean") - rule.mean_margin_ms(limit, cell) > limit.limit_ms
    if limit.statistic == "max":
        return True
    counted = str(limit) in cell.over_limit
    return counted and limit.tally(cell).is_surely_over(limit.allowed_share, POOLED_RISK)


def _unshrinking_tail(limit: Limit, trials: Sequence[tuple[float, Cell]]) -> str | None:
    counted = [(rate, cell) for rate, cell in trials if str(limit) in cell.over_limit]

    def pooled(least_rate: float, most_rate: float) -> Tally:
        inside = (cell for rate, cell in counted if least_rate <= rate <= most_rate)
        return sum(map(limit.tally, inside), Tally())

    top = max((rate for rate, _ in counted), default=0)
    idle, light, heavy = pooled(0, 0), pooled(0, top / 2), pooled(top / 2 * (1 + 1e-9), top)
    if not light.is_surely_over(limit.allowed_share, POOLED_RISK):
        return None
    # Two overloads look alike too. Only an idle server tells them from a tail that stays.
    stays_when_idle = idle.share > limit.allowed_share and idle.share >= light.share / 2
    if not (heavy.count and light.share >= UNSHRUNK * heavy.share and stays_when_idle):
        return None
    return (
        f"{(light + heavy).share:.1%} of requests were over {limit}, "
        "and that share did not shrink as the load fell"
    )


def cost_s(cell: Cell) -> float:
    """Return what a trial took from the budget. Stored times make a resumed run choose alike."""
    return (cell.duration_s or 0) + (rule.WINDOW_S if _was_rate_limited(cell) else 0)


def admitted_per_s(cell: Cell) -> float | None:
    """Return a rate that is within the rate limit which a cell ran into, if it ran into one."""
    windows = math.ceil((cell.duration_s or 0) / rule.WINDOW_S)
    return cell.requests_ok / windows / rule.WINDOW_S if _was_rate_limited(cell) else None


def _was_rate_limited(cell: Cell) -> bool:
    return any(each.cause == "HTTP 429" for each in cell.failures)


def place_of(runner: Runner, engine: PlannedEngine, step: LoadStep, first: int = 0) -> PlannedCell:
    """Give a step its stored cell's repeat, or else one that no other load of its name has."""
    cells = runner.journal.results.cells
    alike = [cell for cell in cells if (cell.engine, cell.point) == (engine.label, step.point)]
    alike = [cell for cell in alike if cell.repeat >= first]
    unused, wanted = max((cell.repeat + 1 for cell in alike), default=first), step.hash
    repeat = next((cell.repeat for cell in alike if cell.workload_hash == wanted), unused)
    return PlannedCell(engine, step, repeat)


async def measure_trial(runner: Runner, planned: PlannedCell) -> Cell:
    """Measure a cell. If the one before hit a rate limit, first let that limit's window pass."""
    journal = runner.journal
    own = [cell for cell in journal.results.cells if cell.engine == planned.engine.label]
    if own and _was_rate_limited(own[-1]) and not journal.find(planned):
        journal.tell(Progress(stage=planned.doing("waiting for the rate limit to reset")))
        await asyncio.sleep(rule.WINDOW_S)
    return await runner.measure(planned)
