"""Runs one trial of `tune`: starts a setting, measures it in time, and checks that it may win."""

import asyncio
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from harness.answers.acceptance import Acceptance, Answered, judge_answers, judge_run
from harness.capacity import Pace, RateSearch
from harness.engines.engine import fetch_weights
from harness.engines.spec_fields import START_TIMEOUT_S
from harness.plan.schedule import PlannedCell
from harness.plan.schema import PlannedEngine
from harness.progress import Progress
from harness.results.engines import LOG_ENDS
from harness.results.run import Cell
from harness.results.tuning import Ending, Setting, Stage, Trial
from harness.run.cells import is_finished
from harness.run.pair_check import StoredEngine, evidence_against
from harness.run.runner import Runner
from harness.tune import scores
from harness.tune.objective import CAPACITY
from harness.tune.options import precision_with, with_setting
from harness.tune.search import Move, Search, hopeless_score, pace_of, patience_s
from harness.verdict.rules.client import FELL_BEHIND
from harness.verify.side_dose import probe_briefly

# Of the budget, for the probes of the winner and again for those of the baseline.
PROBING_SHARE = 0.03
MOST_PROBING_S = 60.0


class Unmeasured(Exception):
    """Raised when a trial gives no figure, or a figure that must not count."""

    def __init__(self, ending: Ending, reason: str, guess: float = 0.0) -> None:
        self.ending, self.reason, self.guess = ending, reason, guess


class OutOfTime(Unmeasured):
    def __init__(self) -> None:
        super().__init__(Ending.DROPPED, "The trial's share of the budget ran out.")


@dataclass
class Stopwatch:
    """Times a trial's start and its load, and cancels the trial when either takes too long."""

    timeout: asyncio.Timeout
    limit_s: float
    began: float = field(default_factory=time.monotonic)
    start_began: float | None = None  # Set once the weights are downloaded.
    load_began: float | None = None
    why: Unmeasured = field(default_factory=OutOfTime)

    def allow(self, seconds: float, why: Unmeasured | None = None) -> None:
        """Cancel the trial with `why` after this many seconds, or sooner at its own limit."""
        if not self.timeout.expired():
            left_s = self.began + self.limit_s - time.monotonic()
            self.why = why if why and seconds < left_s else OutOfTime()
            self.timeout.reschedule(asyncio.get_running_loop().time() + min(seconds, left_s))

    def times(self) -> dict[str, float]:
        now = time.monotonic()
        split = self.load_began or now
        return {"start_s": split - (self.start_began or self.began), "load_s": now - split}


@dataclass
class Trials:
    """Runs the trials of one engine."""

    runner: Runner
    engine: PlannedEngine
    search: Search
    max_kl: float | None
    done: list[Trial]
    pace: Pace | None = None  # For a rough search of each setting's capacity.
    judges_baseline: bool = True  # False: the caller judges it, once its rivals have run too.
    out_of_time: bool = False  # The budget ended the latest trial.
    _labels: dict[Setting, str] = field(default_factory=dict)
    _seen: dict[Setting, list[Progress]] = field(default_factory=dict)  # From each latest load.

    def __post_init__(self) -> None:
        self._labels = {(): self.engine.label} | {each.setting: each.engine for each in self.done}

    def engine_for(self, setting: Setting) -> PlannedEngine:
        if setting not in self._labels:
            # An interrupted trial may have left cells under a label that no trial records.
            taken = {*self._labels.values(), *(c.engine for c in self.runner.journal.results.cells)}
            labels = (f"{self.engine.label} #{number}" for number in itertools.count(1))
            self._labels[setting] = next(label for label in labels if label not in taken)
        return with_setting(self.engine, setting, self._labels[setting])

    async def attempt(self, move: Move) -> Trial:
        (step,), engine = self.runner.schedule.steps, self.engine_for(move.setting)
        if move.stage is not Stage.CONFIRMATION:  # An interrupted trial may have left cells.
            left = (
                c.repeat + 1 for c in self.runner.journal.results.cells if c.engine == engine.label
            )
            move = replace(move, repeat=max([move.repeat, *left]))
        planned = PlannedCell(engine, step, move.repeat)
        trial = Trial(
            setting=move.setting,
            stage=move.stage,
            ending=Ending.MEASURED,
            engine=planned.engine.label,
            repeat=move.repeat,
            fresh_start=move.beside is None,
        )
        watch, times = Stopwatch(asyncio.timeout(None), move.limit_s), None
        self.out_of_time = False
        try:
            async with watch.timeout:
                self._refuse_over_kl(move.setting)
                cell, value = await self._measure(move, planned, watch)
                times, score = watch.times(), self.search.objective.score(value, cell)
                watch.allow(math.inf)
                await self._check_fidelity(move, score)
                await self._check_answers(move, score)
            if move.stage is Stage.CONFIRMATION:
                await self._probe(move.setting)
            limits = tuple(found.bound for found in cell.diagnosis)
            return replace(trial, value=value, score=score, limits=limits, **times)
        except TimeoutError:
            why = watch.why
        except Unmeasured as error:
            why = error
        times, self.out_of_time = times or watch.times(), isinstance(why, OutOfTime)
        return replace(trial, ending=why.ending, reason=why.reason, score=why.guess, **times)

    async def _measure(
        self, move: Move, planned: PlannedCell, watch: Stopwatch
    ) -> tuple[Cell, float]:
        await self._start(move, planned.engine, watch)
        if self.search.objective.name == CAPACITY:
            return await self._capacity(move, planned.engine, watch)
        with self.runner.journal.watched_by(lambda seen: self._follow(move, watch, seen)):
            cell = await self.runner.measure(planned)
        _refuse_invalid(cell)
        objective = self.search.objective
        if (value := objective.read(cell)) is None:
            raise Unmeasured(Ending.FAILED, f"Its {objective.name} could not be measured.")
        rival = self.done and move.setting != scores.baseline(self.done)
        if (
            rival
            and move.stage is not Stage.CONFIRMATION
            and (why := objective.slo_objection(cell))
        ):
            raise Unmeasured(Ending.FAILED, why)
        return cell, value

    async def _start(self, move: Move, engine: PlannedEngine, watch: Stopwatch) -> None:
        runner = self.runner
        if move.beside is not None and runner.servers.has(engine):
            group = []
        else:
            group = [engine, *([] if move.beside is None else [self.engine_for(move.beside)])]
            watch.allow(math.inf)
            await fetch_weights(engine, runner.schedule.limits_of(engine))
            watch.start_began = time.monotonic()
        own_s = 0 if self.engine.start_timeout_s == START_TIMEOUT_S else self.engine.start_timeout_s
        start_s = own_s + patience_s(self.done)[0] * max(len(group), 1)
        watch.allow(
            start_s, Unmeasured(Ending.FAILED, f"It had not started after {start_s:.0f} s.")
        )
        if group:
            await runner.servers.load(group)
        if error := runner.journal.record_of(engine.label).error:
            cause, _, log = error.partition(LOG_ENDS)
            raise Unmeasured(Ending.FAILED, " ".join([cause, *log.strip().splitlines()[-1:]]))
        self._refuse_wrong(move.setting)

    @property
    def kept_for_probes_s(self) -> float:
        """The time that the probes of the winner and of the baseline still need."""
        probed = {each.engine for each in self.runner.journal.results.verification}
        left = max(2 - len(probed & set(self._labels.values())), 0)
        return left * self._probing_s if self.runner.schedule.plan.agreement else 0.0

    @property
    def _probing_s(self) -> float:
        return min(PROBING_SHARE * self.search.budget_s, MOST_PROBING_S)

    async def _probe(self, setting: Setting) -> None:
        """Probe a finalist once, while it is loaded for its first confirmation pair."""
        engine, results = self.engine_for(setting), self.runner.journal.results
        if all(each.engine != engine.label for each in results.verification):
            await probe_briefly(self.runner, [engine], self._probing_s)
        if setting != scores.baseline(self.done):
            self._refuse_wrong(setting)

    def _answers_of(self, setting: Setting) -> Acceptance | None:
        """Judge a setting's answers against the baseline's, and the baseline's by the run's."""
        journal, base = self.runner.journal, scores.baseline(self.done)
        label, results = self.engine_for(setting).label, journal.results
        if base is None or base == setting:
            is_new = self.judges_baseline and not self._was_measured(setting)
            return judge_run(results).get(label) if is_new else None
        sides = (
            StoredEngine(journal.folder, results, self.engine_for(each).label)
            for each in (base, setting)
        )
        checked = self.runner.schedule.plan.agreement
        return judge_answers(replace(evidence_against(*sides), max_kl=self.max_kl, checked=checked))

    def _was_measured(self, setting: Setting) -> bool:
        return any(trial.setting == setting and trial.value is not None for trial in self.done)

    def _refuse_wrong(self, setting: Setting) -> None:
        if (found := self._answers_of(setting)) and found.outcome is Answered.WRONG:
            raise Unmeasured(Ending.FAILED, f"Its answers are wrong. {found.reason}")

    async def _check_answers(self, move: Move, score: float) -> None:
        """Refuse wrong answers, and unknown ones in a setting that could win."""
        base, setting = scores.baseline(self.done), move.setting
        if base is None or base == setting:
            return
        found = self._answers_of(setting)
        if found and found.outcome is Answered.UNKNOWN and not found.waived:
            if not self._could_win(move, score):
                return
            engines = self.engine_for(setting), self.engine_for(base)
            if all(
                each.engine != engines[0].label for each in self.runner.journal.results.fidelity
            ):
                await self.runner.servers.compare_fidelity(*engines)  # That may decide.
                found = self._answers_of(setting)
        if found and not found.may_win:
            raise Unmeasured(Ending.FAILED, f"Its answers are {found.outcome}. {found.reason}")

    def _could_win(self, move: Move, score: float) -> bool:
        best = max(scores.scores(self.done).values(), default=0)
        return move.stage is not Stage.SEARCH or score >= best

    def _begin_load(self, watch: Stopwatch, hung: Ending) -> None:
        watch.load_began, load_s = time.monotonic(), patience_s(self.done)[1]
        watch.allow(load_s, Unmeasured(hung, f"Its load had not ended after {load_s:.0f} s."))

    def _follow(self, move: Move, watch: Stopwatch, seen: Progress) -> None:
        """Watch the timed load, and drop the trial if it falls far behind the best one."""
        if not seen.timed:
            return
        if watch.load_began is None:
            self._seen[move.setting] = []
            self._begin_load(watch, Ending.FAILED)
        elif seen.output_tokens_per_s is not None and (found := scores.scores(self.done)):
            ours, best = self._seen[move.setting], max(found, key=found.__getitem__)
            ours.append(seen)
            pace, elapsed_s = pace_of(ours, self._seen.get(best, ())), watch.times()["load_s"]
            if move.stage is Stage.SEARCH and self.search.is_hopeless(self.done, elapsed_s, pace):
                reason = f"After {elapsed_s:.1f} s it was far behind the best trial."
                guess = hopeless_score(found[best], pace)
                watch.allow(0, Unmeasured(Ending.DROPPED, reason, guess))

    async def _capacity(
        self, move: Move, engine: PlannedEngine, watch: Stopwatch
    ) -> tuple[Cell, float]:
        """Find the setting's capacity. Drop it if it fails at the best rate so far."""
        self._begin_load(watch, Ending.DROPPED)
        rates = [trial.value or 0 for trial in self.done if move.stage is Stage.SEARCH]
        to_beat = max(rates, default=0) or None
        if to_beat and self.pace:  # A rough search cannot show a smaller gain.
            to_beat = float(f"{to_beat * (1 + self.pace.precision):.3g}")
        search = RateSearch(self.runner, engine, move.repeat, pace=self.pace or Pace())
        rate, cells = await search.bisect(to_beat), search.cells
        for cell in cells:
            if cell is cells[0] or not is_finished(cell):  # Overload may invalidate later probes.
                _refuse_invalid(cell)
        if to_beat and not rate:
            reason = (
                f"It misses the SLO at {to_beat:g} req/s, so it does not beat the best setting."
            )
            raise Unmeasured(Ending.DROPPED, reason, hopeless_score(to_beat, None))
        return next((c for c in cells if c.rate == rate), cells[0]), rate or 0.0

    def _known_kls(self, setting: Setting) -> Sequence[float | None]:
        """Return the KLs measured for this setting, and for others of the same precision."""
        schedule, results = self.runner.schedule, self.runner.journal.results
        ours = precision_with(schedule, self.engine, setting)
        return [
            found.kl.value if found.kl else None
            for other, label in self._labels.items()
            for found in results.fidelity
            if found.engine == label
            if other == setting or (ours and ours == precision_with(schedule, self.engine, other))
        ]

    def _refuse_over_kl(self, setting: Setting) -> None:
        for kl in self._known_kls(setting):
            if kl is None:
                raise Unmeasured(Ending.FAILED, "It gives no logprobs, so its KL is not known.")
            if self.max_kl and kl > self.max_kl:
                reason = f"The KL of its precision is {kl:.2g}, over the limit of {self.max_kl:g}."
                raise Unmeasured(Ending.FAILED, reason)

    async def _check_fidelity(self, move: Move, score: float) -> None:
        """Measure the KL of a setting that could win. This costs a start of the baseline."""
        base, setting = scores.baseline(self.done), move.setting
        if not self.max_kl or base in (None, setting) or self._known_kls(setting):
            return
        ours, theirs = (precision_with(self.runner.schedule, self.engine, s) for s in (setting, ()))
        if (ours and ours == theirs) or not self._could_win(move, score):
            return
        engines = self.engine_for(setting), self.engine_for(base or ())
        await self.runner.servers.compare_fidelity(*engines)
        if not self._known_kls(setting):
            raise Unmeasured(Ending.FAILED, "Its KL could not be measured.")
        self._refuse_over_kl(setting)


def _refuse_invalid(cell: Cell) -> None:
    if faults := cell.faults:
        client_late = all(fault.code in FELL_BEHIND for fault in faults)
        raise Unmeasured(Ending.DROPPED if client_late else Ending.FAILED, faults[0].message)
