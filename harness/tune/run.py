"""Runs `tune`: for each engine in turn, measures the trials that its search asks for."""

import asyncio
import hashlib
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import msgspec

from harness.answers.acceptance import Answered, Evidence, Subject, judge_answers
from harness.budget import Budget, in_words
from harness.capacity import capacity_schedule
from harness.engines.engine import whole_command
from harness.paths import private
from harness.plan.production import for_production, kept_production
from harness.plan.schedule import Schedule, make_schedule, step_maker
from harness.plan.schema import PlanError, PlannedEngine
from harness.plan.steps import LoadStep
from harness.plan.tables import plan_text
from harness.progress import Progress
from harness.results.folder import RESULTS, load_results, write_atomically
from harness.results.run import Results
from harness.results.tuning import Ending, Setting, SloOutcome, Tuning
from harness.run.destination import Invocation
from harness.run.resume import refuse
from harness.run.runner import Runner
from harness.run.slo_trials import whole_step
from harness.tune import scores
from harness.tune.decide import conclude
from harness.tune.objective import CAPACITY, Objective, parse_objective
from harness.tune.options import (
    TUNED_PLAN,
    check_max_kl,
    fits_twice,
    plan_to_tune,
    space_of,
    tuned_plan,
)
from harness.tune.search import MIN_PAIRS, Search, reopened
from harness.tune.slo_trial import SloTrial
from harness.tune.space import named, words
from harness.tune.trials import Trials

DEFAULT_BUDGET_S = 1800.0
# Time reserved to stop the last engine and draw the report, clamped to these shares of the budget.
CLOSING_S, CLOSING_SHARES = 6.0, (0.02, 0.25)
GOOD_TRIALS = 30  # A thorough search takes about this many trials.


@dataclass(frozen=True)
class Tuner:
    """A tuner holds what one run of `tune` was asked to do, and carries it out."""

    schedule: Schedule
    objective: Objective
    searches: dict[str, Search]  # By engine.
    budget: Budget
    max_kl: float | None
    whole: LoadStep | None = None  # With an SLO: the load, with all of its workload.

    @property
    def work(self) -> str:
        (step,) = self.schedule.steps
        work = step.hash, step.planned.slo, self.objective.name, self.max_kl
        return hashlib.sha256(msgspec.json.encode(work)).hexdigest()[:16]

    async def choose(self, runner: Runner) -> None:
        """Tune each engine in an equal share of the budget. Unused time goes to later engines."""
        journal, engines = runner.journal, runner.schedule.engines
        earlier = {each.engine: each for each in journal.results.tuning}
        if journal.results.cells and not earlier:
            refuse(journal.folder, "it was not a run of `tune`")
        if any(each.work != self.work for each in earlier.values()):
            refuse(journal.folder, "it had another load, SLO, objective or --max-kl")
        kept_s = closing_s(self.budget)
        for index, engine in enumerate(engines):
            share_s = (self.budget.left_s - kept_s) / (len(engines) - index)
            await _tune(runner, self, engine, earlier.get(engine.label), share_s)
            with suppress(TimeoutError):  # An engine that stops too slowly is killed.
                await asyncio.wait_for(runner.servers.aclose(), kept_s / 2)


def closing_s(budget: Budget) -> float:
    """Return the time to keep for stopping the last engine and drawing the report."""
    least_s, most_s = (share * budget.total_s for share in CLOSING_SHARES)
    return min(max(CLOSING_S, least_s), most_s)


def plan_tuner(
    asked: Invocation, budget: Budget, objective: str | None, max_kl: float | None
) -> Tuner:
    """Plan a run of `tune`. A resumed run keeps the options that are not given again."""
    usual_s, stored = DEFAULT_BUDGET_S, asked.folder / RESULTS
    if asked.resume and stored.exists() and (earlier := load_results(stored).tuning):
        usual_s, objective = earlier[0].budget_s, objective or earlier[0].objective
        max_kl = earlier[0].max_kl if max_kl is None else max_kl
    if math.isinf(budget.total_s):
        budget.total_s = usual_s
    check_max_kl(max_kl)
    by_rate = (objective or "").strip().lower() == CAPACITY
    flags = asked.flags | (kept_production(asked.folder) if asked.resume else {})
    plan, notes = plan_to_tune(asked.plan_file, flags, bool(max_kl), picks_rates=by_rate)
    schedule = capacity_schedule(plan) if by_rate else make_schedule(plan)
    (step,) = schedule.steps
    whole = step if by_rate else None
    if step.slo and not by_rate:  # The SLO's trial draws from all requests, so they must all fit.
        whole = whole_step(step_maker(plan), step.planned, step.load)
    schedule = for_production(schedule.plan, [step, whole or step]).one_at_a_time(notes)
    schedule = replace(schedule, steps=(step,))
    goal = parse_objective(objective, step.slo, step.workload.embeds)
    searches = {
        engine.label: Search(
            space=space_of(schedule, engine, bounded=bool(max_kl)),
            objective=goal,
            budget_s=budget.total_s / len(schedule.engines),
            seed=plan.seed,
            least_pairs=max(plan.repeats, MIN_PAIRS),
            can_share=fits_twice(schedule, engine),
        )
        for engine in schedule.engines
    }
    return Tuner(schedule, goal, searches, budget, max_kl, whole)


async def _tune(
    runner: Runner, tuner: Tuner, engine: PlannedEngine, earlier: Tuning | None, share_s: float
) -> None:
    search = tuner.searches[engine.label]
    done = list(earlier.trials) if earlier else []
    spent_s = done[-1].ended_s if done else 0.0
    if earlier and earlier.budget_s != tuner.budget.total_s:
        done = reopened(done)
    elif earlier and earlier.finished:
        return
    elif scores.baseline(done) is not None:
        share_s = min(share_s, max(search.budget_s - spent_s, search.confirmation_s(done)))
    share, trials = Budget(share_s), Trials(runner, engine, search, tuner.max_kl, done)
    if not done:
        _record(trials, tuner, finished=False)
    _report_progress(trials, tuner.budget)
    while move := search.next_move(done, share.left_s - _kept_s(trials, tuner)):
        trial = await trials.attempt(move)
        reason = trial.reason and private(trial.reason)
        done.append(msgspec.structs.replace(trial, ended_s=spent_s + share.spent_s, reason=reason))
        _record(trials, tuner, finished=False)
        _report_progress(trials, tuner.budget)
        _refuse_small_budget(trials, tuner, share_s + spent_s)
    _refuse_small_budget(trials, tuner, share_s + spent_s)
    _record(trials, tuner, finished=True, slo=await _check_slo(trials, tuner, share))


def _slo_trial(trials: Trials, tuner: Tuner, setting: Setting | None) -> SloTrial | None:
    if tuner.whole is None:
        return None
    cells, by_rate = trials.runner.journal.results.cells, tuner.objective.name == CAPACITY
    return SloTrial.of(tuner.whole, setting, trials.done, cells, by_rate)


def _kept_s(trials: Trials, tuner: Tuner) -> float:
    return trials.kept_for_probes_s + _kept_for_slo_s(trials, tuner)


def _kept_for_slo_s(trials: Trials, tuner: Tuner) -> float:
    """Return the time to keep for the SLO's trial, unless that would leave too little to search."""
    if not (trial := _slo_trial(trials, tuner, scores.baseline(trials.done))):
        return 0.0
    search = trials.search
    kept_s = trial.reserved_s(search.budget_s)
    return kept_s if search.budget_s - kept_s >= 2 * search.least_budget_s(trials.done) else 0.0


async def _check_slo(trials: Trials, tuner: Tuner, share: Budget) -> SloOutcome | None:
    if tuner.whole is None or scores.baseline(trials.done) is None:
        return None
    setting = conclude(tuner.objective, trials.done, finished=True).setting
    if not (trial := _slo_trial(trials, tuner, setting)):
        return SloOutcome(met=None, reason="No rate passed.")
    return await trial.run(trials.runner, trials.engine_for(setting), share.left_s)


def _refuse_small_budget(trials: Trials, tuner: Tuner, share_s: float) -> None:
    """Refuse a budget that is too small, as soon as the first trial shows what one costs."""
    done, label, total_s = trials.done, trials.engine.label, tuner.budget.total_s
    measured = [trial for trial in done if trial.ending is Ending.MEASURED]
    if measured and measured == done[-1:]:
        cost_s, needed_s = done[-1].cost_s, trials.search.least_budget_s(done)
        took = f"takes {done[-1].start_s:.1f} s to start and {done[-1].load_s:.1f} s for the load"
    elif not measured and (not done or trials.out_of_time):
        cost_s = 2 * max([share_s, 1.0, *(trial.cost_s for trial in done)])
        needed_s = GOOD_TRIALS / 3 * cost_s
        took = (
            f"was still {'under load' if done and done[-1].load_s else 'starting'} when it ran out"
        )
    else:
        return
    if needed_s > share_s:
        least, good = (
            in_words(_budget_for(seconds * len(tuner.searches)))
            for seconds in (needed_s, max(GOOD_TRIALS * cost_s, 2 * needed_s))
        )
        raise PlanError(
            f"A budget of {in_words(total_s)} is too small: {label} {took}. To try a few settings "
            f"and confirm the best, give --budget {least}, or {good} for a thorough search. A "
            f"smaller load needs less time.{' --resume keeps the trials.' if measured else ''}"
        )


def _budget_for(trials_s: float) -> float:
    """Return a round budget that holds this many seconds of trials, with time to spare."""
    seconds = 1.2 * trials_s + 2 * CLOSING_S
    step = 10 if seconds < 120 else 60
    return math.ceil(seconds / step) * step


def _report_progress(trials: Trials, budget: Budget) -> None:
    done, found = trials.done, scores.scores(trials.done)
    base, best = scores.baseline(done), max(found, key=found.__getitem__, default=())
    comparable = any(trial.setting == base and trial.value for trial in done)
    gain = (
        f"{found[best] / found[base]:.2f}× with " if best and comparable and base in found else ""
    )
    standing = f"best so far: {gain}{named(best)}" if found else "nothing has run yet"
    note = None
    for last in done[-1:]:
        outcome = last.reason or f"{trials.search.objective.name} is {last.value:,.1f}."
        note = (
            f"Trial {len(done)}, {last.stage}, {named(last.setting)}: {outcome}\n"
            f"  {in_words(budget.left_s)} left; {standing}"
        )
    stage = f"tuning {trials.engine.label}"
    progress = Progress(stage=stage, note=note, best=standing, left_s=budget.left_s, fleeting=True)
    trials.runner.journal.tell(progress)


def _record(trials: Trials, tuner: Tuner, finished: bool, slo: SloOutcome | None = None) -> None:
    """Store the conclusion so far, so that an interrupted run has an answer too."""
    journal, schedule = trials.runner.journal, tuner.schedule
    found = conclude(tuner.objective, trials.done, finished)
    engine = trials.engine_for(found.setting)
    command = whole_command(engine, schedule.limits_of(engine))
    labels = {trial.setting: trial.engine for trial in trials.done}
    tuning = Tuning(
        engine=trials.engine.label,
        flags=words(found.setting),
        command=tuple(map(private, command)),
        gain=found.gain,
        confirmed=found.confirmed,
        finished=finished,
        setting=found.setting,
        challenger=None if found.challenger is None else labels[found.challenger],
        baseline=None if found.baseline is None else labels[found.baseline],
        pairs=found.pairs,
        restarted=found.restarted,
        contributions=found.contributions,
        slo=slo,
        objective=tuner.objective.name,
        max_kl=tuner.max_kl,
        budget_s=tuner.budget.total_s,
        work=tuner.work,
        settings=trials.search.space.size,
        trials=tuple(trials.done),
    )
    every = {each.engine: each for each in (*journal.results.tuning, tuning)}
    journal.change(tuning=tuple(every.values()))
    sides = {
        label: (scores.baseline(each.trials) or (), each.setting) for label, each in every.items()
    }
    text = plan_text(tuned_plan(schedule.plan, sides), journal.folder)
    write_atomically(journal.folder / TUNED_PLAN, text.encode(errors="replace"))


def has_answer(results: Results) -> bool:
    """Return whether every engine ran with some setting, and probes found no fault in it."""
    chosen = (each.challenger if each.confirmed else each.baseline for each in results.tuning)
    return all(
        label and judge_answers(Evidence(ours=Subject.of(results, label))).outcome != Answered.WRONG
        for label in chosen
    )


def meets_its_slo(results: Results) -> bool:
    """Return whether each recommended setting is confirmed to meet the SLO, if there is one."""
    return not results.workloads[0].slo or all(each.slo and each.slo.met for each in results.tuning)
