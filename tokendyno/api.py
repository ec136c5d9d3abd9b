"""The Python API: run a plan; tune, size or gate an engine; load, show, compare or follow runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokendyno_errors import UsageError

if TYPE_CHECKING:
    from harness.gate.decision import Decision
    from harness.gate.options import GateRules
    from harness.history.timeline import History
    from harness.plan.schedule import Schedule
    from harness.results.run import Results
    from harness.results.sizing import Prediction
    from harness.run.destination import Invocation
    from harness.run.runner import Chooser

Location = str | PathLike[str]


@dataclass(frozen=True)
class Run:
    """A run folder, and its results.json with each key as an attribute."""

    folder: Path
    results: "Results"

    def rows(self) -> list[dict[str, object]]:
        """Return a flat row per cell, with the columns of the CSV, for `pandas.DataFrame`."""
        from reports.render import spreadsheet

        return spreadsheet.rows(self.results)


def run(
    plan: Location | None = None,
    *,
    budget: str | float | None = None,
    token_limit: int | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Run `tokendyno bench` silently. `settings` are keys of a plan, and override its file.

    `plan` may be a server's URL. The answer of its checkup is in `results.checkup`.
    """
    from harness.bench import plan_benchmark
    from harness.checkup.options import bench_options, is_url

    if url := is_url(plan):
        others = settings.get("engines") or []
        settings["engines"] = [plan, *(others if isinstance(others, list | tuple) else [others])]
    asked = _asked(None if url else plan, settings, out, resume)
    return _measure("run", *plan_benchmark(bench_options(asked, url, budget, token_limit)), asked)


def capacity(
    plan: Location | None = None,
    *,
    budget: str | float | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Run `tokendyno capacity` silently. Its answers are in `results.capacity`."""
    from harness.budget import parse_budget
    from harness.capacity import bisect_rates, capacity_schedule

    asked = _asked(plan, settings, out, resume)
    choose = partial(bisect_rates, budget_s=None if budget is None else parse_budget(budget))
    return _measure("capacity", capacity_schedule(asked.plan()), choose, asked)


def verify(
    plan: Location | None = None,
    *,
    budget: str | float = "5m",
    probes: int | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Run `tokendyno verify` silently. Its answers are in `results.verification`."""
    from harness.verify.run import plan_verifier

    asked = _asked(plan, settings, out, resume)
    verifier = plan_verifier(asked, budget, probes)
    return _measure("verify", verifier.schedule, verifier.choose, asked)


def watch(
    *urls: str,
    duration: str | float | None = None,
    slo: str | None = None,
    interval: str | float | None = None,
    api_key_env: str | None = None,
    headers: Mapping[str, str] | None = None,
    tags: Mapping[str, str] | None = None,
    out: Location | None = None,
) -> Run:
    """Run `tokendyno watch` silently, until `duration` or Ctrl-C. See `results.watch`."""
    from harness.watch.options import read_options
    from harness.watch.run import run_watch
    from reports.formats import write_report

    if not all(isinstance(url, str) for url in urls):
        raise UsageError("Give each URL as an argument of its own, as in watch(*urls).")
    options = read_options(
        urls,
        duration=duration,
        interval=interval,
        slo=slo,
        api_key_env=api_key_env,
        headers=headers,
        tags=tags,
    )
    folder = _asked(None, {}, out, resume=False).folder
    results = run_watch(options, folder)
    write_report(folder)
    return Run(folder, results)


def tune(
    plan: Location | None = None,
    *,
    budget: str | float | None = None,
    objective: str | None = None,
    max_kl: float | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Run `tokendyno tune` silently. Its answers are in `results.tuning`."""
    from harness.budget import Budget
    from harness.tune.run import plan_tuner

    _check_max_kl(max_kl)
    if not isinstance(objective, str | None):
        raise UsageError('objective must be one name, such as "ttft.p99".')
    asked = _asked(plan, settings, out, resume)
    tuner = plan_tuner(asked, Budget.of(budget), objective, max_kl)
    return _measure("tune", tuner.schedule, tuner.choose, asked)


def size(
    plan: Location | None = None,
    *,
    routing: str | None = None,
    budget: str | float | None = None,
    check: bool = False,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Run `tokendyno size` silently. Its answers are in `results.sizing`."""
    from harness.size.run import plan_sizing

    asked = _asked(plan, settings, out, resume)
    return _measure("size", *plan_sizing(asked, budget, routing, check), asked)


def recommend(
    plan: Location | None = None,
    *,
    budget: str | float | None = None,
    max_kl: float | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> Run:
    """Run `tokendyno recommend` silently. Its answer is in `results.recommendation`."""
    from harness.budget import Budget
    from harness.recommend.options import plan_brief
    from harness.recommend.run import choose

    _check_max_kl(max_kl)
    asked = _asked(plan, settings, out, resume)
    brief = plan_brief(asked, Budget.of(budget), max_kl)
    return _measure("recommend", brief.schedule, lambda runner: choose(brief, runner), asked)


def predict(
    run: Run | Location, *, replicas: int = 1, routing: str = "round-robin", **settings: Any
) -> "list[Prediction]":
    """Run `tokendyno predict`. `settings` are keys of a plan, and override the run's own."""
    from harness.size.predict import predictions

    return predictions(
        run.folder if isinstance(run, Run) else Path(run), settings, replicas, routing
    )


def load(path: Location) -> Run:
    """Read a run, given its folder or its results.json."""
    from harness.results.folder import load_results

    path = Path(path)
    return Run(path if path.is_dir() else path.parent, load_results(path))


def compare(
    baseline: Run | Location,
    candidate: Run | Location,
    *,
    engines: tuple[str, str] | None = None,
    margin: float = 0.05,
    metrics: Sequence[str] = ("output_tokens_per_s",),
    floors: Mapping[str, float] | None = None,
    guards: Mapping[str, float | None] | None = None,
    allow_different: str | Sequence[str] = (),
    max_kl: float | None = None,
    agreement: bool = True,
) -> "Decision":
    """Run `tokendyno gate` on stored runs. `engines` picks one label from each."""
    from msgspec.structs import replace

    from harness.gate.inputs import StoredRun, judge_runs

    if engines and (isinstance(engines, str) or len(engines) != 2):
        raise UsageError('engines must be a label from each run, such as ("ref", "static").')
    rules = _rules(margin, metrics, floors, guards, allow_different, max_kl)

    runs = [side if isinstance(side, Run) else load(side) for side in (baseline, candidate)]
    old, new = (
        StoredRun(each.folder, each.results, label)
        for each, label in zip(runs, engines or (None, None), strict=True)
    )
    return judge_runs(old, new, replace(rules, agreement=agreement))


def gate(
    baseline: Location,
    candidate: Location,
    plan: Location | None = None,
    *,
    budget: str | float | None = None,
    commands: tuple[str | None, str | None] = (None, None),
    margin: float = 0.05,
    metrics: Sequence[str] = ("output_tokens_per_s",),
    floors: Mapping[str, float] | None = None,
    guards: Mapping[str, float | None] | None = None,
    allow_different: str | Sequence[str] = (),
    max_kl: float | None = None,
    out: Location | None = None,
    resume: bool = False,
    **settings: Any,
) -> "Decision":
    """Run `tokendyno gate` silently. `commands` start the two sides."""
    from harness.budget import Budget
    from harness.gate.run import run_gate
    from harness.results.run import Command
    from harness.run import runner
    from harness.run.journal import Setup

    def measure(schedule: "Schedule", choose: "Chooser[Decision]") -> "Decision":
        setup = Setup(asked.folder, resume=resume, made_by=Command.GATE)
        return runner.run(schedule, choose, setup)[1]

    clock, asked = Budget.of(budget), _asked(plan, settings, out, resume)
    rules = _rules(margin, metrics, floors, guards, allow_different, max_kl)
    sides = str(baseline), str(candidate)
    return run_gate(asked, sides, commands, rules, clock, measure).decision


def history(folder: Location, *, metrics: Sequence[str] = ()) -> "History":
    """Find the changes, drift and breaks in the runs under a folder."""
    from harness.history.run import read_history

    return read_history(Path(folder), [metrics] if isinstance(metrics, str) else metrics)


def report(
    run: Run | Location, *others: Run | Location, format: str = "markdown", summary: bool = False
) -> str:
    """Return the text of `tokendyno report`, or with more runs that of `tokendyno compare`."""
    from reports import formats
    from reports.views.compare import comparison_document, merged, run_names
    from reports.views.report import run_document

    given = [run, *others]
    paths = [each.folder if isinstance(each, Run) else Path(each) for each in given]
    read = [
        each.results if isinstance(each, Run) else formats.read_run(Path(each)) for each in given
    ]
    if others:
        named = dict(zip(run_names(paths), read, strict=True))
        document, results = comparison_document(named, paths=paths), merged(named)
    else:
        document, results = run_document(read[0], paths[0]), read[0]
    exports = formats.run_exports(document, results, summary)
    return formats.render(document, exports, format, summary)


def _measure(name: str, schedule: "Schedule", choose: "Chooser[None]", asked: "Invocation") -> Run:
    from harness.results.run import Command
    from harness.run import runner
    from harness.run.journal import Setup
    from reports.formats import write_report

    folder, made_by = asked.folder, Command("bench" if name == "run" else name)
    try:
        setup = Setup(folder, resume=asked.resume, made_by=made_by)
        results, _ = runner.run(schedule, choose, setup)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"tokendyno.{name}(out={str(folder)!r}, resume=True) measures the rest.")
        raise
    write_report(folder)
    return Run(folder, results)


def _rules(
    margin: float,
    metrics: Sequence[str],
    floors: Mapping[str, float] | None,
    guards: Mapping[str, float | None] | None,
    allow_different: str | Sequence[str],
    max_kl: float | None,
) -> "GateRules":
    from harness.conditions import parse_aspects
    from harness.gate.options import GateRules

    if not isinstance(margin, Real):
        raise UsageError("margin must be a number, such as 0.05 for 5%.")
    _check_max_kl(max_kl)
    if isinstance(metrics, str):
        raise UsageError(f"metrics must be a list of names, such as [{metrics!r}].")
    floors = dict(floors or {})
    if not all(isinstance(floor, Real) for floor in floors.values()):
        raise UsageError('floors must be numbers, such as {"output_tokens_per_s": 900}.')
    guards = guards or {}
    if not isinstance(guards, Mapping) or not all(
        isinstance(g, Real | None) for g in guards.values()
    ):
        raise UsageError('guards must be numbers or None, such as {"ttft": 1.0, "tpot": None}.')
    if isinstance(allow_different, str):
        allow_different = [allow_different]
    if not isinstance(allow_different, Collection):
        raise UsageError('allow_different must be a list of names, such as ["precision"].')
    allowed = parse_aspects(allow_different)
    return GateRules(
        margin=margin,
        metrics=tuple(metrics),
        floors=floors,
        guards=dict(guards),
        allow_different=allowed,
        max_kl=max_kl,
    )


def _check_max_kl(max_kl: object) -> None:
    if not isinstance(max_kl, Real | None):
        raise UsageError("max_kl must be a number of nats per token, such as 0.02.")


def _asked(
    plan: Location | None, settings: dict[str, Any], out: Location | None, resume: bool
) -> "Invocation":
    from harness.run.destination import Invocation

    file, folder = (None if each is None else Path(each) for each in (plan, out))
    return Invocation(file, settings, folder, resume)
