"""Runs `verify`: gives each engine a dose of probes under each workload's highest load."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from harness.budget import Budget, parse_budget
from harness.keys import without_quotes
from harness.paths import slug
from harness.plan.schedule import PlannedCell, Schedule, arrange, step_maker
from harness.plan.schema import Plan, PlanError, PlannedEngine
from harness.results.engines import EngineRecord
from harness.results.folder import engine_files, write_atomically
from harness.results.run import Results
from harness.results.verification import Fault, Verification
from harness.run.destination import Invocation
from harness.run.journal import Journal
from harness.run.resume import SHARED_KEYS, refuse
from harness.run.runner import Runner
from harness.verify.decide import decide
from harness.verify.dose import PROBES, no_evidence, take_dose
from harness.verify.evidence import Evidence
from harness.verify.examiner import LEAST_DEEPEST_TOKENS, LEAST_REASONING_TOKENS
from harness.verify.probes import FIELD
from tokendyno_errors import UsageError

SUFFIX = ".verify.json"
MAX_PROBES = 1_000_000
EXCERPT_CHARACTERS = 300


class Stored(Struct, frozen=True):
    """One engine's evidence for one workload, as the run folder keeps it for a resumed run."""

    asked: str  # A hash of the engine's settings and the load.
    record: EngineRecord
    evidence: Evidence
    finished: bool


@dataclass(frozen=True)
class Verifier:
    schedule: Schedule
    budget_s: float
    probes: int
    stored: dict[tuple[str, str], Stored]  # By engine and workload.

    async def choose(self, runner: Runner) -> None:
        """Verify the engines one after another. What one leaves of the budget goes to the rest."""
        journal, left_s = runner.journal, self.budget_s
        pending = []
        for planned in highest_loads(self.schedule):
            if stored := self.stored.get(_key(planned)):
                journal.set_engine(stored.record)
            if (
                stored
                and stored.finished
                and (found := decide(stored.evidence)).outcome != "unknown"
            ):
                record_verification(journal, found)
            else:
                pending.append((planned, stored))
        for done, (planned, stored) in enumerate(pending):
            if not runner.servers.has(planned.engine):
                needed = [each.engine for each, _ in pending]
                group = self.schedule.group_of(planned.engine)
                await runner.servers.load([engine for engine in group if engine in needed])
            if stored:
                _refuse_other_server(journal, stored.record)
            clock, share_s = Budget(), left_s / (len(pending) - done)
            evidence = stored.evidence if stored else no_evidence(runner, planned)
            save = partial(self._save, journal, planned, evidence)
            found = await take_dose(runner, planned, share_s, self.probes, evidence, save)
            save(finished=True)
            record_verification(journal, found)
            left_s -= min(clock.spent_s, share_s)

    def _save(
        self, journal: Journal, planned: PlannedCell, evidence: Evidence, finished: bool = False
    ) -> None:
        label, asked = planned.engine.label, _asked(self.schedule.plan, planned)
        stored = Stored(asked, journal.record_of(label), evidence, finished)
        file = journal.engine_file(label, f".{_file_name(evidence.workload)}{SUFFIX}")
        write_atomically(file, msgspec.json.encode(stored))


def plan_verifier(asked: Invocation, budget: str | float, probes: int | None) -> Verifier:
    budget_s, probes = parse_budget(budget), PROBES if probes is None else probes
    if not isinstance(probes, int) or not 1 <= probes <= MAX_PROBES:
        raise UsageError(f"The number of probes must be from 1 to {MAX_PROBES:,}, not {probes!r}.")
    # The probes take the place of the other checks on answers, which compare engines.
    plan = replace(asked.plan(), repeats=1, agreement=False, fidelity=False, reference=None)
    maker = step_maker(plan)
    steps = [maker.make(planned, load) for planned in plan.workloads for load in planned.levels()]
    if embeds := next((step.workload.name for step in steps if step.workload.embeds), None):
        raise PlanError(f"Probes need replies in text, and the workload {embeds} has embeddings.")
    longest = max(LEAST_DEEPEST_TOKENS, *(step.workload.longest_context for step in steps))
    schedule = arrange(maker, steps, context=longest + LEAST_REASONING_TOKENS)
    files = engine_files(asked.folder, SUFFIX, Stored) if asked.resume else ()
    stored = {(each.evidence.engine, each.evidence.workload): each for each in files}
    stored = {key: each for key, each in stored.items() if each.evidence.replies}
    now = {_key(planned): _asked(plan, planned) for planned in highest_loads(schedule)}
    for (label, workload), each in stored.items():
        if now.get((label, workload)) != each.asked:
            refuse(asked.folder, f"it verified {label} on {workload} with other settings or loads")
    return Verifier(schedule, budget_s, probes, stored)


def record_verification(journal: Journal, found: Verification) -> None:
    """Add a verification to the results. Each fault's request goes to a file of its own."""
    faults = tuple(_with_request_saved(journal, found, fault) for fault in found.faults)
    key, results = (found.engine, found.workload), journal.results
    others = [each for each in results.verification if (each.engine, each.workload) != key]
    journal.change(verification=(*others, replace(found, faults=faults)))


def none_fails(results: Results) -> bool:
    return all(each.outcome != "fail" for each in results.verification)


def all_pass(results: Results) -> bool:
    return {each.outcome for each in results.verification} == {"pass"}


def _with_request_saved(journal: Journal, found: Verification, fault: Fault) -> Fault:
    if not (example := fault.example):
        return fault
    file = journal.engine_file(found.engine, f".{_file_name(found.workload)}.{fault.kind}.json")
    write_atomically(file, (request := example.request).encode())
    if FIELD not in request:  # It may be the user's own text, and results get shared.
        quoted = partial(without_quotes, prompts=[request])
        example = replace(example, expected=quoted(example.expected), reply=quoted(example.reply))
        request = "One of the workload's own requests."
    if len(request) > 2 * EXCERPT_CHARACTERS:
        request = f"{request[:EXCERPT_CHARACTERS]} … {request[-EXCERPT_CHARACTERS:]}"
    saved = replace(example, request=request, request_file=str(file.relative_to(journal.folder)))
    return replace(fault, example=saved)


def highest_loads(schedule: Schedule, engines: Sequence[PlannedEngine] = ()) -> list[PlannedCell]:
    """List, for each engine and workload, the highest load that the engine takes."""
    highest = {}
    for engine in engines or (engine for group in schedule.groups for engine in group):
        steps = schedule.steps_of(engine)
        for step in sorted(steps, key=lambda step: step.load.concurrency or step.load.rate or 0):
            highest[engine.label, step.workload.name] = PlannedCell(engine, step)
    return list(highest.values())


def _refuse_other_server(journal: Journal, before: EngineRecord) -> None:
    now = journal.record_of(before.label)
    for name in () if now.error else ("version", "served_as", "served_from"):
        if (was := getattr(before, name)) != getattr(now, name):
            refuse(journal.folder, f"the {name} of {before.label} was {was}")


def _asked(plan: Plan, planned: PlannedCell) -> str:
    asked = planned.engine, planned.step.hash, [getattr(plan, key) for key in SHARED_KEYS]
    return hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()[:16]


def _key(planned: PlannedCell) -> tuple[str, str]:
    return planned.engine.label, planned.step.workload.name


def _file_name(workload: str) -> str:
    """Name a workload in a file's name. The hash tells apart names that have the same slug."""
    return f"{slug(workload)}-{hashlib.sha256(workload.encode()).hexdigest()[:4]}"
