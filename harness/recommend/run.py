"""Runs `recommend`: screens the candidates, tunes the best, then verifies and sizes the winner."""

import asyncio
import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from harness.answers.fidelity import precision_of
from harness.budget import Budget, in_words
from harness.capacity import Pace
from harness.engines.engine import whole_command
from harness.paths import private
from harness.plan.schema import PlanError, PlannedEngine
from harness.plan.steps import LoadStep
from harness.plan.tables import plan_text
from harness.progress import Progress
from harness.recommend import decide
from harness.recommend.answers import Jury
from harness.recommend.options import Brief, recommended_plan
from harness.results.folder import write_atomically
from harness.results.recommendation import RECOMMENDED_PLAN, Candidate
from harness.results.run import Results
from harness.results.tuning import Ending, Trial
from harness.run.runner import Runner
from harness.size.calibration import calibrate
from harness.size.run import size_engine
from harness.tune import scores
from harness.tune.decide import conclude
from harness.tune.objective import CAPACITY, Objective
from harness.tune.options import space_of, with_setting
from harness.tune.run import closing_s
from harness.tune.search import Search
from harness.tune.space import Space, named
from harness.tune.trials import Trials
from harness.verify.side_dose import probe_briefly

PRECISION = 0.1  # Of the rates that a search compares.
FIRST_STEP = 1.2  # A search starts at the engine's throughput, which is often near its answer.
LOSER_SAVING = 1.5
SIZING_SHARE = 0.85  # Of the time that is left. Simulations and draining take the rest.


async def choose(brief: Brief, runner: Runner) -> None:
    """Take the steps in turn. However they end, the results hold the best answer so far."""
    steps = _Steps(brief, runner)
    if not brief.selection.sizing_s:  # A new budget sizes again.
        runner.journal.change(sizing=())
    steps.save()
    with suppress(TimeoutError):
        async with asyncio.timeout(steps.left_s):
            await steps.screen()
            await steps.tune()
            await steps.confirm()
    steps.save()
    with suppress(TimeoutError):  # An engine that stops too slowly is killed.
        await asyncio.wait_for(runner.servers.aclose(), closing_s(brief.budget) / 2)


def has_a_sound_engine(results: Results) -> bool:
    """Return whether any engine neither failed to run nor gave wrong answers."""
    candidates = results.selection.candidates if results.selection else ()
    return any(
        each.answers != "wrong" and {trial.ending for trial in each.trials} != {Ending.FAILED}
        for each in candidates
        if each.origin == each.engine
    )


def is_confirmed(results: Results) -> bool:
    return results.recommendation is not None and results.recommendation.basis == "measured"


class _Steps:
    def __init__(self, brief: Brief, runner: Runner) -> None:
        self._brief, self._runner, self._journal = brief, runner, runner.journal
        self._prober = dataclasses.replace(runner, schedule=brief.probing)
        self._selection = brief.selection
        self._engines = {engine.label: engine for engine in brief.schedule.engines}
        self._objective = Objective(CAPACITY, brief.slo)
        self._compared: set[str] = set()  # Those whose KL was asked for, in vain or not.
        self._commands: dict[str, tuple[str, ...]] = {}

    @property
    def left_s(self) -> float:
        budget = self._brief.budget
        return max(budget.left_s - self._brief.selection.spent_s - closing_s(budget), 0.0)

    @property
    def _spare_s(self) -> float:
        return self.left_s - decide.kept_for_final_s(self._selection, self._brief.slo, self.left_s)

    async def screen(self) -> None:
        """Find each engine's rate with its defaults, and then that of its lower precisions."""
        waiting = [each for each in self._selection.candidates if not each.trials]
        engines = [each.engine for each in waiting if each.origin == each.engine]
        variants = [each.engine for each in waiting if each.origin != each.engine]
        share = Budget(min(decide.SCREENING_SHARE * self._selection.budget_s, self.left_s))
        for done, label in enumerate(engines):
            # An engine may overrun its share, since no answer is fair without it.
            most_s = self.left_s / (len(engines) - done + 1)
            wanted_s = share.left_s / (len(engines) - done + len(variants))
            await self._search(label, wanted_s, screening_limit_s=max(most_s, wanted_s))
        await self._settle_dispute()
        for label in engines:
            await self._measure_kl(label)
        for done, label in enumerate(variants):
            origin = self._candidate(self._candidate(label).origin)
            if origin.answers == "wrong" or origin.rate is None:
                self._update(label, failure=f"It was skipped, since {origin.engine} was ruled out.")
            elif self._spare_s >= origin.trials[0].cost_s:
                wanted_s = max(share.left_s / (len(variants) - done), origin.trials[0].cost_s)
                await self._search(label, wanted_s, screening_limit_s=self._spare_s)
                await self._measure_kl(label)

    async def tune(self) -> None:
        """Share the time that the winner's checks do not need among the engines that may win."""
        hopefuls = [
            each.engine
            for each in decide.worth_tuning(self._selection)
            if not each.tuned and self._space(each.engine).dimensions
        ]
        for done, label in enumerate(hopefuls):
            if not decide.worth_tuning(self._selection) or self._selection.sizing_s:
                return
            # A share that holds no whole trial is of no use, so later engines give way.
            trial_s = 1.2 * self._candidate(label).trials[-1].cost_s
            share_s = min(max(self._spare_s / (len(hopefuls) - done), trial_s), self._spare_s)
            await self._search(label, share_s)
            searched = {trial.setting for trial in self._candidate(label).trials}
            self._update(label, tuned=True, wanted_tuning=len(searched) < 2)
            await self._measure_kl(label)

    async def confirm(self) -> None:
        """Verify and size the best candidate. If it fails, the next takes its place."""
        while best := await self._leader():
            await self._verify(best)
            now = await self._leader()
            if now and now.measured_as == best.measured_as:
                await self._size(now)
                if not self._candidate(now.engine).failure:
                    return

    async def _leader(self) -> Candidate | None:
        """Return the best candidate, once each that may beat it has had its answers judged."""
        for each in decide.ranked(self._selection.candidates):
            await self._measure_kl(each.engine)
            while (found := self._candidate(each.engine)).answers == "wrong":
                if found.setting == scores.baseline(found.trials):
                    break
                # Only its tuned setting may be at fault, so the next best takes its place.
                ending, reason = Ending.FAILED, f"Its answers are wrong. {found.answers_reason}"
                trials = (
                    replace(t, ending=ending, reason=reason) if t.setting == found.setting else t
                    for t in found.trials
                )
                self._take_in(each.engine, list(trials))
                await self._measure_kl(each.engine)
        return decide.leader(self._selection.candidates)

    async def _search(self, label: str, share_s: float, screening_limit_s: float = 0.0) -> None:
        """Run trials of `tune` for the highest rate. Screening ends with the first that runs."""
        selection, engine, clock = self._selection, self._engines[label], Budget(share_s)
        seed, done = self._brief.schedule.plan.seed, list(self._candidate(label).trials)
        search = Search(self._space(label), self._objective, share_s, seed, confirms=False)
        probe_s = decide.probe_s(self._brief.slo, selection.budget_s, len(self._engines))
        limit = Budget(screening_limit_s) if screening_limit_s else clock
        pace = Pace(PRECISION, FIRST_STEP, decide.ENOUGH * selection.rate, probe_s, clock, limit)
        trials = Trials(self._prober, engine, search, None, done, pace, judges_baseline=False)
        # A setting that loses takes one probe, and so far less time than the search expects.
        while move := search.next_move(done, LOSER_SAVING * limit.left_s):
            # A slow start may overrun the limit on screening, or no engine might be measured.
            most_s = max(limit.left_s + 2 * probe_s, self.left_s / 2 if screening_limit_s else 0)
            trial = await trials.attempt(replace(move, limit_s=most_s))
            done.append(replace(trial, reason=trial.reason and private(trial.reason)))
            self._take_in(label, done)
            outcome = trial.reason or f"{trial.value:g} req/s within the SLO."
            note = f"{label}, {named(trial.setting)}: {outcome} {in_words(self.left_s)} left."
            self._journal.tell(Progress(stage=f"searching {label}", note=note, left_s=self.left_s))
            if screening_limit_s and scores.baseline(done) is not None:
                return

    def _take_in(self, label: str, done: list[Trial]) -> None:
        """Update a candidate from its trials."""
        found = replace(self._candidate(label), trials=tuple(done))
        if scores.baseline(done) is None:
            failure = f"It did not run. {done[0].reason}"
            if done[0].ending is Ending.DROPPED:
                failure = f"It was not measured. {done[0].reason} Resume with a larger --budget."
            self._update(label, trials=found.trials, failure=failure)
            return
        setting = conclude(self._objective, done, finished=False).setting
        best = max(
            (each for each in done if each.setting == setting and each.value is not None),
            key=lambda each: each.repeat,  # The best of several trials would overstate it.
        )
        cells = [c for c in self._journal.results.cells if c.engine == best.engine]
        cells = [c for c in cells if c.repeat >= best.repeat]
        precision = precision_of(self._journal.record_of(best.engine))
        found = replace(
            decide.with_figures(found, best.value or 0.0, cells, self._brief.slo),
            failure="",
            setting=setting,
            measured_as=best.engine,
            precision=precision and str(precision),
            quantised=bool(precision and (precision.quantised or precision.quantised_kv)),
        )
        self._replace(found)

    async def _settle_dispute(self) -> None:
        """Probe every engine if their answers differ and none has another on its side."""
        ran = [each for each in self._selection.candidates if each.rate is not None]
        if len(ran) > 1 and all(each.answers != "acceptable" for each in ran):
            for each in ran:
                await self._verify(each)

    async def _measure_kl(self, label: str) -> None:
        """Measure the KL of a candidate that may win, if its judgement depends on that."""
        candidate, jury = self._candidate(label), self._jury()
        if candidate.rate is None or candidate.measured_as in self._compared:
            return
        may_win = candidate.has_grid or decide.could_lead(candidate, self._selection.candidates)
        if may_win and jury.needs_kl(candidate):
            self._compared.add(candidate.measured_as)
            origin = next(name for name, each in jury.baselines.items() if each == jury.reference)
            base = scores.baseline(self._candidate(origin).trials) or ()
            reference = with_setting(self._engines[origin], base, jury.baselines[origin])
            await self._runner.servers.compare_fidelity(self._engine(candidate), reference)
            self.save()

    async def _verify(self, candidate: Candidate) -> None:
        """Probe a candidate's answers under the highest load that it sustained."""
        engine, (step,) = self._engine(candidate), self._prober.schedule.steps
        probed = any(each.engine == engine.label for each in self._journal.results.verification)
        if probed or not self._brief.schedule.plan.agreement:
            return
        load = replace(step.load, rate=candidate.rate or None, concurrency=None)
        load = load if candidate.rate else replace(load, concurrency=2)
        schedule = dataclasses.replace(
            self._prober.schedule, steps=(LoadStep(step.planned, step.workload, load),)
        )
        if not self._runner.servers.has(engine):
            await self._runner.servers.load([engine])
        seconds = decide.portion_s(decide.VERIFYING, self._selection.budget_s)
        await probe_briefly(dataclasses.replace(self._runner, schedule=schedule), [engine], seconds)
        self.save()

    async def _size(self, candidate: Candidate) -> None:
        engine, selection = self._engine(candidate), self._selection
        if any(each.engine == engine.label for each in self._journal.results.sizing):
            return
        offered_s = 2 * decide.portion_s(decide.CALIBRATING, selection.budget_s)  # It uses half.
        calibration = await calibrate(self._runner, engine, offered_s)
        if calibration is None:
            error = self._journal.record_of(engine.label).error or "Its first probe failed."
            self._update(candidate.engine, failure=f"It could not be sized. {error}")
            return
        # A resumed run must ask for the same trials, so it keeps the time that they were given.
        given_s = {engine.label: SIZING_SHARE * self.left_s} | selection.sizing_s
        self._selection = replace(self._selection, sizing_s=given_s)
        self.save()
        budget_s = calibration.probing_s + given_s[engine.label]
        (sizing,) = await size_engine(self._runner, engine, budget_s, in_brief=True)
        if candidate.rate and decide.replicas_of(sizing) is None:
            cause = sizing.limit or sizing.unconfirmed.removesuffix(".")
            self._update(candidate.engine, failure=f"No fleet was found to meet the SLO: {cause}.")
        self.save()

    def _space(self, label: str) -> Space:
        engine = self._engines[label]
        with suppress(PlanError):  # It has no flag to tune.
            return Space(()) if engine.url else space_of(self._prober.schedule, engine, False)
        return Space(())

    def _engine(self, candidate: Candidate) -> PlannedEngine:
        engine = self._engines[candidate.engine]
        return with_setting(engine, candidate.setting, candidate.measured_as)

    def _command(self, engine: PlannedEngine) -> tuple[str, ...]:
        if engine.label not in self._commands and not engine.url:  # It may run the engine's --help.
            command = whole_command(engine, self._brief.schedule.limits_of(engine))
            self._commands[engine.label] = tuple(map(private, command))
        return self._commands.get(engine.label, ())

    def _candidate(self, label: str) -> Candidate:
        return next(each for each in self._selection.candidates if each.engine == label)

    def _update(self, label: str, **changes: object) -> None:
        self._replace(replace(self._candidate(label), **changes))

    def _replace(self, new: Candidate) -> None:
        every = (new if old.engine == new.engine else old for old in self._selection.candidates)
        self._selection = replace(self._selection, candidates=tuple(every))
        self.save()

    def _jury(self) -> Jury:
        given = (each for each in self._selection.candidates if each.origin == each.engine)
        baselines = {
            each.engine: next(trial.engine for trial in each.trials if trial.value is not None)
            for each in given
            if each.rate is not None
        }
        named = self._brief.schedule.plan.reference
        return Jury.of(self._journal, baselines, named, self._selection.max_kl)

    def save(self) -> None:
        """Judge the answers afresh and store the decision, so an interrupted run has one too."""
        jury, schedule, judged = self._jury(), self._brief.schedule, []
        for each in self._selection.candidates:
            if each.rate is not None:
                found = jury.judge(each)
                each = replace(
                    each, lost="", answers=found.outcome.value, answers_reason=found.reason
                )
            judged.append(each)
        spent_s = self._brief.selection.spent_s + self._brief.budget.spent_s
        selection = self._selection = replace(self._selection, candidates=tuple(judged))
        winner, answer = decide.leader(judged), None
        if winner:
            sizings = (s for s in self._journal.results.sizing if s.engine == winner.measured_as)
            checked = schedule.plan.agreement
            answer = decide.recommend(selection, winner, next(sizings, None), checked)
        plan_file = self._journal.folder / RECOMMENDED_PLAN
        if winner and answer:
            engine = self._engine(winner)
            answer = replace(answer, command=self._command(engine))
            plan = recommended_plan(
                schedule.plan,
                replace(engine, label=winner.engine),
                selection.rate / answer.replicas,
            )
            text = plan_text(plan, self._journal.folder)
            write_atomically(plan_file, text.encode(errors="replace"))
        else:
            plan_file.unlink(missing_ok=True)
        explained = (
            each
            if answer and each is winner
            else replace(each, lost=decide.why_it_lost(each, winner, selection))
            for each in decide.ranked(judged)
        )
        stored = replace(selection, candidates=tuple(explained), spent_s=spent_s)
        self._journal.change(recommendation=answer, selection=stored)
