"""Works out the two sides of a gate: stored runs, live engines, or one of each."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict, replace

from harness.engines.spec import parse_spec
from harness.gate.decide import MIN_SAMPLES, PAIRS, decide
from harness.gate.decision import Decision, Side
from harness.gate.options import GateRules
from harness.plan.defaults import default_workload, on_cpu
from harness.plan.reading import listed_engines, make_plan
from harness.plan.schedule import Schedule, make_schedule
from harness.plan.schema import PlanError, PlannedEngine
from harness.plan.tables import Table
from harness.results.folder import PLAN, RESULTS, load_results
from harness.results.run import Results
from harness.run.fidelity_check import stored_continuations
from harness.run.pair_check import StoredEngine, evidence_against
from tokendyno_errors import SpecError, UsageError, suggest

ROLES = ("baseline", "candidate")


@dataclass(frozen=True)
class StoredRun:
    folder: Path
    results: Results
    engine: str | None = None  # None means all of the run's engines.

    def __post_init__(self) -> None:
        if self.engine and self.engine not in (labels := _labels(self.results)):
            hint = suggest(self.engine, labels)
            raise UsageError(f"{self.folder} has no engine {self.engine!r}. {hint}")

    @property
    def engines(self) -> list[str]:
        return [self.engine] if self.engine else _labels(self.results)

    def counterpart(self, label: str) -> str:
        """Return the run's only engine, or else the engine with this label."""
        if len(self.engines) == 1:
            return self.engines[0]
        if label in self.engines or not self.engines:
            return label
        raise UsageError(
            f"{self.folder} has the engines {', '.join(self.engines)}. Name the one to compare, "
            f"as in '{self.folder}:{self.engines[0]}'."
        )


def open_run(text: str) -> StoredRun:
    """Open `RUN` or `RUN:LABEL`, where RUN is a run's folder or its results file."""
    path, engine = _split(text) or (Path(text), None)
    return StoredRun(path if path.is_dir() else path.parent, load_results(path), engine)


def names_a_run(text: str) -> bool:
    """Return whether this is a run or looks like a path, so a missing run is reported as one."""
    first = (*text.split(), "")[0]
    path_like = ("/" in first or first.endswith(".json")) and ":" not in first and "=" not in first
    return path_like or _split(text) is not None


def judge_runs(
    baseline: StoredRun, candidate: StoredRun, rules: GateRules, looks: int = 1
) -> Decision:
    # Sides from the same run must share one object, which marks their repeats as paired.
    results = baseline.results if baseline.results == candidate.results else candidate.results
    pairs = [
        (Side(baseline.results, old), Side(results, new))
        for old, new in _match(baseline, candidate)
    ]
    answers = [
        evidence_against(
            StoredEngine(baseline.folder, old.results, old.engine),
            StoredEngine(candidate.folder, new.results, new.engine),
        )
        for old, new in pairs
        if old.cells() and new.cells()
        if old.results is not new.results or old.engine != new.engine
    ]
    if not rules.agreement:
        answers = [
            replace(each, agreement=None, fidelity=each.fidelity if rules.max_kl else None)
            for each in answers
        ]
    return decide(pairs, rules, answers, looks)


def _split(text: str) -> tuple[Path, str | None] | None:
    cuts = [len(text), *(at for at, char in enumerate(text) if char == ":")]
    for cut in cuts:
        if os.path.isfile(text[:cut]) or os.path.isfile(os.path.join(text[:cut], RESULTS)):
            return Path(text[:cut]), text[cut + 1 :] or None
    return None


def _labels(results: Results) -> list[str]:
    recorded = [record.label for record in results.environment.engines]
    return list(dict.fromkeys([*recorded, *(cell.engine for cell in results.cells)]))


def _match(baseline: StoredRun, candidate: StoredRun) -> list[tuple[str, str]]:
    """Pair the two runs' engines by label. An engine that one run lacks is later refused."""
    if candidate.engine:
        return [(baseline.counterpart(candidate.engine), candidate.engine)]
    if baseline.engine:
        return [(baseline.engine, candidate.counterpart(baseline.engine))]
    old, new = baseline.engines, candidate.engines
    if set(old) & set(new):
        return [(label, label) for label in dict.fromkeys(old + new)]
    return [(baseline.counterpart(""), candidate.counterpart(""))]


@dataclass(frozen=True)
class LiveGate:
    schedule: Schedule
    baseline: StoredRun | str  # A stored run, or the label of one of the schedule's engines.
    candidate: StoredRun | str


def open_sides(
    texts: tuple[str, str], commands: tuple[str | None, str | None]
) -> tuple[StoredRun | str, StoredRun | str]:
    """Open each side that names a stored run. A side that names an engine stays as text."""
    old, new = (open_run(text) if names_a_run(text) else text for text in texts)
    for side, command in zip((old, new), commands, strict=True):
        if command and isinstance(side, StoredRun):
            raise PlanError("A stored run is not started, so it takes no command.")
    return old, new


def plan_gate(
    sides: tuple[StoredRun | str, StoredRun | str],
    commands: tuple[str | None, str | None],
    file: Path | None,
    flags: Table,
    rules: GateRules,
) -> LiveGate:
    """Plan a gate with a live side. A stored side's plan is the default, so the work matches."""
    stored = next((side for side in sides if isinstance(side, StoredRun)), None)
    if stored and not file and (stored.folder / PLAN).exists():
        file, flags = stored.folder / PLAN, {"repeats": PAIRS, "profile": False} | flags
    listed = listed_engines(file)
    engines = {
        role: _engine(side, command, listed)
        for role, side, command in zip(ROLES, sides, commands, strict=True)
        if isinstance(side, str)
    }
    if not stored and engines["baseline"]["label"] == engines["candidate"]["label"]:
        engines = {role: engine | {"label": role} for role, engine in engines.items()}
    sides_only = {"engines": list(engines.values()), "quant": [], "reference": ""}
    flags = flags | _fidelity_flags(flags, stored, rules) | sides_only
    plan = make_plan(file, flags, PAIRS, like=stored.folder if stored else None)
    has_workload = stored or file or flags.keys() & {"workloads", "input_len", "output_len"}
    if not has_workload and not on_cpu(plan.engines):
        # The answers are short, because a live gate needs many quick measurements.
        lengths = default_workload(plan.engines) | {"output_len": "16-48"}
        plan = make_plan(None, flags | lengths, PAIRS)
    if plan.repeats < MIN_SAMPLES:
        raise PlanError(f"A gate needs {MIN_SAMPLES} repeats or more to tell a change from noise.")
    if stored:
        _check_stored(stored, plan.engines[0].label, rules)
    else:
        plan = replace(plan, reference=engines["baseline"]["label"])
    baseline, candidate = (
        engines[role]["label"] if role in engines else side
        for role, side in zip(ROLES, sides, strict=True)
    )
    return LiveGate(make_schedule(plan), baseline, candidate)


def _fidelity_flags(flags: Table, stored: StoredRun | None, rules: GateRules) -> Table:
    if rules.max_kl and flags.get("fidelity") is False:
        raise PlanError("--max-kl cannot be used with --no-fidelity.")
    if rules.max_kl:
        return {"fidelity": True}
    return {"fidelity": flags.get("fidelity", False)} if stored else {}


def _check_stored(stored: StoredRun, live_label: str, rules: GateRules) -> None:
    """Refuse a stored run that cannot be compared, before any time is spent measuring."""
    label = stored.counterpart(live_label)
    if rules.max_kl and label not in stored_continuations(stored.folder):
        raise PlanError(
            f"--max-kl needs {label}'s logprobs, and {stored.folder} has none. Measure that run "
            "with --fidelity, or give both sides as engines."
        )


def _engine(text: str, command: str | None, listed: list[PlannedEngine]) -> Table:
    """Look up a plan's label or parse a spec. `command` replaces the engine's program."""
    try:
        engine = next((each for each in listed if each.label == text), None) or parse_spec(text)
    except SpecError as error:
        if not re.fullmatch(r"[\w.-]+", text):
            raise
        raise PlanError(f"No run folder is called {text!r}. {error}") from None
    return asdict(engine) | ({"command": command} if command else {})
